"""A knowledge graph as arrays: its indexed edges, and its names.

A set of triples is an array [n, 3] of head, relation and tail ids. The edges are indexed so that a
lookup costs only as much as it finds.
"""

import collections
import difflib
import functools
import hashlib
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfrl.errors import InputError
from tfrl.training.metrics import progress_bar

Ints = NDArray[np.int64]
Floats = NDArray[np.floating[Any]]
Bools = NDArray[np.bool_]

NO_TRIPLES: Ints = np.zeros((0, 3), np.int64)
_SUGGESTIONS = 5
_QUIET_SECONDS = 5
_TABLE_PER_KEY = 8  # A table of all possible keys beats sorting until it is this much larger.


class Questions(NamedTuple):
    """A batch of queries, each with its start entity and an answer."""

    queries: Ints  # [B]
    starts: Ints  # [B]
    answers: Ints  # [B]

    @staticmethod
    def of(triples: Ints, inverse_offset: int = 0) -> "Questions":
        """Returns a question for the head of each triple, which starts from its tail.

        With `inverse_offset`, each is followed by the question for the tail, whose query is the
        relation plus that offset.
        """
        heads, relations, tails = triples.T
        if not inverse_offset:
            return Questions(relations, tails, heads)
        pairs = (relations, relations + inverse_offset), (tails, heads), (heads, tails)
        return Questions(*(np.stack(pair, 1).ravel() for pair in pairs))

    @staticmethod
    def concatenate(parts: Iterable["Questions"]) -> "Questions":
        return Questions(*map(np.concatenate, zip(*parts, strict=True)))

    @staticmethod
    def for_tails(triples: Ints, inverse_offset: int) -> "Questions":
        """Returns a question for the tail of each triple, which starts from its head."""
        heads, relations, tails = triples.T
        return Questions(relations + inverse_offset, heads, tails)

    def take(self, index: Ints) -> "Questions":
        return Questions(*(column[index] for column in self))


def spans(offsets: Ints, rows: Ints) -> tuple[Ints, Ints]:
    """Lists the positions in `offsets[row]:offsets[row + 1]` for each of `rows`.

    Returns each position's index in `rows`, and the positions.
    """
    begins = offsets[rows]
    sizes = offsets[rows + 1] - begins
    owners = np.repeat(np.arange(len(rows)), sizes)
    return owners, np.arange(len(owners)) + (begins - np.cumsum(sizes) + sizes)[owners]


def sorted_unique(keys: Ints) -> Ints:
    """Returns `np.unique(keys)` by sorting, which beats its hash table on many large integers."""
    keys = np.sort(keys)
    return keys[np.diff(keys, prepend=-1) > 0]


def renumber(keys: Ints, space: int) -> tuple[Ints, Ints]:
    """Returns the sorted distinct keys, and each key's index among them. Keys lie below `space`."""
    if space > _TABLE_PER_KEY * len(keys):
        return np.unique(keys, return_inverse=True)
    present = np.zeros(space, bool)
    present[keys] = True
    found = np.flatnonzero(present)
    indices = np.empty(space, np.int64)
    indices[found] = np.arange(len(found))
    return found, indices[keys]


def locate(sorted_keys: Ints, keys: Ints) -> tuple[Ints, Ints]:
    """Returns the indices of the `keys` that occur in `sorted_keys`, and their indices there."""
    indices = np.searchsorted(sorted_keys, keys)
    inside = np.flatnonzero(indices < len(sorted_keys))
    found = inside[sorted_keys[indices[inside]] == keys[inside]]
    return found, indices[found]


def index_in_group(groups: Ints) -> Ints:
    """Counts 0, 1, 2, ... along each run of equal values in the sorted `groups`."""
    return np.arange(len(groups)) - np.searchsorted(groups, groups)


def split_by_cost(
    items: Ints, costs: Floats, budget: float, limit: int | None = None
) -> Iterator[Ints]:
    """Yields consecutive batches whose costs fit the budget, each of 1 to `limit` items."""
    totals, begin = np.cumsum(costs), 0
    while begin < len(items):
        end = int(np.searchsorted(totals, totals[begin] - costs[begin] + budget, "right"))
        end = min(max(end, begin + 1), begin + (limit or len(items)))
        yield items[begin:end]
        begin = end


