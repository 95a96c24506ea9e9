"""Weights with their optimizer, and a replay of transitions."""

import threading
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrl.applications.active_learning.config import Training
from tfrl.applications.active_learning.q_function import Slope, Transition, Weights
from tfrl.rl.replay import ReplayBuffer
from tfrl.training.checkpoints import by_path
from tfrl.training.optimize import adam, moments

_MOMENT_RATE = 0.05


class Learner:
    """Any thread may read it and send it gradients."""

    def __init__(self, name: str, start: Weights, config: Training) -> None:
        named = start._asdict().items()
        self._own = Weights(*(keras.Variable(x, name=f"{name}_{part}") for part, x in named))
        self._adam = adam(f"{name}_adam", [self._own.flat], config.lr)
        self._every, self._lock = config.target_every, threading.Lock()
        self.variables = by_path(self._own) | moments([self._adam])
        self.weights = self.target = start

    def restored(self) -> None:
        """After its variables were assigned. The target network starts from them."""
        self.weights = self.target = self._snapshot()

    def apply(self, slope: Slope) -> dict[str, float]:
        if np.isfinite(norm := float(tf.norm(slope.gradient))):
            with self._lock:
                self._adam.apply([tf.clip_by_value(slope.gradient, -1, 1)], [self._own.flat])
                self._own.moments.assign_add(_MOMENT_RATE * (slope.moments - self._own.moments))
                self.weights = self._snapshot()
                if int(self._adam.iterations) % self._every == 0:
                    self.target = self.weights
        return {"loss": float(slope.loss), "gradient_norm": norm}

    def _snapshot(self) -> Weights:
        return Weights(*(tf.identity(variable.value) for variable in self._own))


class Memory:
    def __init__(self, config: Training) -> None:
        self.replay, self._batch_size = ReplayBuffer(config.replay_size), config.batch_size

    def add(self, transition: Transition) -> None:
        self._like, parts = transition, enumerate(tf.nest.flatten(transition))
        self.replay.add({str(number): np.asarray(part)[None] for number, part in parts})

    def batch(self, random: np.random.Generator) -> Any:
        items = self.replay.sample(self._batch_size, random).items
        return tf.nest.pack_sequence_as(self._like, [items[str(n)] for n in range(len(items))])
