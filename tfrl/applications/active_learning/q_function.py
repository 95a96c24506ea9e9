"""A Q-network as functions of its weights, so that any number of copies share one compilation."""

import math
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfrl.applications.active_learning.environment import State
from tfrl.applications.active_learning.inputs import Candidates, Context, Encoder
from tfrl.applications.active_learning.network import FILTERS, QNetwork
from tfrl.errors import InputError
from tfrl.rl.returns import one_step_returns
from tfrl.training.checkpoints import Checkpoint
from tfrl.training.distribute import compiled

_CHUNK = 100  # Candidates per call.


class Weights(NamedTuple):
    flat: Any
    moments: Any  # [2, 16] running means and variances.


class Transition(NamedTuple):
    """With a leading axis, a batch of them."""

    taken: Candidates  # One.
    context: Context
    reward: Any
    goes_on: Any
    following: Candidates
    following_context: Context


class Slope(NamedTuple):
    gradient: Any
    moments: Any
    loss: Any


class QFunction:
    def __init__(self, network: QNetwork, gamma: float) -> None:
        self._network, self._gamma = network, gamma
        flat = tf.concat([tf.reshape(variable.value, [-1]) for variable in network.variables], 0)
        self.start = Weights(flat, tf.stack([tf.zeros(FILTERS), tf.fill([FILTERS], 0.05)]))
        self._values = compiled(lambda *arguments: self._call(*arguments)[0])
        self.slope = compiled(self._slope)

    def stored(self, best: Checkpoint) -> list[Weights]:
        """A checkpoint's, by horizon."""
        arrays = [best.arrays.get(name, np.zeros(0)) for name in Weights._fields]
        if [x.shape[1:] for x in arrays] != [tuple(x.shape) for x in self.start]:
            raise InputError(f"The checkpoint of step {best.step} is of another network or vocab.")
        return [Weights(*map(tf.constant, parts)) for parts in zip(*arrays, strict=True)]

    def values(self, weights: Weights, candidates: Candidates, context: Context) -> Any:
        count, one = len(candidates.words), Context(*(part[None] for part in context))
        chunks = np.resize(np.arange(count), (-(-count // _CHUNK), 1, _CHUNK))
        return np.ravel([self._values(weights, candidates.rows(x), one) for x in chunks])[:count]

    def of_pool(self, weights: Weights, encoder: Encoder, state: State, places: Any) -> Any:
        """A pool may be too large to encode at once."""
        parts, context = (
            np.array_split(places, -(-len(places) // (3 * _CHUNK))),
            encoder.context(state),
        )
        encoded = (encoder.candidates(state.tagger, part.tolist()) for part in parts)
        return np.concatenate([self.values(weights, some, context) for some in encoded])

    def _call(self, weights: Weights, candidates: Candidates, context: Context) -> Any:
        variables = self._network.variables
        parts = tf.split(weights.flat, [math.prod(variable.shape) for variable in variables])
        lent = [(v, tf.reshape(part, v.shape)) for v, part in zip(variables, parts, strict=True)]
        with keras.StatelessScope(lent):
            return self._network(candidates, context, weights.moments)

    def _slope(self, weights: Weights, target: Weights, batch: Transition) -> Slope:
        """Of the squared error to r + γ max Q′."""
        ahead, _ = self._call(target, batch.following, batch.following_context)
        returns = one_step_returns(batch.reward, self._gamma * batch.goes_on, ahead, ahead)
        with tf.GradientTape() as tape:
            tape.watch(weights.flat)
            q, moments = self._call(weights, batch.taken, batch.context)
            loss = tf.reduce_mean((tf.squeeze(q, 1) - returns) ** 2)
        return Slope(tape.gradient(loss, weights.flat), moments, loss)