def with_progress(
    label: str, chunks: Iterable[Ints], total: int, unit: str = "question"
) -> Iterator[Ints]:
    """Yields chunks of `total` items, and shows a progress bar if they take long."""
    with progress_bar(label, total, unit, delay=_QUIET_SECONDS) as bar:
        for chunk in chunks:
            yield chunk
            bar.update(len(chunk))


class KeyIndex:
    """Groups items, such as edges, by an integer key."""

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
        """Returns, for each item that has one of the keys, that key's index and the item's."""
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
    """The edges of a set of triples, two for each, sorted by their source and then their target.

    Edge e leads from `sources[e]` to `targets[e]` by `operators[e]`. A lookup takes arrays, and
    returns two that have an entry for each edge found: the index of the argument that it matches,
    and the edge. With `max_degree`, each entity keeps a fixed random sample of that many edges.
    """

    def __init__(self, triples: Ints, entities: int, relations: int, max_degree: int = 0) -> None:
        self.entity_count, self.relation_count = entities, relations
        self.operator_count, self.max_degree = 2 * relations, max_degree
        edges = Questions.of(triples, relations)
        if max_degree:
            order = np.random.default_rng(0).permutation(len(edges.starts))
            order = order[np.argsort(edges.starts[order], kind="stable")]
            edges = edges.take(order[index_in_group(edges.starts[order]) < max_degree])
        order = np.argsort(edges.starts * entities + edges.answers, kind="stable")
        self.operators, self.sources, self.targets = edges.take(order)
        self.offsets = np.searchsorted(self.sources, np.arange(entities + 1))

    def inverse(self, operators: Ints) -> Ints:
        """Returns the operators that lead back."""
        return (operators + self.relation_count) % self.operator_count

    def out_edges(self, sources: Ints) -> tuple[Ints, Ints]:
        """Looks up all edges that leave the sources."""
        return spans(self.offsets, sources)

    def edges_between(self, sources: Ints, targets: Ints) -> tuple[Ints, Ints]:
        """Looks up the edges from each source to its target."""
        return self._by_target.lookup(sources * self.entity_count + targets)

    def follow(self, sources: Ints, operators: Ints | int) -> tuple[Ints, Ints]:
        """Looks up the edges that leave each source by its operator."""
        return self._by_operator.lookup(sources * self.operator_count + operators)

    def nth_edge(self, sources: Ints, operators: Ints, numbers: Ints) -> Ints:
        """Returns, for each source, its operator's edge of the given number, which must exist."""
        return self._by_operator.nth(sources * self.operator_count + operators, numbers)

    def count_edges(self, sources: Ints, operator: Ints | int) -> Ints:
        """Returns how many edges leave each source by its operator."""
        return self._by_operator.count(sources * self.operator_count + operator)

    def sources_of(self, operator: int) -> Ints:
        """Returns the entities that the operator leaves."""
        edges = self._by_operator_alone.lookup(np.array([operator]))[1]
        return sorted_unique(self.sources[edges])

    def count_sources(self) -> Ints:
        """Returns how many distinct entities each operator leaves, as [K]."""
        operators = self._by_operator.keys % self.operator_count
        return np.bincount(operators, minlength=self.operator_count)

    def matching_edges(self, questions: Questions) -> tuple[Ints, Ints]:
        """Looks up the edges that state these questions' answers outright."""
        rows, edges = self.edges_between(questions.starts, questions.answers)
        same = self.operators[edges] == questions.queries[rows]
        return rows[same], edges[same]

    def contains(self, questions: Questions) -> Bools:
        """Tells for each question whether an edge states its answer."""
        stated = np.zeros(len(questions.starts), bool)
        stated[self.matching_edges(questions)[0]] = True
        return stated

    def own_edges(self, links: Questions) -> Ints:
        """Returns the edge that states each link and that edge's inverse: [B, 2], -1 if absent."""
        opposite = self.inverse(links.queries)
        own = np.full((len(opposite), 2), -1)
        inverses = Questions(opposite, links.answers, links.starts)
        for column, direction in enumerate((links, inverses)):
            rows, edges = self.matching_edges(direction)
            own[rows, column] = edges
        return own

    def degrees(self, sources: Ints, hidden: Ints | None = None) -> Degrees:
        """Returns the out-degrees of `sources` per operator, not counting the `hidden` edges."""
        index = self._by_operator
        rows, groups = spans(self.operator_offsets, sources)
        counts = index.offsets[groups + 1] - index.offsets[groups]
        if hidden is not None:
            keys = self.sources[hidden] * self.operator_count + self.operators[hidden]
            lost_groups, lost = np.unique(index.keys.searchsorted(keys), return_counts=True)
            affected, which = locate(lost_groups, groups)
            counts[affected] -= lost[which]
        return Degrees(rows, index.keys[groups] % self.operator_count, counts)

    @functools.cached_property
    def operator_offsets(self) -> Ints:
        """Offsets whose differences count the distinct operators that leave each entity."""
        firsts = np.arange(self.entity_count + 1) * self.operator_count
        return np.searchsorted(self._by_operator.keys, firsts)

    @functools.cached_property
    def _by_target(self) -> KeyIndex:
        return KeyIndex(self.sources * self.entity_count + self.targets)

    @functools.cached_property
    def _by_operator(self) -> KeyIndex:
        return KeyIndex(self.sources * self.operator_count + self.operators)

    @functools.cached_property
    def _by_operator_alone(self) -> KeyIndex:
        return KeyIndex(self.operators)


