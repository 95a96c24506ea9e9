"""A graph's edges, indexed so that a lookup costs only what it finds.

Sets of triples, [n, 3] as head, relation and tail, and the ways to cut them.

Names of entities and relations, and their ids.
"""

import difflib
import functools
import hashlib
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfrl.errors import InputError

Ints = NDArray[np.int64]
Floats = NDArray[np.floating[Any]]
Flags = NDArray[np.bool_]

_TABLE_PER_KEY = 8  # A table of all possible keys beats sorting until it is this much larger.


class Questions(NamedTuple):
    queries: Ints  # [B]
    starts: Ints  # [B]
    answers: Ints  # [B]

    @staticmethod
    def of(triples: Ints, inverse_offset: int = 0) -> "Questions":
        """triples: [n, 3]. With an offset, each question is followed by its inverse."""
        heads, relations, tails = triples.T
        if not inverse_offset:
            return Questions(relations, tails, heads)
        pairs = (relations, relations + inverse_offset), (tails, heads), (heads, tails)
        return Questions(*(np.stack(pair, 1).ravel() for pair in pairs))

    def take(self, index: Ints) -> "Questions":
        return Questions(*(column[index] for column in self))


def spans(offsets: Ints, rows: Ints) -> tuple[Ints, Ints]:
    """Every position in `offsets[row]:offsets[row + 1]`, and which of `rows` it belongs to."""
    begins = offsets[rows]
    sizes = offsets[rows + 1] - begins
    owners = np.repeat(np.arange(len(rows)), sizes)
    return owners, np.arange(len(owners)) + (begins - np.cumsum(sizes) + sizes)[owners]


def distinct(keys: Ints) -> Ints:
    """`np.unique` by sorting, which beats its hash table on many large integers."""
    keys = np.sort(keys)
    return keys[np.diff(keys, prepend=-1) > 0]


def renumber(keys: Ints, space: int) -> tuple[Ints, Ints]:
    """The distinct keys in order, and each key's place among them. Keys lie below `space`."""
    if space > _TABLE_PER_KEY * len(keys):
        return np.unique(keys, return_inverse=True)
    present = np.zeros(space, bool)
    present[keys] = True
    found = np.flatnonzero(present)
    places = np.empty(space, np.int64)
    places[found] = np.arange(len(found))
    return found, places[keys]


def locate(sorted_keys: Ints, keys: Ints) -> tuple[Ints, Ints]:
    """Which of `keys` occur in `sorted_keys`, and where."""
    places = np.searchsorted(sorted_keys, keys)
    inside = np.flatnonzero(places < len(sorted_keys))
    found = inside[sorted_keys[places[inside]] == keys[inside]]
    return found, places[found]


def places_in_groups(groups: Ints) -> Ints:
    """0, 1, 2, ... along each run of sorted `groups`."""
    return np.arange(len(groups)) - np.searchsorted(groups, groups)


class _Index:
    """Edges grouped by a key."""

    def __init__(self, keys: Ints) -> None:
        self._order = np.argsort(keys, kind="stable")
        self.keys, sizes = np.unique(keys, return_counts=True)
        self.offsets = np.concatenate([[0], np.cumsum(sizes)])

    def count(self, keys: Ints) -> Ints:
        found, groups = locate(self.keys, keys)
        counts = np.zeros(len(keys), np.int64)
        counts[found] = self.offsets[groups + 1] - self.offsets[groups]
        return counts

    def lookup(self, keys: Ints) -> tuple[Ints, Ints]:
        found, groups = locate(self.keys, keys)
        owners, positions = spans(self.offsets, groups)
        return found[owners], self._order[positions]

    def nth(self, keys: Ints, numbers: Ints) -> Ints:
        return np.asarray(self._order[self.offsets[np.searchsorted(self.keys, keys)] + numbers])


class Degrees(NamedTuple):
    """A sparse matrix of out-degrees per operator."""

    rows: Ints
    operators: Ints
    counts: Ints


