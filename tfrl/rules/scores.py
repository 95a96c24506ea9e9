"""What a trained controller says about each query. Scores, rules and proofs need nothing else.

One recurrence covers both architectures. From u_0, the start entity, each component computes

    z_t     = sum over s <= t of memories[t, s] * u_s
    u_{t+1} = normalised(sum over k of operators[t, k] * M_k z_t)

and the score is the components' sum of z_H. Operator K is the identity. Neural-LP has one component
and never uses the identity; DRUM always reads the newest memory.

Bounds on how many edges a question follows, which size batches before anything is allocated.

Every entity's score, as sparse products in double precision and without TensorFlow.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from tfrl.rules.config import ScoreConfig
from tfrl.rules.graph import Floats, Graph, Ints, Questions, renumber


class Attention(NamedTuple):
    operators: Floats  # [Q, L, H, K + 1]
    memories: Floats  # [Q, H + 1, H + 1]

    @property
    def components(self) -> int:
        return int(self.operators.shape[1])

    @property
    def hops(self) -> int:
        return int(self.operators.shape[2])

    @staticmethod
    def everywhere(queries: int, hops: int, operators: int) -> "Attention":
        """Gives every path a positive weight."""
        return Attention(
            np.broadcast_to(1.0, (queries, 1, hops, operators + 1)),
            np.broadcast_to(np.eye(hops + 1), (queries, hops + 1, hops + 1)),
        )

    def weigh(self, queries: Ints, bodies: Ints, normalisers: Floats) -> Floats:
        """What one path with each body adds to a score, over all the ways to spell the body.

        queries: [P]; bodies: [P, atoms]; normalisers: [P, L, H] -> [P].
        """
        count, atoms = bodies.shape
        components = np.arange(self.components)[:, None]
        # A memory holds the weight of each prefix of the body: [P, L, atoms + 1].
        memories = [np.zeros((count, self.components, atoms + 1))]
        memories[0][..., 0] = 1

        def read(step: int) -> Floats:
            shares = self.memories[queries, step].T[..., None, None]
            return np.asarray(sum(s * u for s, u in zip(shares, memories, strict=False)))

        for hop in range(self.hops):
            before, table = read(hop), self.operators[:, :, hop]
            steps = table[queries[:, None, None], components, bodies[:, None]]
            after = before * table[queries, :, -1:]
            after[..., 1:] += before[..., :-1] * steps
            memories.append(after / normalisers[..., hop, None])
        return np.asarray(read(self.hops)[..., -1].sum(1))

    def mirrored(self) -> "Attention":
        """Gives each query's paths the weights that its inverse query gives them, walked backwards.

        Without normalising, the recurrence is linear, and this is its transpose.
        """
        queries, relations = len(self.operators), self.operators.shape[-1] // 2
        opposite = np.roll(np.arange(queries), queries // 2)
        inverses = [*np.roll(np.arange(2 * relations), relations), -1]
        return Attention(
            self.operators[opposite, :, ::-1][..., inverses],
            self.memories[opposite, ::-1, ::-1].swapaxes(1, 2),
        )


def walks(graph: Graph, length: int, ending: Floats | None = None) -> list[Floats]:
    """For 0 to `length` edges, the number of walks from each entity, weighted by their end."""
    counts = [np.ones(graph.entity_count) if ending is None else ending]
    for _ in range(length):
        sums = np.bincount(graph.sources, counts[-1][graph.targets], graph.entity_count)
        counts.append(np.asarray(sums, float))
    return counts


def edges_followed(graph: Graph, hops: int, answers_only: bool = False) -> Floats:
    """[E]: at most how many edges a question from each entity follows, over all its hops."""
    per_hop = np.minimum(np.cumsum(walks(graph, hops)[1:], 0), len(graph.targets))
    if answers_only:  # The last hop reads one out-degree per operator instead.
        operators = np.diff(graph.operator_offsets).astype(float)
        per_hop[-1] = np.minimum(np.sum(walks(graph, hops - 1, operators), 0), operators.sum())
    return np.asarray(per_hop.sum(0) + 1)


@dataclasses.dataclass(frozen=True)
class Budget:
    mebibytes: int

    def training_edges(self, components: int) -> float:
        """Two plans' indices are alive at once, and a step's values and gradients."""
        return self.mebibytes * 2**20 / (100 + 16 * components)

    def scoring_edges(self, components: int) -> float:
        return self.mebibytes * 2**20 / (100 * components)


def cut(items: Ints, costs: Floats, budget: float, most: int | None = None) -> Iterator[Ints]:
    """Consecutive runs of at least one item and at most `most`, each within the budget."""
    totals, begin = np.cumsum(costs), 0
    while begin < len(items):
        end = int(np.searchsorted(totals, totals[begin] - costs[begin] + budget, "right"))
        end = min(max(end, begin + 1), begin + (most or len(items)))
        yield items[begin:end]
        begin = end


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
