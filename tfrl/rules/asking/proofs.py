"""The paths behind scores. Their contributions add up to the score."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tfrl.rules.data.graph import Floats, Graph, Ints, Questions, places_in_groups
from tfrl.rules.scoring.reach import cut
from tfrl.rules.scoring.scorer import Scorer

_WALKS_AT_ONCE = 200_000


class Paths(NamedTuple):
    links: Ints  # [P]
    edges: Ints  # [P, H], padded with -1
    contributions: Floats  # [P]

    def take(self, index: Ints) -> "Paths":
        return Paths(self.links[index], self.edges[index], self.contributions[index])


def trace(
    scorer: Scorer, links: Questions, normalisers: Floats, most: int, hidden: Ints | None = None
) -> tuple[Paths, Ints]:
    """Each link's `most` heaviest paths (0 for all) in order, and how many it has.

    normalisers: [links, L, H], those of each link's question.
    hidden: [links, n], the edges that each link's paths may not use, padded with -1.
    """
    graph, attention, count = scorer.graph, scorer.attention, len(links.starts)
    kept = [Paths(np.zeros(0, np.int64), np.zeros((0, attention.hops), np.int64), np.zeros(0))]
    totals = np.zeros(count, np.int64)
    for owners, edges in _paths(graph, links, attention.hops):
        bodies = graph.operators[edges]
        weights = attention.weigh(links.queries[owners], bodies, normalisers[owners])
        if hidden is not None:
            weights[(edges[:, :, None] == hidden[owners, None]).any((1, 2))] = 0
        padding = (0, 0), (0, attention.hops - edges.shape[1])
        paths = Paths(owners, np.pad(edges, padding, constant_values=-1), weights)
        paths = paths.take(np.flatnonzero(weights > 0))
        totals += np.bincount(paths.links, minlength=count)
        kept.append(_heaviest(paths, most))
    return _heaviest(Paths(*map(np.concatenate, zip(*kept, strict=True))), most), totals


def _heaviest(paths: Paths, most: int) -> Paths:
    order = np.lexsort((-paths.contributions, paths.links))
    return paths.take(order[places_in_groups(paths.links[order]) < most] if most else order)


def _paths(graph: Graph, links: Questions, hops: int) -> Iterator[tuple[Ints, Ints]]:
    """Groups of paths of one length, as links [P] and edges [P, length]. Memory stays bounded."""
    degrees = np.diff(graph.offsets)

    def extend(owners: Ints, edges: Ints, ends: Ints) -> Iterator[tuple[Ints, Ints]]:
        rows, last = graph.between(ends, links.answers[owners])
        yield owners[rows], np.column_stack([edges[rows], last])
        if edges.shape[1] + 1 < hops:
            for part in cut(np.arange(len(ends)), degrees[ends], _WALKS_AT_ONCE):
                rows, steps = graph.leaving(ends[part])
                longer = np.column_stack([edges[part[rows]], steps])
                yield from extend(owners[part[rows]], longer, graph.targets[steps])

    owners, no_edges = np.arange(len(links.starts)), np.zeros((len(links.starts), 0), np.int64)
    at_home = links.starts == links.answers
    yield owners[at_home], no_edges[at_home]
    yield from extend(owners, no_edges, links.starts)
