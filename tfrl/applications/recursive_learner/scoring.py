"""Whole splits, solved with the likeliest actions, beside the baselines."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfrl.applications.recursive_learner.episodes import play
from tfrl.applications.recursive_learner.expressions import Rows
from tfrl.applications.recursive_learner.languages import SYMBOLS, Pair
from tfrl.applications.recursive_learner.networks import Model
from tfrl.applications.recursive_learner.problems import Problems, posed
from tfrl.training.distribute import compiled

_BATCH = 150


class Score(NamedTuple):
    terms: int
    pair: Pair
    accuracy: float
    steps: float
    gru: float  # The direct baseline's accuracy.
    zero: float  # That of always answering zero.


class Scorer:
    def __init__(self, model: Model, usual_terms: int) -> None:
        """Lengths are padded to multiples of `usual_terms`, so that few shapes are compiled."""
        self._model, self._usual, self._judge = model, usual_terms, compiled(self._judged)

    def __call__(self, by_terms: Mapping[int, Rows], pairs: Sequence[Pair]) -> list[Score]:
        return [
            self._score(terms, rows, pair) for terms, rows in by_terms.items() for pair in pairs
        ]

    def _score(self, terms: int, rows: Rows, pair: Pair) -> Score:
        problems = posed(rows, [pair], terms + -terms % self._usual)
        batches = np.resize(np.arange(len(rows)), (-(-len(rows) // _BATCH), _BATCH))
        judged = np.concatenate([self._judge(problems.rows(places)) for places in batches])
        return Score(terms, pair, *judged[: len(rows)].mean(0).tolist())

    def _judged(self, problems: Problems) -> Any:
        episodes = play(self._model, problems)
        logits = self._model.direct_logits(problems.tokens, problems.targets)
        direct = tf.argmax(logits, -1, tf.int32) == problems.answers
        columns = episodes.solved, episodes.steps, direct, problems.answers % SYMBOLS == 0
        return tf.stack([tf.cast(column, tf.float64) for column in columns], -1)
