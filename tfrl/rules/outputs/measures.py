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
    size = graph.entity_count
    if starts is None:
        starts = graph.sources_of(body[0]) if body else np.arange(size)
    # Pairs stay sorted by their start's place in this order, so a prefix is a random sample.
    starts = np.random.default_rng(0).permutation(starts)
    places, ends, sampled = np.arange(len(starts)), starts, len(starts)
    for operator in body:
        coming = np.cumsum(graph.count_following(ends, operator))
        if len(coming) and coming[-1] > _MOST_PAIRS:
            sampled = int(places[np.searchsorted(coming, _MOST_PAIRS)]) + 1
            places, ends = places[places < sampled], ends[places < sampled]
        rows, edges = graph.following(ends, operator)
        places, ends = np.divmod(distinct(places[rows] * size + graph.targets[edges]), size)
    pairs = Questions(np.full(len(ends), query), starts[places], ends)
    pairs = pairs.take(np.flatnonzero((pairs.starts != ends) | (not irreflexive)))
    scale = len(starts) / max(sampled, 1)
    counts = len(pairs.starts), int(known.states(pairs).sum())
    return Measure(round(counts[0] * scale), round(counts[1] * scale), sampled < len(starts))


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
