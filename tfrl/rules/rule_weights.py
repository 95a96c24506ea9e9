"""Works out how much a model relies on each of its rules.

A rule's *weight* is its share of all the score that a query's questions hand out. Attention alone
does not tell it. Normalising cancels whatever is spent on edges that do not exist, so a model may
put 95% on a body that joins no pair, and get every answer from the rest. Paths are too many to
list, so a particle filter follows a sample of them through the recurrence.
"""

import collections
from typing import NamedTuple

import numpy as np

from tfrl.rules.graph import Floats, Graph, Ints, Questions, sorted_unique
from tfrl.rules.notation import Body
from tfrl.rules.scores import Scorer, firing_weights

_PARTICLES = 100  # Per question and component.


class _Particles(NamedTuple):
    """Sampled paths, each with the part of the score that it carries."""

    rows: Ints  # [P] question * L + component, sorted
    ends: Ints  # [P]
    bodies: Ints  # [P, H]; the identity where no edge was taken
    masses: Floats  # [P]

    def take(self, index: Ints) -> "_Particles":
        return _Particles._make(column[index] for column in self)


def constant_weights(scorer: Scorer, asked: Questions, hide: bool) -> tuple[Ints, Floats]:
    """Returns the rules with constants that fire, and their shares of the questions' score."""
    assert scorer.attention.constants is not None
    hidden = scorer.graph.own_edges(asked) if hide else np.full((len(asked.starts), 2), -1)
    firings = scorer.fire(asked.queries, asked.starts, hidden)
    rows = firings.rows[firings.owners]
    links = Questions(asked.queries[rows], asked.starts[rows], firings.answers)
    weights = firing_weights(scorer.attention.constants, asked.queries, firings)[firings.owners]
    weights *= scorer.priors(links, hidden[rows])
    weights *= (links.answers != links.starts) | (not scorer.config.irreflexive)
    rules, which = np.unique(firings.rules, return_inverse=True)
    total = scorer.score(asked.queries, asked.starts, hidden).values.sum()
    return rules, np.bincount(which[firings.owners], weights, len(rules)) / (total or 1)


def chain_weights(scorer: Scorer, asked: Questions, hide: bool) -> dict[Body, float]:
    """Returns each body's share of the score that chain rules hand out, heaviest first.

    The questions must have one query. With `hide`, none may use its own triple.
    """
    graph, attention, rng = scorer.graph, scorer.attention, np.random.default_rng(0)
    starts = np.repeat(asked.starts, attention.components)
    own = graph.own_edges(asked) if hide else np.zeros((len(asked.starts), 0), np.int64)
    own = np.repeat(own, attention.components, 0)
    bodies = np.full((len(starts), attention.hops), graph.operator_count)
    memories = [_Particles(np.arange(len(starts)), starts, bodies, np.ones(len(starts)))]

    def read(step: int) -> _Particles:
        weights = attention.memories[asked.queries[0], step]
        parts = [u._replace(masses=u.masses * c) for u, c in zip(memories, weights, strict=False)]
        whole = _Particles(*map(np.concatenate, zip(*parts, strict=True)))
        order = np.argsort(whole.rows, kind="stable")
        return whole.take(order[whole.masses[order] > 0])

    for hop in range(attention.hops):
        table = attention.operators[asked.queries[0], :, hop]
        after = _advance_particles(graph, read(hop), table, hop, own, rng)
        if scorer.config.avoid_start:
            stays = after.bodies[:, hop] == graph.operator_count
            after = after.take(np.flatnonzero(stays | (after.ends != starts[after.rows])))
        if not scorer.config.no_norm:
            totals = np.maximum(np.bincount(after.rows, after.masses), scorer.config.thr)
            after = after._replace(masses=after.masses / totals[after.rows])
        memories.append(after)
    last = read(attention.hops)
    if scorer.config.irreflexive:
        last = last.take(np.flatnonzero(last.ends != starts[last.rows]))
    links = Questions(np.full(len(last.rows), asked.queries[0]), starts[last.rows], last.ends)
    priors = scorer.priors(links, own[last.rows] if hide else None)
    return _by_body(last._replace(masses=last.masses * priors), graph.operator_count)


def _advance_particles(
    graph: Graph, before: _Particles, table: Floats, hop: int, own: Ints, rng: np.random.Generator
) -> _Particles:
    """Takes one hop: draws operators, and then one edge of each.

    `table` [L, K + 1] is the hop's attention, and `own` [rows, n] the edges that each row avoids.
    """
    particles, operators, counts = graph.degrees(before.ends, np.zeros(0, np.int64))
    for edges in own[before.rows].T:
        is_here = (edges >= 0) & (graph.sources[edges] == before.ends)
        counts = counts - (np.where(is_here, graph.operators[edges], -1)[particles] == operators)
    # The identity is one more choice for each particle.
    everyone = np.arange(len(before.rows))
    indices = np.searchsorted(particles, everyone)
    operators = np.insert(operators, indices, graph.operator_count)
    particles, counts = np.insert(particles, indices, everyone), np.insert(counts, indices, 1)

    rows = before.rows[particles]
    flows = before.masses[particles] * table[rows % len(table), operators] * counts
    drawn, masses = _resample(rows, flows, rng)
    after, operators, counts = before.take(particles[drawn]), operators[drawn], counts[drawn]
    after.bodies[:, hop] = operators
    moving = np.flatnonzero(operators < graph.operator_count)
    sources, operators, counts = after.ends[moving], operators[moving], counts[moving]
    edges = graph.nth_edge(sources, operators, rng.integers(counts))
    # The last edge was left out of the draw, and stands in for the one to avoid.
    avoid = np.flatnonzero((edges[:, None] == own[after.rows[moving]]).any(1))
    edges[avoid] = graph.nth_edge(sources[avoid], operators[avoid], counts[avoid])
    after.ends[moving] = graph.targets[edges]
    return after._replace(masses=masses)


def _resample(rows: Ints, masses: Floats, rng: np.random.Generator) -> tuple[Ints, Floats]:
    """Returns evenly spaced draws from each row, and masses for them that are right on average.

    Probabilities follow the square root, since a later normaliser can magnify a light choice.
    """
    alive = np.flatnonzero(masses > 0)
    roots = np.sqrt(masses[alive])
    probs = roots / np.bincount(rows[alive], roots)[rows[alive]]
    count = len(sorted_unique(rows[alive]))
    marks = np.arange(count * _PARTICLES) + np.repeat(rng.uniform(0.001, 0.999, count), _PARTICLES)
    drawn = np.searchsorted(np.cumsum(probs), marks / _PARTICLES)
    return alive[drawn], masses[alive[drawn]] / (probs[drawn] * _PARTICLES)


def _by_body(particles: _Particles, identity: int) -> dict[Body, float]:
    order = np.lexsort(particles.bodies.T)
    firsts = np.flatnonzero(np.diff(particles.bodies[order], axis=0, prepend=-1).any(1))
    parts = np.add.reduceat(particles.masses[order], firsts) / particles.masses.sum()
    found: dict[Body, float] = collections.defaultdict(float)
    for steps, part in zip(particles.bodies[order[firsts]].tolist(), parts.tolist(), strict=True):
        found[tuple(step for step in steps if step != identity)] += part
    return dict(sorted(found.items(), key=lambda rule: -rule[1]))
