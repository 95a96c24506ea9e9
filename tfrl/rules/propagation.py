"""Computes a training batch's scores and losses in TensorFlow, on the part of the graph it reaches.

This is the recurrence of `tfrl.rules.scores`, made differentiable. Which edges a batch reaches does
not depend on the weights, so its `Subgraph` is built on the host while the previous step runs.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfrl.rules.config import ModelConfig
from tfrl.rules.constants import FEATURES, constant_rules
from tfrl.rules.graph import Bools, Floats, Graph, Ints, Questions, locate, renumber
from tfrl.rules.scores import MAX_LOG_WEIGHT, profiles

_SHARED_ROW_WASTE = 16  # A sparse product's entry costs about this many of a dense one's.


class Hop(NamedTuple):
    """The edges from the previous hop's nodes, the old ones, to this hop's, the new ones."""

    questions: Ints  # [N] each new node's question
    sources: Ints  # [edges] old nodes
    weights: Ints  # [edges] operator * Q + query
    targets: Ints  # [edges] new nodes
    kept_from: Ints  # [kept] old nodes that are also new ones
    kept_to: Ints  # [kept] their indices among the new nodes


class Outflow(NamedTuple):
    """The out-degrees of the nodes before the last hop, which give that hop's normaliser.

    They form a sparse matrix to multiply with attention as [K * Q / `width`, `width` * L]. Where
    many questions reach the same entities, it has a row per entity and `width` is Q. Otherwise it
    has a row per node, and `width` is 1.
    """

    cells: Ints  # [entries, 2]
    counts: Ints  # [entries]
    height: Ints  # []
    width: Ints  # []
    indices: Ints  # [N] each node's row in the product, as [-1, L]


class FiredRules(NamedTuple):
    """The firings of rules with constants, and the nodes of the last hop that they reach."""

    rows: Ints  # [F] query * 2 + way
    operators: Ints  # [F]
    features: Floats  # [F, FEATURES]
    owners: Ints  # [A] firings
    nodes: Ints  # [A]


class Profiles(NamedTuple):
    """What the prior reads of the last hop's nodes: a sparse matrix with a row for each entity."""

    cells: Ints  # [entries, 2]
    values: Floats  # [entries]
    height: Ints  # []
    indices: Ints  # [N] row * Q + query
    starts: Ints  # [B] the nodes that are their question's start


class Subgraph(NamedTuple):
    """The nodes and edges that a batch of questions reaches, as arrays of indices."""

    queries: Ints  # [Q]
    rows: Ints  # [B] each question's index in `queries`
    hops: tuple[Hop, ...]
    answers: Ints  # [B] nodes of the last hop
    outflow: Outflow | None  # It is set if the last hop goes to the answers alone.
    contrast_mask: Bools | None  # [N] Otherwise, this marks the answers and the wrong nodes.
    fired: FiredRules | None = None
    profiles: Profiles | None = None

    def pack(self) -> tf.Tensor:
        """Returns the sizes and then the values of the arrays, to copy to a device at once.

        Most are integers, held as float64 because a GPU has no kernel that splits int64.
        """
        arrays = [array.ravel() for array in tf.nest.flatten(self) if array is not None]
        sizes = [array.size for array in arrays]
        return tf.convert_to_tensor(np.concatenate([sizes, *arrays], dtype=float))

    def unpack(self, packed: tf.Tensor) -> "Subgraph":
        """Undoes `pack` for any subgraph of the builder that made this one."""
        count = sum(array is not None for array in tf.nest.flatten(self))
        parts = iter(tf.split(packed[count:], tf.cast(packed[:count], tf.int32), num=count))

        def like(array: Ints) -> tf.Tensor:
            shape = [-1, *array.shape[1:]] if array.ndim else []
            return tf.cast(tf.reshape(next(parts), shape), array.dtype)

        subgraph: Subgraph = tf.nest.map_structure(lambda x: x if x is None else like(x), self)
        return subgraph


