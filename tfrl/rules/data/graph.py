"""A graph's edges, indexed so that a lookup costs only what it finds."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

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
