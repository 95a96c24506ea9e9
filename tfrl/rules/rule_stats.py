"""Counts how often a rule applies to a graph, and how often it is right.

Head coverage and PCA confidence are AMIE's measures (Galárraga et al. 2013). The second assumes
that a graph which has one answer to a question has them all, and judges no other question.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tfrl.rules.constants import ConstantRules
from tfrl.rules.graph import Graph, Ints, Questions, sorted_unique
from tfrl.rules.notation import Body, Rule, inverted
from tfrl.rules.scores import indicator

_MAX_PAIRS = 1_000_000


class RuleStats(NamedTuple):
    """A rule's counts on one graph."""

    pairs: int  # Distinct pairs of entities that the body joins.
    support: int  # Those for which the conclusion holds as well.
    judged: int  # Those whose question has some answer in the graph.
    facts: int  # The triples of the conclusion's relation.
    estimated: bool  # From a sample of the start entities.

    @property
    def precision(self) -> float:
        return self.support / max(self.pairs, 1)

    @property
    def head_coverage(self) -> float:
        return self.support / max(self.facts, 1)

    @property
    def pca_confidence(self) -> float:
        return self.support / max(self.judged, 1)


class RuleCounter:
    """Measures rules whose bodies follow `graph`, and whose conclusions `known` confirms.

    The two differ only for questions in words, whose answers are known only for the entities that
    they were asked about.
    """

    def __init__(self, graph: Graph, known: Graph, irreflexive: bool) -> None:
        self._graph, self._known, self._irreflexive = graph, known, irreflexive
        self._facts = np.bincount(known.operators, minlength=known.operator_count)
        for_heads, for_tails = known.count_sources().reshape(2, -1)
        # PCA judges by the direction that has fewer answers to each question.
        self._judges_tails = for_tails >= for_heads
        self.chain = functools.cache(self._count_chain)

    def _count_chain(self, rule: Rule) -> RuleStats:
        """Counts a chain rule's pairs, by walking from Y to X."""
        graph, known, topic = self._graph, self._known, rule.topic
        body, in_words = inverted(rule.body, graph.relation_count), known is not graph
        if in_words:
            starts = known.sources_of(topic)
        else:
            starts = graph.sources_of(body[0]) if body else np.arange(graph.entity_count)
        starts = np.random.default_rng(0).permutation(starts)  # So a prefix is a random sample.
        indices, ends, sampled = _walk(graph, starts, body)
        pairs = Questions(np.full(len(ends), topic), starts[indices], ends)
        pairs = pairs.take(np.flatnonzero((pairs.starts != ends) | (not self._irreflexive)))
        if self._judges_tails[topic] and not in_words:
            answers = known.count_edges(pairs.answers, topic + known.relation_count)
        else:
            answers = known.count_edges(pairs.starts, topic)
        scale = len(starts) / max(sampled, 1)
        counts = len(answers), known.contains(pairs).sum(), np.count_nonzero(answers)
        joined, support, judged = (round(count * scale) for count in counts)
        is_estimated = scale > 1
        is_recursive = not in_words and (topic in body or topic + graph.relation_count in body)
        if is_recursive:
            proved, is_sample = self._count_proved(topic, body)
            circular = max(support - proved, 0)
            joined, support, judged = joined - circular, support - circular, judged - circular
            is_estimated |= is_sample
        return RuleStats(joined, support, judged, int(self._facts[topic]), is_estimated)

    def _count_proved(self, query: int, body: Body) -> tuple[int, bool]:
        """Counts the facts that the body joins without using them, and tells if that is a sample.

        `r(X, Y) <- r(X, A), s(A, B), s(Y, B)` reaches every fact with A = Y, which shows nothing.
        """
        graph = self._graph
        starts = graph.sources_of(query)
        rows, edges = graph.follow(starts, query)
        facts = Questions(np.full(len(rows), query), starts[rows], graph.targets[edges])
        counted = np.flatnonzero((facts.starts != facts.answers) | (not self._irreflexive))
        facts = facts.take(np.random.default_rng(0).permutation(counted))
        own = graph.own_edges(facts)
        # The last atom is looked up and not followed, since only one of its ends matters.
        indices, ends, sampled = _walk(graph, facts.starts, body[:-1], own)
        last_atoms = Questions(np.full(len(ends), body[-1]), ends, facts.answers[indices])
        rows, edges = graph.matching_edges(last_atoms)
        proved = sorted_unique(indices[rows][(edges[:, None] != own[indices[rows]]).all(1)])
        scale = len(facts.starts) / max(sampled, 1)
        return round(len(proved) * scale), scale > 1

    def constants(self, table: ConstantRules, numbers: Ints) -> Iterator[RuleStats]:
        """Yields the counts of the table's rules that have these numbers."""
        known, bodies = self._known, table.bodies[numbers]
        queries = known.inverse(table.operators[table.heads[numbers]])  # They ask for the constant.
        asks_tail, topics = np.divmod(queries, known.relation_count)
        pairs, supports = table.body_sizes[numbers], table.supports[numbers]
        shape = known.entity_count, known.operator_count
        answered = table.members @ indicator(known.sources, known.operators, shape).sign()
        judged = pairs.copy()  # The constant itself has answers, as does everyone who is counted.
        at = np.flatnonzero((self._judges_tails[topics] == asks_tail) & (bodies != table.everyone))
        if len(at):
            judged[at] = answered[bodies[at], queries[at]]
        for counts in np.stack([pairs, supports, judged, self._facts[topics]], 1).tolist():
            yield RuleStats._make([*counts, False])


def _walk(
    graph: Graph, starts: Ints, body: Body, hidden: Ints | None = None
) -> tuple[Ints, Ints, int]:
    """Follows the body from each start, avoiding that start's row of `hidden` edges.

    Returns the distinct pairs of an index in `starts` and an end, and how many starts were
    followed: where there would be too many pairs, only the first are.
    """
    size = graph.entity_count
    indices, ends, sampled = np.arange(len(starts)), starts, len(starts)
    for operator in body:
        coming = np.cumsum(graph.count_edges(ends, operator))
        if len(coming) and coming[-1] > _MAX_PAIRS:
            sampled = int(indices[np.searchsorted(coming, _MAX_PAIRS)]) + 1
            indices, ends = indices[indices < sampled], ends[indices < sampled]
        rows, edges = graph.follow(ends, operator)
        if hidden is not None:
            visible = (edges[:, None] != hidden[indices[rows]]).all(1)
            rows, edges = rows[visible], edges[visible]
        indices, ends = np.divmod(sorted_unique(indices[rows] * size + graph.targets[edges]), size)
    return indices, ends, sampled
