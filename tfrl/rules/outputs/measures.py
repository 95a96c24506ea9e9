"""Rules, and their support and precision on a graph."""

import dataclasses
from typing import NamedTuple

import numpy as np

from tfrl.rules.data.graph import Graph, Ints, Questions, distinct
from tfrl.rules.outputs.weights import Body

_MOST_PAIRS = 1_000_000


def inverted(body: Body, relations: int) -> Body:
    """The same path, walked from its other end."""
    return tuple((operator + relations) % (2 * relations) for operator in reversed(body))


class Measure(NamedTuple):
    pairs: int  # Distinct pairs of entities that the body joins.
    support: int  # Those for which the head holds as well.
    estimated: bool  # From a sample of the start entities.

    @property
    def precision(self) -> float:
        return self.support / self.pairs if self.pairs else 0.0


def measure(
    graph: Graph, known: Graph, query: int, body: Body, starts: Ints | None, irreflexive: bool
) -> Measure:
    """From `starts`, or from every entity."""
    if starts is None:
        starts = graph.sources_of(body[0]) if body else np.arange(graph.entity_count)
    starts = np.random.default_rng(0).permutation(starts)  # So a prefix is a random sample.
    places, ends, sampled = _walk(graph, starts, body)
    pairs = Questions(np.full(len(ends), query), starts[places], ends)
    pairs = pairs.take(np.flatnonzero((pairs.starts != ends) | (not irreflexive)))
    scale = len(starts) / max(sampled, 1)
    counts = len(pairs.starts), int(known.states(pairs).sum())
    return Measure(round(counts[0] * scale), round(counts[1] * scale), scale > 1)


def without_circular(graph: Graph, query: int, body: Body, found: Measure, loops: bool) -> Measure:
    """Take out of a measure the facts that the body joins only by way of themselves.

    `r(X, Y) <- r(X, A), s(A, B), s(Y, B)` reaches every fact with A = Y, which shows nothing.
    `loops` tells whether the measure counts pairs of an entity with itself.
    """
    if not {query, *inverted((query,), graph.relation_count)} & set(body):
        return found
    starts = graph.sources_of(query)
    rows, edges = graph.following(starts, query)
    facts = Questions(np.full(len(rows), query), starts[rows], graph.targets[edges])
    counted = np.flatnonzero((facts.starts != facts.answers) | loops)
    facts = facts.take(np.random.default_rng(0).permutation(counted))
    own = graph.own_edges(facts)
    # The last atom is looked up and not followed, since only one of its ends matters.
    places, ends, sampled = _walk(graph, facts.starts, body[:-1], own)
    last_atoms = Questions(np.full(len(ends), body[-1]), ends, facts.answers[places])
    rows, edges = graph.matching(last_atoms)
    proved = distinct(places[rows][(edges[:, None] != own[places[rows]]).all(1)])
    scale = len(facts.starts) / max(sampled, 1)
    support = min(round(len(proved) * scale), found.support)
    return Measure(found.pairs - found.support + support, support, found.estimated or scale > 1)


def _walk(
    graph: Graph, starts: Ints, body: Body, hidden: Ints | None = None
) -> tuple[Ints, Ints, int]:
    """Follow the body from each start, avoiding that start's row of `hidden` edges.

    Returns the distinct pairs of a place in `starts` and an end, and how many starts were followed:
    where there would be too many pairs, only the first are.
    """
    size = graph.entity_count
    places, ends, sampled = np.arange(len(starts)), starts, len(starts)
    for operator in body:
        coming = np.cumsum(graph.count_following(ends, operator))
        if len(coming) and coming[-1] > _MOST_PAIRS:
            sampled = int(places[np.searchsorted(coming, _MOST_PAIRS)]) + 1
            places, ends = places[places < sampled], ends[places < sampled]
        rows, edges = graph.following(ends, operator)
        if hidden is not None:
            visible = (edges[:, None] != hidden[places[rows]]).all(1)
            rows, edges = rows[visible], edges[visible]
        places, ends = np.divmod(distinct(places[rows] * size + graph.targets[edges]), size)
    return places, ends, sampled


@dataclasses.dataclass(frozen=True)
class Rule:
    """topic(X, Y) <- a path from X to Y."""

    topic: int
    body: Body
    weights: tuple[float, ...]  # When asked for the head, and for the tail if that is ever done.
    measure: Measure

    @property
    def weight(self) -> float:
        return sum(self.weights) / len(self.weights)
