"""Feeding the decoder its own output: hard (Bengio et al. 2015), soft (Goyal et al. 2017) and
E2EBackProp (Ranzato et al. 2016). Each form gives weights over words, which mix their embeddings.
"""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfrl.errors import InputError
from tfrl.nn.dropout import NO_DROPOUT, Dropout, Seeds, draw, gumbel, seeds_of, uniform
from tfrl.nn.ops import matmul, scan
from tfrl.summarizer import objectives
from tfrl.summarizer.config import ObjectiveConfig
from tfrl.summarizer.data import TextBatch
from tfrl.summarizer.decoding import is_writable, top_k
from tfrl.summarizer.objectives import Figures, Key, TeacherForcing
from tfrl.summarizer.seq2seq import (
    Copies,
    DecoderOutput,
    Memory,
    Seq2Seq,
    TakesEmbeddings,
    safe_log,
    shift_right,
)
from tfrl.text.vocabulary import UNK

_NEVER = -1e30
_LEAST_MASS = 1e-10


class Plan(NamedTuple):
    chance: Any  # [] of feeding the model's own output.
    sharpness: Any  # []
    seeds: Seeds


class ScheduledSampling(TeacherForcing):
    def __init__(self, model: Seq2Seq, config: ObjectiveConfig) -> None:
        super().__init__(model)
        if not isinstance(model, TakesEmbeddings):
            raise InputError("This network cannot be trained with --scheduled_sampling. Drop it.")
        self._embedder = model
        self._config = config.sampling
        self._words = min(config.k, model.vocab_size) if config.sampling.E2EBackProp else 1

    def plan(self, page: TextBatch, step: int, key: Key) -> tuple[Plan, Figures]:
        chance = objectives.sampling_chance(self._config, step)
        sharpness = objectives.sharpness(self._config, step)
        seeds = seeds_of(key, page.offset, len(page.rows))
        plan = Plan(np.array(chance, np.float32), np.array(sharpness, np.float32), seeds)
        return plan, {"sampling_probability": chance}

    def decode(
        self,
        memory: Memory,
        target: tf.Tensor,
        samples: list[tf.Tensor],
        plan: Plan,
        dropout: Dropout = NO_DROPOUT,
    ) -> list[DecoderOutput]:
        model, table = self._model, tf.convert_to_tensor(self._embedder.embedding)
        gold = self._embedder.embed(shift_right(tf.transpose(target)[..., None]))  # [T, B, 1, E]
        steps = tf.shape(gold)[0]
        is_own = (uniform(plan.seeds, steps, tf.shape(target)) < plan.chance) & (
            tf.range(steps) > 0
        )

        def step(carried: Any, inputs: Any) -> Any:
            (state, own), (gold_t, is_own_t, time) = carried, inputs
            state, output = self._embedder.decode_embedded(
                memory, state, tf.where(is_own_t, own, gold_t)
            )
            return (state, matmul(self.feedback(memory, output, plan, time), table)), output

        start = model.initial_state(memory, 1, steps), gold[0]
        _, stacked = scan(
            step, start, (gold, tf.transpose(is_own)[..., None, None], tf.range(steps))
        )
        output = tf.nest.map_structure(
            lambda x: tf.experimental.numpy.swapaxes(x[:, :, 0], 0, 1), stacked
        )
        return [output.with_dropout(dropout), *(model.decode(memory, samples) if samples else [])]

    def feedback(self, memory: Memory, output: DecoderOutput, plan: Plan, time: Any) -> tf.Tensor:
        """Weights over the vocabulary, [B, 1, V]. The noise never reaches the loss's own P."""
        config, size = self._config, self._model.vocab_size
        if not config.scheduled_sampling_final_dist and isinstance(self._model, Copies):
            output = self._model.without_copying(output)
        p = self._model.probs(memory, output)
        p = tf.where(is_writable(tf.shape(p)[-1]), p, 0.0)
        if config.hard_argmax and self._words == 1 and not config.greedy_scheduled_sampling:
            word = draw(plan.seeds, time, tf.stop_gradient(p))
            return tf.one_hot(tf.where(word < size, word, UNK), size)
        p = p if config.hard_argmax else _folded(p, size)
        noise = 0.0 if config.greedy_scheduled_sampling else gumbel(plan.seeds, time, tf.shape(p))
        if config.hard_argmax:
            return _folded(hard_choice(p, noise, self._words), size)
        return soft_choice(p, noise, self._words, plan.sharpness)


def hard_choice(p: tf.Tensor, noise: Any, words: int) -> tf.Tensor:
    """The best words by log p + noise, weighted by their renormalised probability. [B, N, W]."""
    best = top_k(tf.stop_gradient(tf.where(p > 0, safe_log(p) + noise, _NEVER)), words)[1]
    chosen = tf.reduce_sum(tf.one_hot(best, tf.shape(p)[-1]), 2)
    if words == 1:
        return chosen
    mass = chosen * (p + _LEAST_MASS)
    return mass / tf.reduce_sum(mass, -1, keepdims=True)


def soft_choice(p: tf.Tensor, noise: Any, words: int, sharpness: tf.Tensor) -> tf.Tensor:
    """Successive soft argmaxes, each of what the last ones left, weighted by their mass."""
    mixture, total = 0.0, 0.0
    for _ in range(words):
        choice = tf.nn.softmax(tf.where(p > 0, sharpness * (safe_log(p) + noise), _NEVER))
        mass = tf.reduce_sum(choice * p, -1, keepdims=True) + _LEAST_MASS
        mixture, total, p = mixture + mass * choice, total + mass, p * (1 - choice)
    return mixture / total


def _folded(weights: tf.Tensor, size: int) -> tf.Tensor:
    """Words beyond the vocabulary are read as UNK. [..., V + S] -> [..., V]."""
    beyond = tf.reduce_sum(weights[..., size:], -1, keepdims=True)
    return weights[..., :size] + beyond * tf.one_hot(UNK, size)
