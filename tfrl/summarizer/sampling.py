"""Rollouts: the model writes a summary, sampling each word from its K likeliest."""

from typing import Any, NamedTuple

import tensorflow as tf

from tfrl.nn.scan import scan
from tfrl.summarizer.decoder import DecoderState, Memory
from tfrl.summarizer.model import PointerGenerator, is_writable, safe_log
from tfrl.summarizer.search import top_k
from tfrl.text.special import PAD, START, STOP


class Rollout(NamedTuple):
    words: tf.Tensor  # [B, T] up to and with STOP, then PAD.
    taken: tf.Tensor  # [B, T] each word's place among its candidates.
    candidates: tf.Tensor  # [B, T, K] likeliest first.
    probabilities: tf.Tensor  # [B, T, K] under the model.
    outputs: tf.Tensor  # [B, T, H] the decoder's.

    @property
    def log_policy(self) -> tf.Tensor:
        """log π: the candidates' probabilities, renormalised."""
        return tf.nn.log_softmax(safe_log(self.probabilities))

    @property
    def lengths(self) -> tf.Tensor:
        return tf.math.count_nonzero(self.words != PAD, 1, dtype=tf.int32)


def candidate_count(model: PointerGenerator, wanted: int) -> int:
    """No more than the writable words that every article has."""
    return min(wanted, model.vocab_size - STOP)


def roll_out(
    model: PointerGenerator,
    memory: Memory,
    candidates: int,
    noise: tf.Tensor,
    prefix: tf.Tensor | None = None,
) -> Rollout:
    """noise: uniform on [0, 1), [B, T]; an example's sample depends on its own row alone.

    Where `prefix` [B, T] is not PAD, its word is written instead, and `taken` means nothing.
    """
    count = candidate_count(model, candidates)

    def step(carried: tuple[DecoderState, tf.Tensor], inputs: Any) -> Any:
        (state, previous), (draw, forced) = carried, inputs
        state, emission = model.step(memory, state, model.embed(previous[:, None]))
        everything = model.distribution(emission, memory.source)
        everything = tf.where(is_writable(tf.shape(everything)[-1]), everything, -1.0)
        probabilities, words = (x[:, 0] for x in top_k(everything, count))
        cumulative = tf.cumsum(probabilities, -1)
        passed = cumulative[:, :-1] <= draw[:, None] * cumulative[:, -1:]
        taken = tf.math.count_nonzero(passed, -1, dtype=tf.int32)
        word = tf.where(forced == PAD, tf.gather(words, taken, batch_dims=1), forced)
        word = tf.where((previous == STOP) | (previous == PAD), PAD, word)
        return (state, word), Rollout(word, taken, words, probabilities, emission.output[:, 0])

    prefix = tf.fill(tf.shape(noise), PAD) if prefix is None else prefix
    start = model.start(memory, 1), tf.fill(tf.shape(noise)[:1], START)
    _, steps = scan(step, start, (tf.transpose(noise), tf.transpose(prefix)))
    return Rollout(*(tf.experimental.numpy.swapaxes(x, 0, 1) for x in steps))
