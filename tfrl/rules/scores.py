"""Turns a model's attention into every entity's score, in double precision and without TensorFlow.

One recurrence covers Neural-LP (Yang et al. 2017, section 3.2) and DRUM (Sadeghian et al. 2019).
M_k is operator k's adjacency matrix, and u_0 is the start entity. Each component computes

    z_t     = sum over s <= t of memories[t, s] * u_s
    u_{t+1} = normalised(sum over k of operators[t, k] * M_k z_t)

and the score is the components' sum of z_H. Operator K is the identity. Neural-LP has one component
and never uses the identity; DRUM always reads the newest memory.

A model may add the weights of `tfrl.rules.constants`' rules to that, and multiply the sum by a
*prior*, which depends on the query and on the answer's `profiles`.

The module also bounds how many edges a question follows, to size batches before any is allocated.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from tfrl.rules.config import ScoreConfig
from tfrl.rules.constants import FEATURES, Firings, constant_rules
from tfrl.rules.graph import (
    Bools,
    Degrees,
    Floats,
    Graph,
    Ints,
    Questions,
    index_in_group,
    locate,
    renumber,
    split_by_cost,
)

MAX_LOG_WEIGHT = 20.0  # It bounds a prior and a rule with constants, so that nothing overflows.
_EDGES_AT_ONCE = 4e6
_SIGNIFICANT_BITS = 30  # Scores that agree this far are ties, and go by their entities' order.


class Attention(NamedTuple):
    """A model's outputs for every query. Scores, rules and proofs need nothing else of it."""

    operators: Floats  # [Q, L, H, K + 1]
    memories: Floats  # [Q, H + 1, H + 1]
    # [Q, 2K + 1]: the log prior's coefficients on a profile, and on the answer being the start.
    prior: Floats | None = None
    # [Q, ways, FEATURES + K + 1]: those of a firing's log weight, on its features and its operator.
    constants: Floats | None = None

    @property
    def components(self) -> int:
        return int(self.operators.shape[1])

    @property
    def hops(self) -> int:
        return int(self.operators.shape[2])

    @staticmethod
    def everywhere(queries: int, hops: int, operators: int) -> "Attention":
        """Returns attention that gives every path a positive weight."""
        return Attention(
            np.broadcast_to(1.0, (queries, 1, hops, operators + 1)),
            np.broadcast_to(np.eye(hops + 1), (queries, hops + 1, hops + 1)),
        )

    def path_weights(self, queries: Ints, bodies: Ints, normalisers: Floats) -> Floats:
        """Returns what one path with each body adds to a score, summed over the hops it can take.

        queries: [P]; bodies: [P, atoms] operators; normalisers: [P, L, H] -> [P].
        """
        count, atoms = bodies.shape
        components = np.arange(self.components)[:, None]
        # A memory holds the weight of each prefix of the body: [P, L, atoms + 1].
        memories = [np.zeros((count, self.components, atoms + 1))]
        memories[0][..., 0] = 1

        def read(step: int) -> Floats:
            read_weights = self.memories[queries, step].T[..., None, None]
            return np.asarray(sum(w * u for w, u in zip(read_weights, memories, strict=False)))

        for hop in range(self.hops):
            before, table = read(hop), self.operators[:, :, hop]
            steps = table[queries[:, None, None], components, bodies[:, None]]
            after = before * table[queries, :, -1:]
            after[..., 1:] += before[..., :-1] * steps
            memories.append(after / normalisers[..., hop, None])
        return np.asarray(read(self.hops)[..., -1].sum(1))

    def chains(self) -> "Attention":
        """Returns the part for chain rules alone."""
        return Attention(self.operators, self.memories)

    def mirrored(self) -> "Attention":
        """Returns attention that weighs each query's chains as its inverse query does, backwards.

        Without normalising, the recurrence is linear, and this is its transpose.
        """
        queries, relations = len(self.operators), self.operators.shape[-1] // 2
        opposite = np.roll(np.arange(queries), queries // 2)
        inverses = [*np.roll(np.arange(2 * relations), relations), -1]
        return Attention(
            self.operators[opposite, :, ::-1][..., inverses],
            self.memories[opposite, ::-1, ::-1].swapaxes(1, 2),
        )


def count_walks(graph: Graph, length: int, end_weights: Floats | None = None) -> list[Floats]:
    """Returns, for 0 to `length` edges, the number of walks from each entity, as [E] each.

    With `end_weights`, a walk counts as much as the entity that it ends in.
    """
    counts = [np.ones(graph.entity_count) if end_weights is None else end_weights]
    for _ in range(length):
        sums = np.bincount(graph.sources, counts[-1][graph.targets], graph.entity_count)
        counts.append(np.asarray(sums, float))
    return counts


def edges_followed(graph: Graph, hops: int, answers_only: bool = False) -> Floats:
    """Returns at most how many edges a question from each entity follows in all its hops, as [E].

    With `answers_only`, the last hop goes only to the answer, as it does for the likelihood loss.
    """
    per_hop = np.minimum(np.cumsum(count_walks(graph, hops)[1:], 0), len(graph.targets))
    if answers_only:  # The last hop reads one out-degree per operator instead.
        operators = np.diff(graph.operator_offsets).astype(float)
        reads = np.sum(count_walks(graph, hops - 1, operators), 0)
        per_hop[-1] = np.minimum(reads, operators.sum())
    return np.asarray(per_hop.sum(0) + 1)


class Scores(NamedTuple):
    """The scores of a batch of questions, and what each hop's result was divided by."""

    values: sparse.csr_array  # [B, E]; only positive scores are stored
    normalisers: Floats  # [B, L, H]


def entry_rows(matrix: sparse.csr_array) -> Ints:
    """Returns the row of each stored entry."""
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))


