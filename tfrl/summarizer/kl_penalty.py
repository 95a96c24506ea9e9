"""The KL penalty's two parts: the starting model, and the controller of the penalty's weight.

docs/explanation/objectives.md gives the equations. In shapes, B is the batch, N the samples of each
article, T a summary's steps, and K the tokens that are scored at a step.
"""

import math
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfrl.summarizer.config import SafetyConfig
from tfrl.summarizer.seq2seq import DecoderOutput, Memory, Seq2Seq
from tfrl.text.tokenizer import Batch
from tfrl.training.checkpoints import Arrays
from tfrl.training.distribute import DataParallel

# The controller aims at this share of --kl_target, so that most checkpoints are within the target.
_SET_POINT = 0.8
_RAMP_START = 0.1  # The share of --kl_target below which a step's divergence is mostly noise.
_SMOOTHING = 0.2  # The weight of a step's divergence in the running mean.
_INTEGRAL_GAIN, _MAX_ERROR, _INTEGRAL_RANGE = 0.02, 2.0, (-2.0, 5.0)
_WEIGHT_FOR_FULL_RATE, _MIN_RATE_SHARE = 0.25, 0.1

# It is given the decoder's outputs along the samples, and `ids` [B, N × T, K].
LogPolicy = Callable[[Memory, DecoderOutput, tf.Tensor, tf.Tensor], tf.Tensor]


class StartingModel:
    """The model with the weights that it had at the first RL step.

    It copies only the trainable weights, which with LoRA are the adapters.
    """

    def __init__(
        self, model: Seq2Seq, weights: Arrays, log_policy: LogPolicy, parallel: DataParallel
    ) -> None:
        """`log_policy(memory, output, ids, words)` is the objective's own definition of log π."""

        def score(batch: Batch, words: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
            memory = model.encode(batch)
            outputs = model.decode(memory, tf.unstack(words, axis=1))
            output = tf.nest.map_structure(lambda *parts: tf.concat(parts, 1), *outputs)
            return log_policy(memory, output, ids, words)

        frozen = {x.path: tf.constant(weights[x.path]) for x in model.trainable_variables}
        self._score = parallel.joined(score, frozen)

    def log_policy(
        self, batch: Batch, words: NDArray[np.int32], ids: NDArray[np.int32]
    ) -> NDArray[np.float32]:
        """Returns log π₀ of `ids` [B, N, T, K], each after the earlier `words` [B, N, T]."""
        end_to_end = ids.reshape(len(ids), -1, ids.shape[-1])
        return np.reshape(self._score(batch, words, end_to_end), ids.shape)


class KlController:
    """Adapts the penalty's weight, so that the divergence stays a little below its target.

    It is a proportional-integral controller of the weight's logarithm. The integral alone, as in
    Ziegler et al. 2019, reacts too late for runs of a few hundred steps.
    """

    def __init__(self, config: SafetyConfig) -> None:
        self._config, self._target = config, config.kl_target
        self._mean = keras.Variable(0.0, dtype="float64", trainable=False, name="kl_mean")
        self._integral = keras.Variable(0.0, dtype="float64", trainable=False, name="kl_integral")
        self.variables = [self._mean, self._integral]

    def begin_step(self, progress: float) -> None:
        """Sets the target of a step that completes this fraction of the run."""
        if self._config.kl_ramp:
            self._target = self._config.kl_target * max(progress, _RAMP_START)

    @property
    def weight(self) -> float:
        if not self._config.kl_target:
            return self._config.kl_weight
        return self._config.kl_weight * math.exp(self._integral.numpy() + self._error)

    @property
    def learning_rate_share(self) -> float:
        """The factor on the learning rate, which falls once the weight exceeds a reward's scale.

        Adam's steps are as long with any weight, so its noise alone causes some divergence. If that
        is above the target, a higher weight only drowns out the reward. Shorter steps do help.
        """
        if not self._config.kl_target or self.weight <= _WEIGHT_FOR_FULL_RATE:
            return 1.0
        return max(_WEIGHT_FOR_FULL_RATE / self.weight, _MIN_RATE_SHARE)

    def update(self, divergence: float) -> None:
        """Takes in a step's mean divergence, in nats per summary."""
        if self._config.kl_target:
            mean, integral = float(self._mean.numpy()), float(self._integral.numpy())
            self._mean.assign(np.float64(mean + _SMOOTHING * (divergence - mean)))
            integral += _INTEGRAL_GAIN * self._error
            self._integral.assign(np.clip(integral, *_INTEGRAL_RANGE))

    @property
    def _error(self) -> float:
        error = self._mean.numpy() / (_SET_POINT * self._target) - 1
        return float(np.clip(error, -1.0, _MAX_ERROR))