@dataclasses.dataclass(frozen=True)
class SubgraphBuilder:
    """Finds the subgraphs of batches in one graph."""

    graph: Graph
    config: ModelConfig
    known: Graph | None = None  # If the known answers are given, the last hop goes everywhere.

    def build(self, questions: Questions, hide: bool) -> Subgraph:
        """Returns a batch's subgraph. With `hide`, it lacks the edges that state the answers."""
        graph, config, count = self.graph, self.config, len(questions.starts)
        size = graph.entity_count
        queries, rows = np.unique(questions.queries, return_inverse=True)
        hidden = graph.matching_edges(questions)[1] if hide else np.zeros(0, np.int64)
        visible = np.ones(len(graph.targets), bool)
        visible[hidden] = False
        owners, entities = np.arange(count), questions.starts
        answer_keys = owners * size + questions.answers

        def visible_edges(sources: Ints, edges: Ints) -> tuple[Ints, Ints, Ints]:
            seen = visible[edges]
            if config.scores.avoid_start:
                seen &= graph.targets[edges] != questions.starts[owners][sources]
            sources, edges = sources[seen], edges[seen]
            return sources, edges, graph.operators[edges] * len(queries) + rows[owners][sources]

        last_keys = [answer_keys]  # The last hop has these nodes, even if no chain reaches them.
        if config.constants:
            own = questions.answers if hide else None
            firings = constant_rules(graph).fire(questions.queries, questions.starts, own)
            last_keys.append((firings.rows * size)[firings.owners] + firings.answers)

        hops = []
        for hop in range(config.hops - 1 if self.known is None else config.hops):
            sources, edges, weights = visible_edges(*graph.out_edges(entities))
            keys = [(owners * size)[sources] + graph.targets[edges], owners * size + entities]
            if hop == config.hops - 1:
                keys += last_keys
            nodes, indices = renumber(np.concatenate(keys), count * size)
            targets, kept, last = np.split(indices, [len(edges), len(edges) + len(owners)])
            owners, entities = np.divmod(nodes, size)
            hops.append(Hop(owners, sources, weights, targets, np.arange(len(kept)), kept))

        if self.known is not None:
            answers, is_start = last[:count], entities == questions.starts[owners]
            contrast_mask = ~(is_start & config.scores.irreflexive)
            asked, edges = self.known.follow(questions.starts, questions.queries)
            contrast_mask[locate(nodes, asked * size + self.known.targets[edges])[1]] = False
            contrast_mask[answers] = True
            subgraph = Subgraph(queries, rows, tuple(hops), answers, None, contrast_mask)
            if config.constants:
                ways, features = rows[firings.rows] * 2 + firings.ways, firings.features()
                columns = firings.operators, features.astype(np.float32), firings.owners
                subgraph = subgraph._replace(fired=FiredRules(ways, *columns, last[count:]))
            if config.answer_prior:
                found = self._profiles(entities, rows[owners], len(queries), hidden, is_start)
                subgraph = subgraph._replace(profiles=found)
            return subgraph

        answers = np.arange(count)
        last_edges = graph.edges_between(entities, questions.answers[owners])
        sources, _, weights = visible_edges(*last_edges)
        at_answer = np.flatnonzero(entities == questions.answers[owners])
        hops.append(Hop(answers, sources, weights, owners[sources], at_answer, owners[at_answer]))
        outflow = self._outflow(entities, rows[owners], len(queries), hidden)
        return Subgraph(queries, rows, tuple(hops), answers, outflow, None)

    def _profiles(
        self, entities: Ints, rows: Ints, queries: int, hidden: Ints, is_start: Bools
    ) -> Profiles:
        unique_entities, indices = renumber(entities, self.graph.entity_count)
        degrees = self.graph.degrees(unique_entities, hidden)
        *cells, values = profiles(degrees, self.graph.operator_count)
        matrix = np.stack(cells, 1), values.astype(np.float32), np.array(len(unique_entities))
        return Profiles(*matrix, indices * queries + rows, np.flatnonzero(is_start))

    def _outflow(self, entities: Ints, rows: Ints, queries: int, hidden: Ints) -> Outflow:
        unique_entities, indices = renumber(entities, self.graph.entity_count)
        if len(unique_entities) * queries <= _SHARED_ROW_WASTE * len(entities):
            degrees = self.graph.degrees(unique_entities, hidden)
            columns, indices = degrees.operators, indices * queries + rows
            shape = len(unique_entities), queries
        else:
            degrees = self.graph.degrees(entities, hidden)
            columns = degrees.operators * queries + rows[degrees.rows]
            indices, shape = np.arange(len(entities)), (len(entities), 1)
        cells = np.stack([degrees.rows, columns], 1)
        return Outflow(cells, degrees.counts, np.array(shape[0]), np.array(shape[1]), indices)