class Graph:
    """Two edges per triple. Lookups return which argument each edge matches, and the edge."""

    def __init__(self, triples: Ints, entities: int, relations: int, max_degree: int = 0) -> None:
        self.entity_count, self.relation_count = entities, relations
        self.operator_count = 2 * relations
        edges = Questions.of(triples, relations)
        if max_degree:
            order = np.random.default_rng(0).permutation(len(edges.starts))
            order = order[np.argsort(edges.starts[order], kind="stable")]
            edges = edges.take(order[places_in_groups(edges.starts[order]) < max_degree])
        order = np.argsort(edges.starts * entities + edges.answers, kind="stable")
        self.operators, self.sources, self.targets = edges.take(order)
        self.offsets = np.searchsorted(self.sources, np.arange(entities + 1))

    def leaving(self, sources: Ints) -> tuple[Ints, Ints]:
        return spans(self.offsets, sources)

    def between(self, sources: Ints, targets: Ints) -> tuple[Ints, Ints]:
        return self._by_target.lookup(sources * self.entity_count + targets)

    def following(self, sources: Ints, operators: Ints | int) -> tuple[Ints, Ints]:
        return self._by_operator.lookup(sources * self.operator_count + operators)

    def nth_following(self, sources: Ints, operators: Ints, numbers: Ints) -> Ints:
        """One edge each. It must exist."""
        return self._by_operator.nth(sources * self.operator_count + operators, numbers)

    def count_following(self, sources: Ints, operator: int) -> Ints:
        return self._by_operator.count(sources * self.operator_count + operator)

    def sources_of(self, operator: int) -> Ints:
        """The entities that it leaves."""
        edges = self._by_operator_alone.lookup(np.array([operator]))[1]
        return distinct(self.sources[edges])

    def matching(self, questions: Questions) -> tuple[Ints, Ints]:
        """The edges that state these questions' answers outright."""
        rows, edges = self.between(questions.starts, questions.answers)
        same = self.operators[edges] == questions.queries[rows]
        return rows[same], edges[same]

    def states(self, questions: Questions) -> Flags:
        stated = np.zeros(len(questions.starts), bool)
        stated[self.matching(questions)[0]] = True
        return stated

    def own_edges(self, links: Questions) -> Ints:
        """Return the edge that states each link and that edge's inverse: [B, 2], -1 if absent."""
        opposite = (links.queries + self.relation_count) % self.operator_count
        own = np.full((len(opposite), 2), -1)
        for column, way in enumerate((links, Questions(opposite, links.answers, links.starts))):
            rows, edges = self.matching(way)
            own[rows, column] = edges
        return own

    def degrees(self, sources: Ints, hidden: Ints) -> Degrees:
        """Of each of `sources`, not counting the `hidden` edges."""
        index = self._by_operator
        rows, groups = spans(self.operator_offsets, sources)
        keys = self.sources[hidden] * self.operator_count + self.operators[hidden]
        lost, losses = np.unique(np.searchsorted(index.keys, keys), return_counts=True)
        counts = index.offsets[groups + 1] - index.offsets[groups]
        affected, which = locate(lost, groups)
        counts[affected] -= losses[which]
        return Degrees(rows, index.keys[groups] % self.operator_count, counts)

    @functools.cached_property
    def operator_offsets(self) -> Ints:
        """Its differences count the distinct operators that leave each entity."""
        firsts = np.arange(self.entity_count + 1) * self.operator_count
        return np.searchsorted(self._by_operator.keys, firsts)

    @functools.cached_property
    def _by_target(self) -> _Index:
        return _Index(self.sources * self.entity_count + self.targets)

    @functools.cached_property
    def _by_operator(self) -> _Index:
        return _Index(self.sources * self.operator_count + self.operators)

    @functools.cached_property
    def _by_operator_alone(self) -> _Index:
        return _Index(self.operators)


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


_SUGGESTIONS = 5


def clean(name: str) -> str:
    """Spellings that look the same are one name."""
    return unicodedata.normalize("NFC", name.strip())


class Names(list[str]):
    """Listed names in their order, then the others sorted."""

    def __init__(self, kind: str, listed: Iterable[str], others: Iterable[str] = ()) -> None:
        first = dict.fromkeys(listed)
        super().__init__([*first, *sorted(set(others) - first.keys())])
        self._kind = kind
        self.ids = {name: number for number, name in enumerate(self)}

    def encode(self, names: Sequence[str]) -> Ints:
        return np.fromiter(map(self.ids.__getitem__, names), np.int64, len(names))

    def hashes(self, salt: int) -> Ints:
        """Return 64 bits for each name, which are the same on every machine."""
        digests = (hashlib.blake2b(f"{salt} {name}".encode(), digest_size=8) for name in self)
        return np.frombuffer(b"".join(digest.digest() for digest in digests), "<i8")

    def find(self, name: str, place: str, suggest: bool = True) -> int:
        """Return a name's id. The error for an unknown one may suggest others, which is slow."""
        if (name := clean(name)) in self.ids:
            return self.ids[name]
        if not suggest:
            raise InputError(f"{place}: no {self._kind} is named {name!r}.")
        folded, wanted = {known.casefold(): known for known in self}, name.casefold()
        endings = [known for known in folded if known.endswith(wanted)]  # Of an IRI, say.
        near = difflib.get_close_matches(wanted, folded, _SUGGESTIONS) + sorted(endings, key=len)
        shown = [folded[known] for known in dict.fromkeys(near)] or self
        listing = ", ".join(map(repr, shown[:_SUGGESTIONS]))
        remedy = f"Did you mean {listing}?" if near else f"Names look like {listing}."
        raise InputError(f"{place}: no {self._kind} is named {name!r}. {remedy}")
