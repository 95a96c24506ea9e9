"""Every entity's score, as sparse products in double precision and without TensorFlow."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from tfrl.rules.config import ScoreConfig
from tfrl.rules.data.graph import Floats, Graph, Ints, Questions, renumber
from tfrl.rules.scoring.attention import Attention
from tfrl.rules.scoring.reach import cut, edges_followed

_EDGES_AT_ONCE = 4e6


class Scores(NamedTuple):
    values: sparse.csr_array  # [B, E]; only positive scores are stored
    normalisers: Floats  # [B, L, H]


def entry_rows(matrix: sparse.csr_array) -> Ints:
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))


def indicator(rows: Ints, columns: Ints, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape)


@dataclasses.dataclass(frozen=True)
class Scorer:
    graph: Graph
    attention: Attention
    config: ScoreConfig

    def chunks(self, queries: Ints, starts: Ints, most: int | None = None) -> Iterator[Ints]:
        """Which questions to score together. Those of one query share their edges' weights."""
        order = np.lexsort((starts, queries))
        return cut(order, self._costs[starts[order]], _EDGES_AT_ONCE, most)

    def score(self, queries: Ints, starts: Ints, hidden: Ints | None = None) -> Scores:
        """Score every entity as the answer to each question.

        hidden: [B, n], the edges that each question must do without, padded with -1.
        """
        count, components, hops = len(starts), self.attention.components, self.attention.hops
        questions = np.repeat(np.arange(count), components)  # A row per question and component.
        distinct, groups = np.unique(queries, return_inverse=True)
        groups = (groups[:, None] * components + np.arange(components)).ravel()
        tables = self.attention.operators[distinct].astype(float)
        tables = tables.reshape(-1, *tables.shape[2:])
        shares = self.attention.memories[queries[questions]].astype(float)
        shape = len(questions), self.graph.entity_count
        held = [indicator(np.arange(len(questions)), starts[questions], shape)]
        normalisers = np.ones((len(questions), hops))

        def read(step: int) -> sparse.csr_array:
            used = [s for s in range(step + 1) if shares[:, step, s].any()]
            first, *others = (_scaled(held[s], shares[:, step, s]) for s in used)
            return sum(others, first)

        for hop in range(hops):
            before = read(hop)
            if hidden is None:
                after = self._advance(before, groups, tables[:, hop])
            else:
                after = self._advance_without(hidden[questions], before, groups, tables[:, hop])
            if tables[:, hop, -1].any():
                after += _scaled(before, tables[groups, hop, -1])
            if not self.config.no_norm:
                normalisers[:, hop] = np.maximum(after.sum(1), self.config.thr)
            held.append(_scaled(after, 1 / normalisers[:, hop]))
        values = read(hops)
        if components > 1:
            values = indicator(questions, np.arange(len(questions)), (count, shape[0])) @ values
        if self.config.irreflexive:
            values.data[values.indices == starts[entry_rows(values)]] = 0
        values.eliminate_zeros()
        return Scores(values, normalisers.reshape(count, components, hops))

    def judge(self, links: Questions) -> tuple[Floats, Floats]:
        """Score each link as if the graph did not state it.

        Returns the scores [B], and the normalisers [B, L, H] that they were computed with.
        """
        count, attention = len(links.starts), self.attention
        scores = np.zeros(count)
        normalisers = np.ones((count, attention.components, attention.hops))
        for chunk in self.chunks(links.queries, links.starts):
            queries, starts, answers = part = links.take(chunk)
            values, normalisers[chunk] = self.score(queries, starts, self.graph.own_edges(part))
            rows = entry_rows(values)
            own = values.indices == answers[rows]
            scores[chunk[rows[own]]] = values.data[own]
        return scores, normalisers

    def _advance_without(
        self, hidden: Ints, before: sparse.csr_array, groups: Ints, table: Floats
    ) -> sparse.csr_array:
        """Take one hop in which each row avoids its own `hidden` edges.

        Entities that such an edge leaves are followed edge by edge. Subtracting the edge's flow
        afterwards would leave rounding errors larger than the scores of light rules.
        """
        graph, rows = self.graph, entry_rows(before)
        sources = np.where(hidden >= 0, graph.sources[hidden], -1)
        affected = (before.indices[:, None] == sources[rows]).any(1)
        entries, edges = graph.leaving(before.indices[affected])
        owners = rows[affected][entries]
        flows = before.data[affected][entries] * table[groups[owners], graph.operators[edges]]
        flows[(edges[:, None] == hidden[owners]).any(1)] = 0
        direct = sparse.csr_array((flows, (owners, graph.targets[edges])), before.shape)
        rest = before.copy()
        rest.data[affected] = 0
        rest.eliminate_zeros()
        return self._advance(rest, groups, table) + direct

    def _advance(self, before: sparse.csr_array, groups: Ints, table: Floats) -> sparse.csr_array:
        """One hop for all rows, each weighting the operators by its group's row of `table`."""
        graph, size = self.graph, self.graph.entity_count
        keys = groups[entry_rows(before)] * size + before.indices
        keys, columns = renumber(keys, len(table) * size)
        owners, sources = np.divmod(keys, size)
        rows, edges = graph.leaving(sources)
        weights = table.ravel()[(owners * table.shape[1])[rows] + graph.operators[edges]]
        offsets = np.concatenate(
            [[0], np.cumsum(graph.offsets[sources + 1] - graph.offsets[sources])]
        )
        step = sparse.csr_array((weights, graph.targets[edges], offsets), (len(keys), size))
        reached = sparse.csr_array((before.data, columns, before.indptr), (len(groups), len(keys)))
        return reached @ step

    @functools.cached_property
    def _costs(self) -> Floats:
        return edges_followed(self.graph, self.attention.hops) * self.attention.components


def _scaled(matrix: sparse.csr_array, factors: Floats) -> sparse.csr_array:
    data = matrix.data * np.repeat(factors, np.diff(matrix.indptr))
    return sparse.csr_array((data, matrix.indices, matrix.indptr), matrix.shape)