def propagate(
    operators: tf.Tensor,
    memories: tf.Tensor,
    subgraph: Subgraph,
    config: ModelConfig,
    dropout: float = 0.0,
    seed: tf.Tensor | None = None,
) -> tf.Tensor:
    """Returns the scores [N] that chain rules give the last hop's nodes.

    Args:
        operators: [Q, L, H, K + 1], the model's attention for `subgraph.queries`.
        memories: [Q, H + 1, H + 1], likewise.
        subgraph: The batch's subgraph, as tensors.
        config: The architecture, and how to normalise.
        dropout: The fraction of nodes that each hop drops.
        seed: The scalar seed of that dropout.
    """
    operators.shape.assert_has_rank(4)
    components, count = config.components, tf.size(subgraph.rows)
    tables = tf.unstack(tf.transpose(operators, [2, 3, 0, 1]))  # Each [K + 1, Q, L].
    read_weights = tf.unstack(_gather(memories, subgraph.rows), axis=1)  # Each [B, H + 1].
    owners = tf.range(tf.cast(count, tf.int64))
    before = tf.ones([count, components])  # z_t, on the current nodes: [N, L].
    history = [before]  # Neural-LP's memories, likewise.

    for step, (hop, table) in enumerate(zip(subgraph.hops, tables, strict=True)):
        size = tf.size(hop.questions)
        flows = _gather(tf.reshape(table, [-1, components]), hop.weights)
        flows = flows * _gather(before, hop.sources) if step else flows
        after = _segment_sum(flows, hop.targets, size)
        if config.is_drum:
            identity_weights = _gather(_gather(table[-1], subgraph.rows), owners)
            after += _carry(before * identity_weights, hop)
        if not config.scores.no_norm:
            if subgraph.outflow is not None and step == len(tables) - 1:
                rates = _outflow(table, subgraph.outflow)
                rates = rates + identity_weights if config.is_drum else rates
                totals = _segment_sum(before * rates, owners, count)
            else:
                totals = _segment_sum(after, hop.questions, count)
            after /= _gather(tf.maximum(totals, config.scores.thr), hop.questions)
        if dropout:
            after = tf.nn.experimental.stateless_dropout(after, dropout, tf.stack([seed, step]))
        before, owners = after, hop.questions
        if not config.is_drum:
            history = [*(_carry(u, hop) for u in history), after]
            reads = tf.split(read_weights[step + 1], len(tables) + 1, 1)
            parts = [u * _gather(c, owners) for u, c in zip(history, reads, strict=False)]
            before = tf.add_n(parts)
    return tf.reduce_sum(before, 1)


def constant_scores(weights: tf.Tensor, subgraph: Subgraph) -> tf.Tensor:
    """Returns what rules with constants add to the scores [N], given the model's `weights`."""
    assert subgraph.fired is not None
    rows, operators, features, owners, nodes = subgraph.fired
    slopes, biases = weights[..., :FEATURES], weights[..., FEATURES:]
    logs = tf.reduce_sum(features * _gather(tf.reshape(slopes, [-1, FEATURES]), rows), 1)
    logs += _gather(tf.reshape(biases, [-1]), rows * biases.shape[-1] + operators)
    reached = _gather(_bounded_exp(logs), owners)
    return _segment_sum(reached, nodes, tf.size(subgraph.hops[-1].questions))


