"""The entities that a batch of questions reached, to be ranked and filtered."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from tfrl.rules.data.graph import Flags, Floats, Graph, Ints, Questions, locate, places_in_groups
from tfrl.rules.scoring.scorer import entry_rows

_SIGNIFICANT_BITS = 30  # Scores that agree this far are ties, and go by their entities' order.


class Candidates(NamedTuple):
    rows: Ints  # Each one's question, in rising order.
    links: Questions
    scores: Floats

    @staticmethod
    def of(values: sparse.csr_array, queries: Ints, starts: Ints) -> "Candidates":
        rows = entry_rows(values)
        links = Questions(queries[rows], starts[rows], values.indices.astype(np.int64))
        return Candidates(rows, links, values.data)

    def where(self, kept: Flags) -> "Candidates":
        return self.take(np.flatnonzero(kept))

    def order(self, count: int) -> Ints:
        """The places of each question's best `count` (0 for all), best first."""
        fractions, exponents = np.frexp(self.scores)
        rounded = np.ldexp(np.round(fractions * 2**_SIGNIFICANT_BITS), exponents)
        kept = np.ones(len(rounded), bool)
        bounds = np.flatnonzero(np.diff(self.rows, prepend=-1, append=-1))
        for row in np.flatnonzero((np.diff(bounds) > 10 * count) & (count > 0)):  # Spares sorting.
            span = slice(*bounds[row : row + 2])
            kept[span] = rounded[span] >= np.partition(rounded[span], -count)[-count]
        order = np.flatnonzero(kept)
        order = order[np.lexsort((self.links.answers[order], -rounded[order], self.rows[order]))]
        return order[places_in_groups(self.rows[order]) < count] if count else order

    def stated_in(self, graph: Graph, queries: Ints, starts: Ints) -> Flags:
        rows, edges = graph.following(starts, queries)
        stated = np.sort(rows * graph.entity_count + graph.targets[edges])
        found = locate(stated, self.rows * graph.entity_count + self.links.answers)[0]
        return np.bincount(found, minlength=len(self.rows)) > 0

    def values_in(self, matrix: sparse.csr_array) -> Floats:
        keys = self.rows * matrix.shape[1] + self.links.answers
        order, values = np.argsort(keys), np.zeros(len(keys))
        entries, places = locate(keys[order], entry_rows(matrix) * matrix.shape[1] + matrix.indices)
        values[order[places]] = matrix.data[entries]
        return values

    def take(self, index: Ints) -> "Candidates":
        return Candidates(self.rows[index], self.links.take(index), self.scores[index])
