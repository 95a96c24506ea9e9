"""Scheduled sampling: training sometimes feeds the decoder its own output, not the reference's.

There are three forms: hard (Bengio et al. 2015), soft (Goyal et al. 2017) and E2EBackProp (Ranzato
et al. 2016). Each gives weights over the vocabulary, which mix the words' embeddings. In shapes,
B is the batch, N the hypotheses, T the steps, V the vocabulary, and W that with copied ids.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfrl.errors import InputError
from tfrl.nn.dropout import NO_DROPOUT, Dropout, Seeds, draw, gumbel, seeds_of, uniform
from tfrl.nn.ops import matmul, scan
from tfrl.summarizer import objectives
from tfrl.summarizer.config import ObjectiveConfig
from tfrl.summarizer.data import TextBatch
from tfrl.summarizer.decoding import is_writable, top_k
from tfrl.summarizer.objectives import Key, Metrics, TeacherForcing
from tfrl.summarizer.seq2seq import (
    Copies,
    DecoderOutput,
    Memory,
    Seq2Seq,
    State,
    TakesEmbeddings,
    safe_log,
    shift_right,
)
from tfrl.text.vocabulary import UNK

_Carry = tuple[State, tf.Tensor]  # The decoder's state, and the embeddings of its own choice.
_MASKED = -1e30
_EPSILON = 1e-10


class SamplingInputs(NamedTuple):
    """What changes with the training step, as inputs of the compiled function."""

    probability: tf.Tensor  # [] of feeding the model's own output.
    sharpness: tf.Tensor  # [] of a soft choice.
    seeds: Seeds


class ScheduledSampling(TeacherForcing):
    """Decodes along the reference, with some of its inputs replaced by the model's own choices."""

    def __init__(self, model: Seq2Seq, config: ObjectiveConfig) -> None:
        super().__init__(model)
        if not isinstance(model, TakesEmbeddings):
            raise InputError("This network cannot be trained with --scheduled_sampling. Drop it.")
        self._embedder = model
        self._config = config.sampling
        self._num_words = min(config.k, model.vocab_size) if config.sampling.E2EBackProp else 1

    def plan(self, batch: TextBatch, step: int, key: Key) -> tuple[SamplingInputs, Metrics]:
        """Returns this step's last input of `decode`, and its metrics."""
        probability = objectives.sampling_chance(self._config, step)
        sharpness = objectives.sharpness(self._config, step)
        seeds = seeds_of(key, batch.offset, len(batch.rows))
        plan = SamplingInputs(
            np.array(probability, np.float32), np.array(sharpness, np.float32), seeds
        )
        return plan, {"sampling_probability": probability}

    def decode(
        self,
        memory: Memory,
        target: tf.Tensor,
        samples: list[tf.Tensor],
        plan: SamplingInputs,
        dropout: Dropout = NO_DROPOUT,
    ) -> list[DecoderOutput]:
        """Returns the outputs along the target, then those along each sample, teacher-forced."""
        model, table = self._embedder, tf.convert_to_tensor(self._embedder.embedding)
        gold = model.embed(shift_right(tf.transpose(target)[..., None]))  # [T, B, 1, E]
        steps = tf.shape(gold)[0]
        draws = uniform(plan.seeds, steps, tf.shape(target))  # Each step has a stream below this.
        use_model = tf.transpose((draws < plan.probability) & (tf.range(steps) > 0))

        def step(carry: _Carry, inputs: tuple[tf.Tensor, ...]) -> tuple[_Carry, DecoderOutput]:
            (state, fed_back), (gold_t, use_model_t, time) = carry, inputs
            previous = tf.where(use_model_t, fed_back, gold_t)
            state, output = model.decode_embedded(memory, state, previous)
            return (state, matmul(self.feedback(memory, output, plan, time), table)), output

        start = self._model.initial_state(memory, 1, steps), gold[0]
        _, stacked = scan(step, start, (gold, use_model[..., None, None], tf.range(steps)))
        output = tf.nest.map_structure(_batch_major, stacked).with_dropout(dropout)
        return [output, *(self._model.decode(memory, samples) if samples else [])]

    def feedback(
        self, memory: Memory, output: DecoderOutput, plan: SamplingInputs, time: tf.Tensor
    ) -> tf.Tensor:
        """Returns the weights [B, 1, V] of the words to feed back. The noise affects only these."""
        config, size = self._config, self._model.vocab_size
        if not config.scheduled_sampling_final_dist and isinstance(self._model, Copies):
            output = self._model.without_copying(output)
        probs = self._model.probs(memory, output)
        probs = tf.where(is_writable(tf.shape(probs)[-1]), probs, 0.0)
        if config.hard_argmax and self._num_words == 1 and not config.greedy_scheduled_sampling:
            word = draw(plan.seeds, time, tf.stop_gradient(probs))
            return tf.one_hot(tf.where(word < size, word, UNK), size)
        probs = probs if config.hard_argmax else _fold_into_unk(probs, size)
        noise = (
            0.0 if config.greedy_scheduled_sampling else gumbel(plan.seeds, time, tf.shape(probs))
        )
        if config.hard_argmax:
            return _fold_into_unk(hard_choice(probs, noise, self._num_words), size)
        return soft_choice(probs, noise, self._num_words, plan.sharpness)


def hard_choice(probs: tf.Tensor, noise: tf.Tensor | float, num_words: int) -> tf.Tensor:
    """Returns weights [B, N, W]: the renormalised `probs` of the best words by log p + noise."""
    scores = tf.where(probs > 0, safe_log(probs) + noise, _MASKED)
    _, best = top_k(tf.stop_gradient(scores), num_words)
    chosen = tf.reduce_sum(tf.one_hot(best, tf.shape(probs)[-1]), 2)
    if num_words == 1:
        return chosen
    mass = chosen * (probs + _EPSILON)
    return mass / tf.reduce_sum(mass, -1, keepdims=True)


def soft_choice(
    probs: tf.Tensor, noise: tf.Tensor | float, num_words: int, sharpness: tf.Tensor
) -> tf.Tensor:
    """Returns a mixture of soft argmaxes, each over what the earlier ones left, by their mass."""
    mixture, total = 0.0, 0.0
    for _ in range(num_words):
        choice = tf.nn.softmax(tf.where(probs > 0, sharpness * (safe_log(probs) + noise), _MASKED))
        mass = tf.reduce_sum(choice * probs, -1, keepdims=True) + _EPSILON
        mixture, total, probs = mixture + mass * choice, total + mass, probs * (1 - choice)
    return mixture / total


def _batch_major(stacked: tf.Tensor) -> tf.Tensor:
    """Turns one hypothesis's [T, B, 1, ...] into [B, T, ...]."""
    return tf.experimental.numpy.swapaxes(stacked[:, :, 0], 0, 1)


def _fold_into_unk(weights: tf.Tensor, size: int) -> tf.Tensor:
    """Returns weights [..., V], with those of the ids beyond the vocabulary added to UNK's."""
    beyond = tf.reduce_sum(weights[..., size:], -1, keepdims=True)
    return weights[..., :size] + beyond * tf.one_hot(UNK, size)