def normalize_name(name: str) -> str:
    """Returns one spelling for all the spellings of a name that look the same."""
    return unicodedata.normalize("NFC", name.strip())


class Names(list[str]):
    """The names of entities, relations or words, whose indices are their ids.

    The `listed` names come first, in their order, and then the `others`, sorted. `kind` is what
    error messages call one.
    """

    def __init__(self, kind: str, listed: Iterable[str], others: Iterable[str] = ()) -> None:
        first = dict.fromkeys(listed)
        super().__init__([*first, *sorted(set(others) - first.keys())])
        self._kind = kind
        self.ids = {name: number for number, name in enumerate(self)}

    def labelled(self, labels: Mapping[str, str]) -> "Names":
        """Returns names that show their labels, and can be looked up by label or as before.

        A label that would not tell one name from all the others is followed by the name.
        """
        wanted = [labels.get(name, name) for name in self]
        counts = collections.Counter(wanted)
        shown = [
            label
            if label == name or (counts[label] == 1 and label not in self.ids)
            else f"{label} [{name}]"
            for name, label in zip(self, wanted, strict=True)
        ]
        names = Names(self._kind, ())
        names.extend(shown)
        names.ids = {label: number for number, label in enumerate(shown)} | self.ids
        return names

    def encode(self, names: Sequence[str]) -> Ints:
        """Returns the ids of known names."""
        return np.fromiter(map(self.ids.__getitem__, names), np.int64, len(names))

    def hashes(self, salt: int) -> Ints:
        """Returns 64 bits for each name, which are the same on every machine."""
        digests = (hashlib.blake2b(f"{salt} {name}".encode(), digest_size=8) for name in self)
        return np.frombuffer(b"".join(digest.digest() for digest in digests), "<i8")

    def find(self, name: str, place: str, suggest: bool = True) -> int:
        """Returns the id of a name that a user gave at `place`, and refuses an unknown one.

        With `suggest`, the error offers similar names, which is slow.
        """
        name = normalize_name(name)
        if name in self.ids:
            return self.ids[name]
        if not suggest:
            raise InputError(f"{place}: no {self._kind} is named {name!r}.")
        folded, wanted = {known.casefold(): known for known in self.ids}, name.casefold()
        endings = [known for known in folded if known.endswith(wanted)]  # Of an IRI, say.
        near = difflib.get_close_matches(wanted, folded, _SUGGESTIONS) + sorted(endings, key=len)
        shown = [folded[known] for known in dict.fromkeys(near)] or self
        listing = ", ".join(map(repr, shown[:_SUGGESTIONS]))
        remedy = f"Did you mean {listing}?" if near else f"Names look like {listing}."
        raise InputError(f"{place}: no {self._kind} is named {name!r}. {remedy}")