def prior_factors(weights: tf.Tensor, subgraph: Subgraph) -> tf.Tensor:
    """Returns the factors [N] on the scores, given the model's `weights` [Q, 2K + 1]."""
    assert subgraph.profiles is not None
    cells, values, height, indices, starts = subgraph.profiles
    matrix = tf.SparseTensor(cells, values, [height, weights.shape[1] - 1])
    product = tf.sparse.sparse_dense_matmul(matrix, tf.transpose(weights[:, :-1]))
    logs = _gather(tf.reshape(product, [-1]), indices)
    logs += _segment_sum(_gather(weights[:, -1], subgraph.rows), starts, tf.size(indices))
    return _bounded_exp(logs)


def _bounded_exp(logs: tf.Tensor) -> tf.Tensor:
    return tf.exp(tf.clip_by_value(logs, -MAX_LOG_WEIGHT, MAX_LOG_WEIGHT))


def likelihood_loss(scores: tf.Tensor, subgraph: Subgraph, min_score: float) -> tf.Tensor:
    """Returns the original's loss [B], -log of each answer's score, from the nodes' scores [N].

    An answer that is not reached has no gradient.
    """
    return -tf.math.log(tf.maximum(_gather(scores, subgraph.answers), min_score))


def contrastive_loss(
    scores: tf.Tensor, subgraph: Subgraph, min_score: float, sharpness: tf.Tensor
) -> tf.Tensor:
    """Returns -log of the answer's share of score ** sharpness, among it and the wrong entities.

    scores: [N]; sharpness: [B] -> [B]. An unreached answer costs as much as in `likelihood_loss`.
    """
    owners, count = subgraph.hops[-1].questions, tf.size(subgraph.rows)
    logits = _gather(sharpness, owners) * tf.math.log(tf.maximum(scores, min_score))
    logits = tf.where(subgraph.contrast_mask, logits, -1e9)
    max_logits = tf.stop_gradient(tf.math.unsorted_segment_max(logits, owners, count))
    logits -= tf.gather(max_logits, owners)
    totals = tf.math.unsorted_segment_sum(tf.exp(logits), owners, count)
    losses = tf.math.log(totals) - _gather(logits, subgraph.answers)
    is_reached = tf.gather(scores, subgraph.answers) > min_score
    return tf.where(is_reached, losses, -tf.math.log(min_score))


def _carry(values: tf.Tensor, hop: Hop) -> tf.Tensor:
    """Moves values from a hop's old nodes to the same entities among its new ones."""
    return _segment_sum(_gather(values, hop.kept_from), hop.kept_to, tf.size(hop.questions))


def _outflow(table: tf.Tensor, outflow: Outflow) -> tf.Tensor:
    """Sums the attention over the edges that leave each node. table: [K + 1, Q, L] -> [N, L]."""
    components = table.shape[-1]
    dense = tf.reshape(table, [-1, outflow.width * components])
    shape = [outflow.height, tf.shape(dense, tf.int64)[0]]
    degrees = tf.SparseTensor(outflow.cells, tf.cast(outflow.counts, tf.float32), shape)
    product = tf.sparse.sparse_dense_matmul(degrees, dense)
    return _gather(tf.reshape(product, [-1, components]), outflow.indices)


def _gather(values: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """Returns `tf.gather` with a dense gradient. Sparse ones would be joined, and summed late."""

    @tf.custom_gradient
    def gather(values: tf.Tensor) -> tuple[tf.Tensor, object]:
        return tf.gather(values, rows), lambda d: _segment_sum(d, rows, tf.shape(values)[0])

    return gather(values)


def _segment_sum(values: tf.Tensor, rows: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """Returns `unsorted_segment_sum`. For rows of many values, a sparse product is 10x faster."""

    @tf.custom_gradient
    def segment_sum(values: tf.Tensor) -> tuple[tf.Tensor, object]:
        if values.shape.rank != 2 or values.shape[1] == 1:
            sums = tf.math.unsorted_segment_sum(values, rows, size)
        else:
            count = tf.size(rows, tf.int64)
            cells, shape = tf.stack([rows, tf.range(count)], 1), [tf.cast(size, tf.int64), count]
            members = tf.SparseTensor(cells, tf.ones([count]), shape)
            sums = tf.sparse.sparse_dense_matmul(members, values)
        return sums, lambda upstream: tf.gather(upstream, rows)

    return segment_sum(values)
