"""Sentences' log-probabilities, and a corpus's perplexity."""

import numpy as np
from numpy.typing import NDArray

from tfrl.applications.language_model.examples import Examples
from tfrl.applications.language_model.model import LanguageModel
from tfrl.text.batching import bucket_widths
from tfrl.training.distribute import compiled

_BUCKETS = 2


class Scorer:
    def __init__(self, model: LanguageModel, batch_size: int) -> None:
        self._score, self._batch_size = compiled(model.log_probabilities), batch_size

    def __call__(self, examples: Examples) -> NDArray[np.float64]:
        """Natural logarithms, in the sentences' order."""
        widths = np.array(bucket_widths(examples.lengths, _BUCKETS))
        order, totals = np.argsort(examples.lengths), np.zeros(len(examples))
        for first in range(0, len(order), self._batch_size):
            indices = np.resize(order[first : first + self._batch_size], self._batch_size)
            width = widths[np.searchsorted(widths, examples.lengths[indices].max())]
            totals[indices] = self._score(examples.padded(indices, width)).numpy().sum(1, float)
        return totals


def perplexity(log_probabilities: NDArray[np.float64], examples: Examples) -> float:
    with np.errstate(over="ignore"):
        return float(np.exp(-log_probabilities.sum() / examples.lengths.sum()))
