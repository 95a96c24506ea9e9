"""The GRU language model, and scoring and generating sentences with it."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfrl.applications.language_model.config import GenerationConfig
from tfrl.applications.language_model.data import EncodedSentences
from tfrl.nn.dropout import NO_DROPOUT, Dropout
from tfrl.nn.ops import log_softmax_at, matmul
from tfrl.nn.rnn import GRU
from tfrl.text.batching import bucket_widths
from tfrl.text.vocabulary import PAD, START, STOP, UNK
from tfrl.training.compiling import compiled

_SCORING_BUCKETS = 2  # Each padded width is compiled once.


@keras.saving.register_keras_serializable("tfrl")
class LanguageModel(keras.Model):
    """Embeddings, a stack of GRUs and a softmax. The state starts at zero for each sentence.

    Args:
        vocab_size: The number V of words, with the special ones.
        embed_size: The width of the embeddings.
        hidden_size: The units H of each GRU.
        num_layers: How many GRUs are stacked.
        tie_weights: Whether the embeddings are also the output kernel, which needs equal widths.
        seed: The seed of the initial weights.
    """

    def __init__(
        self,
        vocab_size: int,
        embed_size: int = 256,
        hidden_size: int = 256,
        num_layers: int = 1,
        tie_weights: bool = True,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.vocab_size, self.embed_size, self.hidden_size = vocab_size, embed_size, hidden_size
        self.tie_weights, self.seed = tie_weights, seed
        bound = hidden_size**-0.5
        uniform = keras.initializers.RandomUniform(-bound, bound, keras.random.SeedGenerator(seed))
        self.embedding = keras.Variable(uniform((vocab_size, embed_size)), name="embedding")
        widths = [embed_size] + [hidden_size] * (num_layers - 1)
        self.grus = [GRU(f"gru{n}", width, hidden_size, uniform) for n, width in enumerate(widths)]
        self.output_bias = keras.Variable(tf.zeros(vocab_size), name="output_bias")
        if not tie_weights:
            kernel = uniform((hidden_size, vocab_size))
            self.output_kernel = keras.Variable(kernel, name="output_kernel")
        self.built = True

    def call(self, targets: tf.Tensor) -> tf.Tensor:
        """Returns `log_probs` without dropout."""
        return self.log_probs(targets)

    def log_probs(self, targets: tf.Tensor, dropout: Dropout = NO_DROPOUT) -> tf.Tensor:
        """Returns each word's log-probability given those before it, or 0 at padding.

        `targets` holds ids, and it and the result are [B, T].
        """
        targets.shape.assert_has_rank(2)
        targets = tf.transpose(targets)
        mask = targets != PAD
        max_length = tf.reduce_sum(tf.cast(tf.reduce_any(mask, 1), tf.int32))
        inputs = tf.pad(targets[:-1], [[1, 0], [0, 0]], constant_values=START)
        hidden = dropout.units(tf.gather(self.embedding.value, inputs), 0, time_axis=0)
        for stream, gru in enumerate(self.grus, 1):
            hidden = dropout.units(gru(hidden, max_length), stream, time_axis=0)
        kernel, bias = self._softmax_kernel(), self.output_bias.value
        return tf.transpose(log_softmax_at(hidden, kernel, bias, targets[..., None], mask)[..., 0])

    def initial_state(self, batch_size: int) -> list[tf.Tensor]:
        """Returns each GRU's state [B, H] before the first word."""
        return [tf.zeros([batch_size, self.hidden_size]) for _ in self.grus]

    def step(self, ids: tf.Tensor, states: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Reads the words `ids` [B]. Returns the next word's logits [B, V], and the new states."""
        outputs = [tf.gather(self.embedding.value, ids)]
        for gru, state in zip(self.grus, states, strict=True):
            outputs.append(gru.step(outputs[-1], state))
        return matmul(outputs[-1], self._softmax_kernel()) + self.output_bias, outputs[1:]

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "vocab_size": self.vocab_size,
            "embed_size": self.embed_size,
            "hidden_size": self.hidden_size,
            "num_layers": len(self.grus),
            "tie_weights": self.tie_weights,
            "seed": self.seed,
        }

    def _softmax_kernel(self) -> tf.Tensor:
        if self.tie_weights:
            return tf.transpose(self.embedding.value)
        return tf.convert_to_tensor(self.output_kernel)


class SentenceScorer:
    """Scores sentences with a model, in compiled batches of similar lengths."""

    def __init__(self, model: LanguageModel, batch_size: int) -> None:
        self._log_probs, self._batch_size = compiled(model.log_probs), batch_size

    def __call__(self, sentences: EncodedSentences) -> NDArray[np.float64]:
        """Returns the natural logarithm of each sentence's probability, in their order."""
        widths = np.array(bucket_widths(sentences.lengths, _SCORING_BUCKETS))
        order, totals = np.argsort(sentences.lengths), np.zeros(len(sentences))
        for first in range(0, len(order), self._batch_size):
            # The last batch repeats rows, so that it has the compiled size.
            indices = np.resize(order[first : first + self._batch_size], self._batch_size)
            width = widths[np.searchsorted(widths, sentences.lengths[indices].max())]
            log_probs = self._log_probs(sentences.padded(indices, width))
            totals[indices] = log_probs.numpy().sum(1, float)
        return totals


def perplexity(log_probs: NDArray[np.float64], sentences: EncodedSentences) -> float:
    """Returns the perplexity per target, given the log-probability of each sentence."""
    with np.errstate(over="ignore"):
        return float(np.exp(-log_probs.sum() / sentences.lengths.sum()))


def generate_ids(
    model: LanguageModel, prompt: list[int], config: GenerationConfig, max_length: int, seed: int
) -> list[list[int]]:
    """Samples continuations of `prompt`. Each ends before STOP, or at `max_length` words in all."""
    rng, states = np.random.default_rng(seed), model.initial_state(config.samples)
    for word in (START, *prompt):
        logits, states = model.step(np.full(config.samples, word), states)
    generated, is_unfinished = np.zeros((config.samples, 0), int), np.ones(config.samples, bool)
    while is_unfinished.any() and len(prompt) + generated.shape[1] < max_length:
        ids = sample_next(logits.numpy(), config, rng)
        is_unfinished &= ids != STOP
        generated = np.column_stack([generated, np.where(is_unfinished, ids, PAD)])
        logits, states = model.step(ids, states)
    return [row[row != PAD].tolist() for row in generated]


def sample_next(
    logits: NDArray[np.float32], config: GenerationConfig, rng: np.random.Generator
) -> NDArray[np.int64]:
    """Draws the next words, [B, V] -> [B]. Of the special words, only STOP can be drawn."""
    scores = logits.astype(float)
    scores[:, [UNK, PAD, START]] = -np.inf
    if 0 < config.top_k < scores.shape[1]:
        np.put_along_axis(scores, np.argsort(-scores)[:, config.top_k :], -np.inf, 1)
    return np.asarray(np.argmax(scores + config.temperature * rng.gumbel(size=scores.shape), 1))
