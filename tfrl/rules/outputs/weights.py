"""Rules' weights: each body's share of all the score that a query's questions hand out.

Attention alone does not tell it. Normalising cancels whatever is spent on edges that do not exist,
so a model may put 95% on a body that joins no pair, and get every answer from the rest. Paths are
too many to list, so a particle filter follows a sample of them through the recurrence.
"""

import collections
from typing import NamedTuple

import numpy as np

from tfrl.rules.data.graph import Floats, Graph, Ints, Questions, distinct
from tfrl.rules.scoring.scorer import Scorer

Body = tuple[int, ...]  # Operators, in the order in which they are applied.

_WALKERS = 100  # Per question and component.
_NO_EDGES = np.zeros(0, np.int64)


class _Walkers(NamedTuple):
    rows: Ints  # [P] question * L + component, sorted
    ends: Ints  # [P]
    bodies: Ints  # [P, H]; the identity where no edge was taken
    masses: Floats  # [P]

    def take(self, index: Ints) -> "_Walkers":
        return _Walkers(self.rows[index], self.ends[index], self.bodies[index], self.masses[index])


def shares(scorer: Scorer, asked: Questions, hide: bool) -> dict[Body, float]:
    """Heaviest first. `asked` are of one query; with `hide`, none may use its own triple."""
    graph, attention, random = scorer.graph, scorer.attention, np.random.default_rng(0)
    starts = np.repeat(asked.starts, attention.components)
    own = graph.own_edges(asked) if hide else np.zeros((len(asked.starts), 0), np.int64)
    own = np.repeat(own, attention.components, 0)
    bodies = np.full((len(starts), attention.hops), graph.operator_count)
    held = [_Walkers(np.arange(len(starts)), starts, bodies, np.ones(len(starts)))]

    def read(step: int) -> _Walkers:
        weights = attention.memories[asked.queries[0], step]
        parts = [u._replace(masses=u.masses * c) for u, c in zip(held, weights, strict=False)]
        whole = _Walkers(*map(np.concatenate, zip(*parts, strict=True)))
        order = np.argsort(whole.rows, kind="stable")
        return whole.take(order[whole.masses[order] > 0])

    for hop in range(attention.hops):
        table = attention.operators[asked.queries[0], :, hop]
        after = _advance(graph, read(hop), table, hop, own, random)
        if not scorer.config.no_norm:
            totals = np.maximum(np.bincount(after.rows, after.masses), scorer.config.thr)
            after = after._replace(masses=after.masses / totals[after.rows])
        held.append(after)
    last = read(attention.hops)
    if scorer.config.irreflexive:
        last = last.take(np.flatnonzero(last.ends != starts[last.rows]))
    return _by_body(last, graph.operator_count)


def _advance(
    graph: Graph, before: _Walkers, table: Floats, hop: int, own: Ints, random: np.random.Generator
) -> _Walkers:
    """Draw operators, then one edge of each. table: [L, K + 1]; own: [rows, edges to avoid]."""
    walkers, operators, counts = graph.degrees(before.ends, _NO_EDGES)
    for edges in own[before.rows].T:
        is_here = (edges >= 0) & (graph.sources[edges] == before.ends)
        counts = counts - (np.where(is_here, graph.operators[edges], -1)[walkers] == operators)
    # The identity is one more choice for each walker.
    everyone = np.arange(len(before.rows))
    places = np.searchsorted(walkers, everyone)
    operators = np.insert(operators, places, graph.operator_count)
    walkers, counts = np.insert(walkers, places, everyone), np.insert(counts, places, 1)

    rows = before.rows[walkers]
    flows = before.masses[walkers] * table[rows % len(table), operators] * counts
    drawn, masses = _resample(rows, flows, random)
    after, operators, counts = before.take(walkers[drawn]), operators[drawn], counts[drawn]
    after.bodies[:, hop] = operators
    moving = np.flatnonzero(operators < graph.operator_count)
    sources, operators, counts = after.ends[moving], operators[moving], counts[moving]
    edges = graph.nth_following(sources, operators, random.integers(counts))
    # The last edge was left out of the draw, and stands in for the one to avoid.
    avoid = np.flatnonzero((edges[:, None] == own[after.rows[moving]]).any(1))
    edges[avoid] = graph.nth_following(sources[avoid], operators[avoid], counts[avoid])
    after.ends[moving] = graph.targets[edges]
    return after._replace(masses=masses)


def _resample(rows: Ints, masses: Floats, random: np.random.Generator) -> tuple[Ints, Floats]:
    """Evenly spaced draws from each row, and masses for them that are right on average.

    Chances follow the square root, since a later normaliser can magnify a light choice.
    """
    alive = np.flatnonzero(masses > 0)
    roots = np.sqrt(masses[alive])
    chances = roots / np.bincount(rows[alive], roots)[rows[alive]]
    count = len(distinct(rows[alive]))
    marks = np.arange(count * _WALKERS) + np.repeat(random.uniform(0.001, 0.999, count), _WALKERS)
    drawn = np.searchsorted(np.cumsum(chances), marks / _WALKERS)
    return alive[drawn], masses[alive[drawn]] / (chances[drawn] * _WALKERS)


def _by_body(walkers: _Walkers, identity: int) -> dict[Body, float]:
    order = np.lexsort(walkers.bodies.T)
    firsts = np.flatnonzero(np.diff(walkers.bodies[order], axis=0, prepend=-1).any(1))
    parts = np.add.reduceat(walkers.masses[order], firsts) / walkers.masses.sum()
    found: dict[Body, float] = collections.defaultdict(float)
    for steps, part in zip(walkers.bodies[order[firsts]].tolist(), parts.tolist(), strict=True):
        found[tuple(step for step in steps if step != identity)] += part
    return dict(sorted(found.items(), key=lambda rule: -rule[1]))
