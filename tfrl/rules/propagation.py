"""The part of the graph that a training batch reaches, as index arrays for the step.

A plan holds no weights. It is made on the host while the previous step runs.

The recurrence of `scoring/attention.py` over a batch's plan, and the losses on its scores.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfrl.rules.config import ModelConfig
from tfrl.rules.graph import Flags, Graph, Ints, Questions, locate, renumber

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


def propagate(
    operators: tf.Tensor,
    memories: tf.Tensor,
    plan: Plan,
    config: ModelConfig,
    dropout: float = 0.0,
    seed: tf.Tensor | None = None,
) -> tf.Tensor:
    """operators: [Q, L, H, K + 1]; memories: [Q, H + 1, H + 1] -> the last hop's scores [N]."""
    operators.shape.assert_has_rank(4)
    components, count = config.components, tf.size(plan.rows)
    tables = tf.unstack(tf.transpose(operators, [2, 3, 0, 1]))  # Each [K + 1, Q, L].
    shares = tf.unstack(_take(memories, plan.rows), axis=1)  # Each [B, H + 1].
    owners = tf.range(tf.cast(count, tf.int64))
    before = tf.ones([count, components])  # z_t, on the current nodes: [N, L].
    held = [before]  # Neural-LP's memories, likewise.

    for step, (hop, table) in enumerate(zip(plan.hops, tables, strict=True)):
        size = tf.size(hop.questions)
        flows = _take(tf.reshape(table, [-1, components]), hop.weights)
        after = _sum_into(flows * _take(before, hop.sources) if step else flows, hop.targets, size)
        if config.is_drum:
            stay = _take(_take(table[-1], plan.rows), owners)
            after += _sum_into(_take(before * stay, hop.kept_from), hop.kept_to, size)
        if not config.scores.no_norm:
            if plan.outflow is not None and step == len(tables) - 1:
                rates = _outflow(table, plan.outflow)
                totals = _sum_into(
                    before * (rates + stay if config.is_drum else rates), owners, count
                )
            else:
                totals = _sum_into(after, hop.questions, count)
            after /= _take(tf.maximum(totals, config.scores.thr), hop.questions)
        if dropout:
            after = tf.nn.experimental.stateless_dropout(after, dropout, tf.stack([seed, step]))
        before, owners = after, hop.questions
        if not config.is_drum:
            held = [*(_sum_into(_take(u, hop.kept_from), hop.kept_to, size) for u in held), after]
            reads = tf.split(shares[step + 1], len(tables) + 1, 1)
            before = tf.add_n([u * _take(c, owners) for u, c in zip(held, reads, strict=False)])
    return tf.reduce_sum(before, 1)


def likelihood_loss(scores: tf.Tensor, plan: Plan, floor: float) -> tf.Tensor:
    """scores: [N] -> [B]. An answer that is not reached has no gradient."""
    return -tf.math.log(tf.maximum(_take(scores, plan.answers), floor))


def contrastive_loss(scores: tf.Tensor, plan: Plan, floor: float, sharpness: float) -> tf.Tensor:
    """-log of the answer's share of score ** sharpness, among itself and the wrong entities.

    scores: [N] -> [B]. An answer that is not reached costs what it does in `likelihood_loss`.
    """
    owners, count = plan.hops[-1].questions, tf.size(plan.rows)
    logits = tf.where(plan.contenders, sharpness * tf.math.log(tf.maximum(scores, floor)), -1e9)
    peaks = tf.stop_gradient(tf.math.unsorted_segment_max(logits, owners, count))
    logits -= tf.gather(peaks, owners)
    totals = tf.math.unsorted_segment_sum(tf.exp(logits), owners, count)
    losses = tf.math.log(totals) - _take(logits, plan.answers)
    return tf.where(tf.gather(scores, plan.answers) > floor, losses, -tf.math.log(floor))


def _outflow(table: tf.Tensor, outflow: Outflow) -> tf.Tensor:
    """The attention summed over the edges that leave each node. table: [K + 1, Q, L] -> [N, L]."""
    components = table.shape[-1]
    dense = tf.reshape(table, [-1, outflow.width * components])
    shape = [outflow.height, tf.shape(dense, tf.int64)[0]]
    degrees = tf.SparseTensor(outflow.cells, tf.cast(outflow.counts, tf.float32), shape)
    product = tf.sparse.sparse_dense_matmul(degrees, dense)
    return _take(tf.reshape(product, [-1, components]), outflow.places)


def _take(values: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """`tf.gather` with a dense gradient. Sparse ones would be concatenated, and summed late."""

    @tf.custom_gradient
    def take(values: tf.Tensor) -> tuple[tf.Tensor, object]:
        return tf.gather(values, rows), lambda d: _sum_into(d, rows, tf.shape(values)[0])

    return take(values)


def _sum_into(values: tf.Tensor, rows: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """`unsorted_segment_sum`. For rows of several values, a sparse product is 10 times faster."""

    @tf.custom_gradient
    def total(values: tf.Tensor) -> tuple[tf.Tensor, object]:
        if values.shape.rank != 2 or values.shape[1] == 1:
            sums = tf.math.unsorted_segment_sum(values, rows, size)
        else:
            count = tf.size(rows, tf.int64)
            cells, shape = tf.stack([rows, tf.range(count)], 1), [tf.cast(size, tf.int64), count]
            sums = tf.sparse.sparse_dense_matmul(
                tf.SparseTensor(cells, tf.ones([count]), shape), values
            )
        return sums, lambda upstream: tf.gather(upstream, rows)

    return total(values)