def indicator(rows: Ints, columns: Ints, shape: tuple[int, int]) -> sparse.csr_array:
    """Returns a sparse matrix that counts how often each cell is given."""
    return sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape)


def profiles(degrees: Degrees, operators: int) -> tuple[Ints, Ints, Floats]:
    """Returns the rows, columns and values of the sparse matrix [entities, 2K] that a prior reads.

    A row tells whether each operator leaves the entity, and the logarithm of how often.
    """
    columns = np.append(degrees.operators, degrees.operators + operators)
    values = np.append(degrees.counts > 0, np.log(np.maximum(degrees.counts, 1)))
    return np.tile(degrees.rows, 2), columns, values.astype(float)


def firing_weights(table: Floats, queries: Ints, firings: Firings) -> Floats:
    """Returns the weights [F] that `Attention.constants` gives the firings of these queries."""
    asked, ways = queries[firings.rows], firings.ways
    logs = np.einsum("nf,nf->n", table[asked, ways, :FEATURES], firings.features())
    logs += table[asked, ways, FEATURES + firings.operators]
    return np.asarray(np.exp(np.clip(logs, -MAX_LOG_WEIGHT, MAX_LOG_WEIGHT)))


@dataclasses.dataclass(frozen=True)
class Scorer:
    """Computes the recurrence on one graph, as products of sparse matrices."""

    graph: Graph
    attention: Attention
    config: ScoreConfig

    def chunks(self, queries: Ints, starts: Ints, limit: int | None = None) -> Iterator[Ints]:
        """Yields the indices of questions to score together. A query's questions share weights."""
        order = np.lexsort((starts, queries))
        return split_by_cost(order, self.costs[starts[order]], _EDGES_AT_ONCE, limit)

    def score(self, queries: Ints, starts: Ints, hidden: Ints | None = None) -> Scores:
        """Scores every entity as the answer to each question.

        hidden: [B, 2], from `Graph.own_edges`: the triple that each question must do without.
        """
        values, normalisers = self._score_chains(queries, starts, hidden)
        if self.attention.constants is not None:
            firings = self.fire(queries, starts, hidden)
            weights = firing_weights(self.attention.constants, queries, firings)[firings.owners]
            cells = firings.rows[firings.owners], firings.answers
            values += sparse.csr_array((weights, cells), values.shape)
        if self.config.irreflexive:
            values.data[values.indices == starts[entry_rows(values)]] = 0
        values.eliminate_zeros()
        if self.attention.prior is not None:
            rows, links, _ = Candidates.of(values, queries, starts)
            values.data *= self.priors(links, None if hidden is None else hidden[rows])
        return Scores(values, normalisers)

    def fire(self, queries: Ints, starts: Ints, hidden: Ints | None = None) -> Firings:
        """Applies the graph's rules with constants. The arguments are those of `score`."""
        answers = None
        if hidden is not None:  # --max_degree may have dropped either edge.
            ends = self.graph.targets[hidden[:, 0]], self.graph.sources[hidden[:, 1]]
            answers = np.select(list(hidden.T >= 0), ends, -1)
        return constant_rules(self.graph).fire(queries, starts, answers)

    def priors(self, links: Questions, hidden: Ints | None = None) -> Floats:
        """Returns the factor on each link's score, without that link's row of `hidden` edges."""
        graph, table, (queries, starts, answers) = self.graph, self.attention.prior, links
        if table is None:
            return np.ones(len(answers))

        def logs_of(queries: Ints, degrees: Degrees) -> Floats:
            rows, columns, values = profiles(degrees, graph.operator_count)
            sums = np.bincount(rows, values * table[queries[rows], columns], len(queries))
            return sums.astype(float)

        size = graph.entity_count
        keys, indices = renumber(queries * size + answers, len(table) * size)
        logs = logs_of(keys // size, graph.degrees(keys % size))[indices]
        if hidden is not None:
            is_own = (hidden >= 0) & (graph.sources[hidden] == answers[:, None])
            affected = np.flatnonzero(is_own.any(1))
            degrees = graph.degrees(answers[affected])
            lost = np.where(is_own[affected], graph.operators[hidden[affected]], -1)[degrees.rows]
            counts = degrees.counts - (lost == degrees.operators[:, None]).sum(1)
            logs[affected] = logs_of(queries[affected], degrees._replace(counts=counts))
        logs += table[queries, -1] * (answers == starts)
        return np.asarray(np.exp(np.clip(logs, -MAX_LOG_WEIGHT, MAX_LOG_WEIGHT)))

    def _score_chains(self, queries: Ints, starts: Ints, hidden: Ints | None) -> Scores:
        count, components, hops = len(starts), self.attention.components, self.attention.hops
        questions = np.repeat(np.arange(count), components)  # A row per question and component.
        unique_queries, groups = np.unique(queries, return_inverse=True)
        groups = (groups[:, None] * components + np.arange(components)).ravel()
        tables = self.attention.operators[unique_queries].astype(float)
        tables = tables.reshape(-1, *tables.shape[2:])
        read_weights = self.attention.memories[queries[questions]].astype(float)
        shape = len(questions), self.graph.entity_count
        memories = [indicator(np.arange(len(questions)), starts[questions], shape)]
        normalisers = np.ones((len(questions), hops))

        def read(step: int) -> sparse.csr_array:
            used = [s for s in range(step + 1) if read_weights[:, step, s].any()]
            first, *others = (_scale_rows(memories[s], read_weights[:, step, s]) for s in used)
            return sum(others, first)

        for hop in range(hops):
            before = read(hop)
            if hidden is None:
                after = self._hop(before, groups, tables[:, hop])
            else:
                after = self._hop_without(hidden[questions], before, groups, tables[:, hop])
            if self.config.avoid_start:
                after.data[after.indices == starts[questions][entry_rows(after)]] = 0
            if tables[:, hop, -1].any():
                after += _scale_rows(before, tables[groups, hop, -1])
            if not self.config.no_norm:
                normalisers[:, hop] = np.maximum(after.sum(1), self.config.thr)
            memories.append(_scale_rows(after, 1 / normalisers[:, hop]))
        values = read(hops)
        if components > 1:
            values = indicator(questions, np.arange(len(questions)), (count, shape[0])) @ values
        return Scores(values, normalisers.reshape(count, components, hops))

    def score_links(self, links: Questions) -> tuple[Floats, Floats]:
        """Scores each link as if the graph did not state it.

        Returns the scores [B], and the normalisers [B, L, H] that they were computed with.
        """
        count, attention = len(links.starts), self.attention
        scores = np.zeros(count)
        normalisers = np.ones((count, attention.components, attention.hops))
        for chunk in self.chunks(links.queries, links.starts):
            part = links.take(chunk)
            queries, starts, answers = part
            values, normalisers[chunk] = self.score(queries, starts, self.graph.own_edges(part))
            rows = entry_rows(values)
            own = values.indices == answers[rows]
            scores[chunk[rows[own]]] = values.data[own]
        return scores, normalisers

    def _hop_without(
        self, hidden: Ints, before: sparse.csr_array, groups: Ints, table: Floats
    ) -> sparse.csr_array:
        """Takes one hop in which each row avoids its own `hidden` edges.

        Entities that such an edge leaves are followed edge by edge. Subtracting the edge's flow
        afterwards would leave rounding errors larger than the scores of light rules.
        """
        graph, rows = self.graph, entry_rows(before)
        sources = np.where(hidden >= 0, graph.sources[hidden], -1)
        affected = (before.indices[:, None] == sources[rows]).any(1)
        entries, edges = graph.out_edges(before.indices[affected])
        owners = rows[affected][entries]
        flows = before.data[affected][entries] * table[groups[owners], graph.operators[edges]]
        flows[(edges[:, None] == hidden[owners]).any(1)] = 0
        direct = sparse.csr_array((flows, (owners, graph.targets[edges])), before.shape)
        rest = before.copy()
        rest.data[affected] = 0
        rest.eliminate_zeros()
        return self._hop(rest, groups, table) + direct

    def _hop(self, before: sparse.csr_array, groups: Ints, table: Floats) -> sparse.csr_array:
        """Takes one hop for all rows. Each weighs the operators by its group's row of `table`."""
        graph, size = self.graph, self.graph.entity_count
        keys = groups[entry_rows(before)] * size + before.indices
        keys, columns = renumber(keys, len(table) * size)
        owners, sources = np.divmod(keys, size)
        rows, edges = graph.out_edges(sources)
        weights = table.ravel()[(owners * table.shape[1])[rows] + graph.operators[edges]]
        degrees = graph.offsets[sources + 1] - graph.offsets[sources]
        offsets = np.concatenate([[0], np.cumsum(degrees)])
        step = sparse.csr_array((weights, graph.targets[edges], offsets), (len(keys), size))
        reached = sparse.csr_array((before.data, columns, before.indptr), (len(groups), len(keys)))
        return reached @ step

    @functools.cached_property
    def costs(self) -> Floats:
        """The most edges that a question from each entity follows, over all kinds of rules."""
        costs = edges_followed(self.graph, self.attention.hops) * self.attention.components
        if self.attention.constants is not None:
            costs += constant_rules(self.graph).costs
        return costs


def _scale_rows(matrix: sparse.csr_array, factors: Floats) -> sparse.csr_array:
    data = matrix.data * np.repeat(factors, np.diff(matrix.indptr))
    return sparse.csr_array((data, matrix.indices, matrix.indptr), matrix.shape)


class Candidates(NamedTuple):
    """The answers that a batch of questions reached, to be ranked and filtered."""

    rows: Ints  # The index of each one's question, in ascending order.
    links: Questions
    scores: Floats

    @staticmethod
    def of(values: sparse.csr_array, queries: Ints, starts: Ints) -> "Candidates":
        """Returns a candidate for each stored entry of the scores `values`, [B, E]."""
        rows = entry_rows(values)
        links = Questions(queries[rows], starts[rows], values.indices.astype(np.int64))
        return Candidates(rows, links, values.data)

    @staticmethod
    def one_each(links: Questions) -> "Candidates":
        """Returns each link as the only candidate of its own question."""
        return Candidates(np.arange(len(links.starts)), links, np.zeros(len(links.starts)))

    def where(self, selected: Bools) -> "Candidates":
        return self.take(np.flatnonzero(selected))

    def order(self, count: int) -> Ints:
        """Returns the indices of each question's best `count` candidates (0 for all), in order."""
        fractions, exponents = np.frexp(self.scores)
        rounded = np.ldexp(np.round(fractions * 2**_SIGNIFICANT_BITS), exponents)
        selected = np.ones(len(rounded), bool)
        bounds = np.flatnonzero(np.diff(self.rows, prepend=-1, append=-1))
        # Partitioning the long rows spares most of the sorting.
        for row in np.flatnonzero((np.diff(bounds) > 10 * count) & (count > 0)):
            span = slice(*bounds[row : row + 2])
            selected[span] = rounded[span] >= np.partition(rounded[span], -count)[-count]
        order = np.flatnonzero(selected)
        order = order[np.lexsort((self.links.answers[order], -rounded[order], self.rows[order]))]
        return order[index_in_group(self.rows[order]) < count] if count else order

    def stated_in(self, graph: Graph, queries: Ints, starts: Ints) -> Bools:
        """Tells for each candidate of these questions whether the graph states its link."""
        rows, edges = graph.follow(starts, queries)
        stated = np.sort(rows * graph.entity_count + graph.targets[edges])
        indices = locate(stated, self.rows * graph.entity_count + self.links.answers)[0]
        return np.bincount(indices, minlength=len(self.rows)) > 0

    def values_in(self, matrix: sparse.csr_array) -> Floats:
        """Returns each candidate's entry in a [B, E] matrix, which is 0 if none is stored."""
        keys = self.rows * matrix.shape[1] + self.links.answers
        order, values = np.argsort(keys), np.zeros(len(keys))
        stored = entry_rows(matrix) * matrix.shape[1] + matrix.indices
        entries, indices = locate(keys[order], stored)
        values[order[indices]] = matrix.data[entries]
        return values

    def take(self, index: Ints) -> "Candidates":
        return Candidates(self.rows[index], self.links.take(index), self.scores[index])
