"""The entities that a batch of questions reached, to be ranked and filtered."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from tfrl.rules.graph import Flags, Floats, Ints, Questions, places_in_groups
from tfrl.rules.scoring import entry_rows

_SIGNIFICANT_BITS = 30  # Scores that agree this far are ties, and go by their entities' order.


class Candidates(NamedTuple):
    rows: Ints  # Each one's question.
    links: Questions
    scores: Floats

    @staticmethod
    def of(values: sparse.csr_array, queries: Ints, starts: Ints) -> "Candidates":
        rows = entry_rows(values)
        links = Questions(queries[rows], starts[rows], values.indices.astype(np.int64))
        return Candidates(rows, links, values.data)

    def where(self, kept: Flags) -> "Candidates":
        return self._take(np.flatnonzero(kept))

    def best(self, count: int | None = None) -> "Candidates":
        """Each question's first `count`, in order."""
        fractions, exponents = np.frexp(self.scores)
        rounded = np.ldexp(np.round(fractions * 2**_SIGNIFICANT_BITS), exponents)
        ranked = self._take(np.lexsort((self.links.answers, -rounded, self.rows)))
        return ranked.where(places_in_groups(ranked.rows) < count) if count else ranked

    def values_in(self, matrix: sparse.csr_array) -> Floats:
        matrix.sort_indices()
        return np.asarray(matrix[self.rows, self.links.answers]) if len(self.rows) else self.scores

    def _take(self, index: Ints) -> "Candidates":
        return Candidates(self.rows[index], self.links.take(index), self.scores[index])
