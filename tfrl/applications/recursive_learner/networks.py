"""The controller, its critic and the direct baseline. Each reads an expression with a GRU."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfrl.applications.recursive_learner.config import Architecture
from tfrl.applications.recursive_learner.languages import SYMBOLS
from tfrl.applications.recursive_learner.modules import Modules
from tfrl.applications.recursive_learner.problems import WINDOW
from tfrl.nn.ops import dense
from tfrl.nn.rnn import BidirectionalGRU

_NEVER = -1e9
_STOP, _TRANSLATE, _REDUCE = range(3)
_BASELINE_UNITS = 64


class View(NamedTuple):
    vectors: Any  # [B, L, V]
    lengths: Any  # [B]
    targets: Any  # [B]


class Reader:
    """A linear layer on the two final states of a bidirectional GRU."""

    def __init__(
        self,
        name: str,
        languages: int,
        units: int,
        outputs: int,
        random: keras.random.SeedGenerator,
    ) -> None:
        self._languages, uniform = languages, keras.initializers.GlorotUniform(random)
        inputs, large = (SYMBOLS + 1) * languages, keras.initializers.RandomUniform(-1, 1, random)
        self._input = dense(f"{name}_input", inputs, 2 * units, kernel_initializer=large)
        self._gru = BidirectionalGRU(name, 2 * units, units, uniform)
        self._head = dense(f"{name}_head", 2 * units, outputs, kernel_initializer="zeros")
        self.variables = self._input.variables + self._gru.variables + self._head.variables

    def __call__(self, view: View) -> tuple[tf.Tensor, tf.Tensor]:
        """-> outputs [B, O], and each position's states [L, B, 2H]."""
        vectors = tf.transpose(view.vectors, [1, 0, 2])
        targets = tf.tile(tf.one_hot(view.targets, self._languages)[None], [vectors.shape[0], 1, 1])
        states, final = self._gru(self._input(tf.concat([vectors, targets], -1)), view.lengths)
        return self._head(final), states


class Controller:
    def __init__(
        self, config: Architecture, languages: int, random: keras.random.SeedGenerator
    ) -> None:
        units, outputs = config.hidden_size, 3 + 1 + config.translators
        self._reader = Reader("controller", languages, units, outputs, random)
        self._windows = dense("windows", 2 * units, config.reducers, kernel_initializer="zeros")
        self.variables = self._reader.variables + self._windows.variables

    def log_policy(self, view: View) -> tf.Tensor:
        """Of every action, as the kind's log-probability plus the second choice's. -> [B, A]."""
        outputs, states = self._reader(view)
        kinds = tf.nn.log_softmax(outputs[:, :3])[..., None]
        scores = tf.transpose(self._windows(states[1:-1]), [1, 0, 2])  # [B, windows, R]
        # A single token has no window, and one way to waste a step on reducing it.
        allowed = tf.maximum((view.lengths - WINDOW + 1) * scores.shape[2], 1)
        scores = tf.reshape(scores, [-1, (view.vectors.shape[1] - WINDOW + 1) * scores.shape[2]])
        scores = tf.where(tf.sequence_mask(allowed, scores.shape[1]), scores, _NEVER)
        translating = kinds[:, _TRANSLATE] + tf.nn.log_softmax(outputs[:, 3:])
        reducing = kinds[:, _REDUCE] + tf.nn.log_softmax(scores)
        return tf.concat([kinds[:, _STOP], translating, reducing], -1)


class Model:
    def __init__(self, config: Architecture, languages: int, seed: int = 0) -> None:
        random, tokens = keras.random.SeedGenerator(seed), SYMBOLS * languages
        self.modules = Modules(config, tokens, random)
        self.controller = Controller(config, languages, random)
        self.critic = Reader("critic", languages, config.hidden_size, 1, random)
        self.baseline = Reader("baseline", languages, _BASELINE_UNITS, tokens, random)
        parts = self.modules, self.controller, self.critic, self.baseline
        self.variables = [variable for part in parts for variable in part.variables]

    def direct_logits(self, tokens: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        """The baseline's answer, straight from the expression. -> [B, V]."""
        state = self.modules.start(tokens)
        return self.baseline(View(state.vectors, state.lengths, targets))[0]
