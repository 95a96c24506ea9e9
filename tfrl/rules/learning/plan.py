"""The part of the graph that a training batch reaches, as index arrays for the step.

A plan holds no weights. It is made on the host while the previous step runs.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from tfrl.rules.data.graph import Flags, Graph, Ints, Questions, locate, renumber

_SHARED_ROW_WASTE = 16  # A sparse product's entry costs about this many of a dense one's.


class Hop(NamedTuple):
    """From the previous hop's nodes to this one's."""

    questions: Ints  # [N] each new node's question
    sources: Ints  # [edges] old nodes
    weights: Ints  # [edges] operator * Q + query
    targets: Ints  # [edges] new nodes
    kept_from: Ints  # old nodes that are also new ones
    kept_to: Ints


class Outflow(NamedTuple):
    """Out-degrees of the nodes before the last hop, which give its normaliser.

    A sparse matrix to multiply with attention as [K * Q / `width`, `width` * L]. Where many
    questions reach the same entities, it has a row per entity and `width` is Q. Otherwise it has a
    row per node, and `width` is 1.
    """

    cells: Ints  # [entries, 2]
    counts: Ints  # [entries]
    height: Ints  # []
    width: Ints  # []
    places: Ints  # [N] each node's row in the product, as [-1, L]


class Plan(NamedTuple):
    queries: Ints  # [Q]
    rows: Ints  # [B] each question's place in `queries`
    hops: tuple[Hop, ...]
    answers: Ints  # [B] nodes of the last hop
    outflow: Outflow | None  # If the last hop goes to the answers alone.
    contenders: Flags | None  # [N] Otherwise: the answers, and the nodes that are wrong.


@dataclasses.dataclass(frozen=True)
class Planner:
    graph: Graph
    hops: int
    known: Graph | None = None  # Given the right answers, the last hop goes everywhere.
    irreflexive: bool = False

    def plan(self, questions: Questions, hide: bool) -> Plan:
        """With `hide`, no path uses an edge that states one of the batch's answers."""
        graph, count = self.graph, len(questions.starts)
        size = graph.entity_count
        queries, rows = np.unique(questions.queries, return_inverse=True)
        hidden = graph.matching(questions)[1] if hide else np.zeros(0, np.int64)
        visible = np.ones(len(graph.targets), bool)
        visible[hidden] = False
        owners, entities = np.arange(count), questions.starts
        goals = owners * size + questions.answers

        def usable(sources: Ints, edges: Ints) -> tuple[Ints, Ints, Ints]:
            seen = visible[edges]
            sources, edges = sources[seen], edges[seen]
            return sources, edges, graph.operators[edges] * len(queries) + rows[owners][sources]

        hops = []
        for hop in range(self.hops - (self.known is None)):
            sources, edges, weights = usable(*graph.leaving(entities))
            keys = [(owners * size)[sources] + graph.targets[edges], owners * size + entities]
            keys += [goals] if hop == self.hops - 1 else []
            nodes, places = renumber(np.concatenate(keys), count * size)
            targets, kept, _ = np.split(places, [len(edges), len(edges) + len(owners)])
            owners, entities = np.divmod(nodes, size)
            hops.append(Hop(owners, sources, weights, targets, np.arange(len(kept)), kept))

        if self.known is not None:
            answers = np.searchsorted(nodes, goals)
            contenders = ~((entities == questions.starts[owners]) & self.irreflexive)
            asked, edges = self.known.following(questions.starts, questions.queries)
            contenders[locate(nodes, asked * size + self.known.targets[edges])[1]] = False
            contenders[answers] = True
            return Plan(queries, rows, tuple(hops), answers, None, contenders)

        answers = np.arange(count)
        sources, _, weights = usable(*graph.between(entities, questions.answers[owners]))
        there = np.flatnonzero(entities == questions.answers[owners])
        hops.append(Hop(answers, sources, weights, owners[sources], there, owners[there]))
        outflow = self._outflow(entities, rows[owners], len(queries), hidden)
        return Plan(queries, rows, tuple(hops), answers, outflow, None)

    def _outflow(self, entities: Ints, rows: Ints, queries: int, hidden: Ints) -> Outflow:
        distinct, places = renumber(entities, self.graph.entity_count)
        if len(distinct) * queries <= _SHARED_ROW_WASTE * len(entities):
            degrees = self.graph.degrees(distinct, hidden)
            columns, places = degrees.operators, places * queries + rows
            shape = len(distinct), queries
        else:
            degrees = self.graph.degrees(entities, hidden)
            columns = degrees.operators * queries + rows[degrees.rows]
            places, shape = np.arange(len(entities)), (len(entities), 1)
        cells = np.stack([degrees.rows, columns], 1)
        return Outflow(cells, degrees.counts, np.array(shape[0]), np.array(shape[1]), places)
