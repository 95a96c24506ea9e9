"""Rules from attention, and their support and precision on a graph."""

import dataclasses
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tfrl.rules.attention import Attention
from tfrl.rules.graph import Graph, Ints, Questions, distinct

Body = tuple[int, ...]  # Operators, in the order in which they are applied.
Weighted = list[tuple[Body, float]]

_PRUNING_MARGIN = 8  # A body can be spelt in several ways, each lighter than the threshold.
_MOST_PAIRS = 1_000_000


def extract(attention: Attention, query: int, threshold: float, irreflexive: bool) -> Weighted:
    """Distinct bodies that weigh at least `threshold`, heaviest first. There is always one."""
    by_length = defaultdict(list)
    for body in sorted(_candidates(attention, query, threshold / _PRUNING_MARGIN)):
        if body or not irreflexive:
            by_length[len(body)].append(body)
    rules: Weighted = []
    for bodies in by_length.values():
        weights = attention.weigh(np.full(len(bodies), query), np.array(bodies, np.int64))
        rules += zip(bodies, weights.tolist(), strict=True)
    least = min(threshold, max(weight for _, weight in rules))
    return sorted((rule for rule in rules if rule[1] >= least), key=lambda rule: -rule[1])


def _candidates(attention: Attention, query: int, least: float) -> set[Body]:
    found: set[Body] = set()
    shares = attention.memories[query].tolist()
    for steps in attention.operators[query]:
        memories: list[dict[Body, float]] = [{(): 1.0}]
        for step, weights in enumerate(steps):
            read: dict[Body, float] = defaultdict(float)
            for share, memory in zip(shares[step], memories, strict=False):
                for body, weight in memory.items():
                    read[body] += share * weight
            best = (*max(read, key=read.__getitem__), int(weights[:-1].argmax()))
            written: dict[Body, float] = defaultdict(float, {best: 0.0})
            for body, weight in read.items():
                for operator in np.flatnonzero(weight * weights > least).tolist():
                    longer = body if operator == len(weights) - 1 else (*body, operator)
                    written[longer] += weight * float(weights[operator])
            memories.append(written)
        found.update(*memories)
    return found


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
