"""Bounds on how many edges a question follows, which size batches before anything is allocated."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from tfrl.rules.data.graph import Floats, Graph, Ints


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
