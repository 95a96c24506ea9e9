"""Sets of triples, [n, 3] as head, relation and tail, and the ways to cut them."""

import numpy as np

from tfrl.rules.data.graph import Flags, Ints

NONE: Ints = np.zeros((0, 3), np.int64)


def _keys(triples: Ints) -> Ints:
    """A number for each triple, ordered by tail, relation and head. One key sorts faster."""
    heads, relations, tails = triples.T
    pairs = tails * (relations.max(initial=0) + 1) + relations
    ranks = np.unique(pairs, return_inverse=True)[1]  # So that the product cannot overflow.
    return np.asarray(ranks * (heads.max(initial=0) + 1) + heads)


def unique(*parts: Ints) -> Ints:
    """Each triple once, where it first stands."""
    triples = np.concatenate(parts)
    order = np.argsort(keys := _keys(triples))
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    firsts: Ints = np.minimum.reduceat(order, starts)
    return triples[np.sort(firsts)]


def without(triples: Ints, others: Ints) -> Ints:
    others = unique(others)
    return unique(others, triples)[len(others) :]


def hold_out(triples: Ints, share: float, random: np.random.Generator) -> tuple[Ints, Ints]:
    """Return the rest, and a random share of each relation. The rows' order plays no part."""
    triples = random.permutation(triples[np.argsort(_keys(triples))])
    triples = triples[np.argsort(triples[:, 1], kind="stable")]
    held = np.diff(np.floor(np.arange(len(triples) + 1) * share + 0.5)) > 0
    return triples[~held], triples[held]


def linked_otherwise(triples: Ints) -> Flags:
    """Whether another triple joins the same two entities, in either direction."""
    ends = np.sort(triples[:, ::2], 1)
    keys = ends[:, 0] * (ends.max() + 1) + ends[:, 1]
    _, pairs, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return np.asarray(counts[pairs] > 1)


def resplit(pool: Ints, reserve: Flags, count: int, random: np.random.Generator) -> Ints:
    """`count` of the pool, taking reserved ones only when the others run out."""
    chosen = np.argsort(random.random(len(pool)) + reserve)[:count]
    return pool[chosen]
