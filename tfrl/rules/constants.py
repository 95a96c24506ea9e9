"""Finds the rules with constants that a graph supports, and the ones that apply to a question.

A *group* is the set of entities that one operator leads to from one entity, its *constant*: the
people born in Boston, say. A rule says that the members of its body's group tend to be members of
its head's: `citizen_of(X, usa) <- born_in(X, boston)`. One more group holds everyone, and is the
body of rules like `citizen_of(X, usa) <- true`.

A rule *fires* for a question in one of two ways. Asked for Alice's country, the body holds for the
start, and the answer is the head's constant. Asked for the citizens of the USA, the head's constant
is the start, and each member of the body's group is an answer.

A model stores no such rules, but only how to weigh a rule by its counts. So it has rules for the
entities of any graph.
"""

import functools
from typing import NamedTuple

import numpy as np
from scipy import sparse

from tfrl.rules.graph import (
    Bools,
    Floats,
    Graph,
    Ints,
    KeyIndex,
    Questions,
    index_in_group,
    locate,
    spans,
    split_by_cost,
    with_progress,
)
from tfrl.rules.notation import VARIABLE, Rule, inverted

FEATURES = 4  # What a model reads of a rule's counts: see `Firings.features`.
MIN_SUPPORT = 2
_RULES_PER_HEAD = 30
_EMPTY_BODIES = 500  # At most this many of a query's commonest answers get a rule without a body.
_UNSEEN = 5
_PAIRS_AT_ONCE = 5e6


def smoothed_precision(supports: Ints | float, pairs: Ints | float) -> Floats:
    """Returns a precision that counts five more wrong pairs, as AnyBURL's confidence does."""
    return np.asarray(supports / (pairs + _UNSEEN))


class Firings(NamedTuple):
    """The rules that fire for a batch of questions, and the answers that each firing reaches."""

    rows: Ints  # [F] each firing's question
    rules: Ints  # [F]
    ways: Ints  # [F] 0 if the body holds for the start, and 1 if it holds for the answers
    operators: Ints  # [F] that of the body's group; the identity for everyone
    supports: Ints  # [F] These three do not count the question's hidden triple.
    body_sizes: Ints  # [F]
    head_sizes: Ints  # [F]
    owners: Ints  # [A] each answer's firing
    answers: Ints  # [A]

    def features(self) -> Floats:
        """Returns what a model weighs each firing by, as [F, FEATURES]."""
        precisions = smoothed_precision(self.supports, self.body_sizes)
        logs = np.log([precisions, self.supports, self.head_sizes])
        return np.stack([*logs, 4 * precisions], 1)  # The factor gives all four a like range.


class ConstantRules:
    """A graph's rules with constants: for each head, the bodies with the highest precision.

    Rule i has the groups `bodies[i]` and `heads[i]`, which index `constants` and `operators`.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph, count = graph, graph.operator_count
        # Each member's own edges tell its groups, so --max_degree leaves a hub's group whole.
        keys = graph.targets * count + graph.inverse(graph.operators)
        self._keys, groups = np.unique(keys, return_inverse=True)
        self.everyone = len(self._keys)
        self.constants = np.append(self._keys // count, -1)
        self.operators = np.append(self._keys % count, count)
        cells = np.ones(len(groups), np.int32), (groups, graph.sources)
        self.members = sparse.csr_array(cells, (self.everyone, graph.entity_count))
        self._memberships = self.members.T.tocsr()
        self._sizes = np.diff(self.members.indptr).astype(np.int64)
        # A rule is kept if its precision exceeds its head's cutoff or, without a body, if its
        # support exceeds that of its head's operator.
        self._cutoffs, self._support_cutoffs = np.zeros(self.everyone), np.zeros(count, np.int64)
        found = np.concatenate([self._with_bodies(), self._without_bodies()], 1)
        self.bodies, self.heads, self.supports, self.body_sizes = found
        # A head's constant answers the query that is the inverse of the head's operator.
        self._by_body = KeyIndex(self.bodies * count + graph.inverse(self.operators[self.heads]))
        # A rule gives its body's members as answers, unless they are everyone or too many.
        is_small = self.body_sizes <= (graph.max_degree or graph.entity_count)
        self._lists_members = is_small & (self.bodies != self.everyone)
        self._by_head = KeyIndex(np.where(self._lists_members, self.heads, self.everyone))

    def _with_bodies(self) -> Ints:
        """Returns [4, rules]: each one's body, head, support and body's size."""
        large = np.flatnonzero(self._sizes >= MIN_SUPPORT)
        members = self.members[large]
        memberships = members.T.tocsr()
        costs = members @ np.diff(memberships.indptr).astype(float)
        parts = [np.zeros((4, 0), np.int64)]
        chunks = split_by_cost(np.arange(len(large)), costs, _PAIRS_AT_ONCE)
        for chunk in with_progress("finding rules with constants", chunks, len(large), "group"):
            shared = (members[chunk] @ memberships).tocoo()
            heads, bodies = large[chunk[shared.row]], large[shared.col]
            kept = (shared.data >= MIN_SUPPORT) & (heads != bodies)
            heads, bodies, supports = heads[kept], bodies[kept], shared.data[kept]
            precisions = smoothed_precision(supports, self._sizes[bodies])
            order = np.lexsort((-precisions, heads))
            first_out = order[index_in_group(heads[order]) == _RULES_PER_HEAD]
            self._cutoffs[heads[first_out]] = precisions[first_out]
            found = np.stack([bodies, heads, supports, self._sizes[bodies]])
            parts.append(found[:, precisions > self._cutoffs[heads]])
        return np.concatenate(parts, 1)

    def _without_bodies(self) -> Ints:
        """Returns the same for everyone. Its size counts the entities that have some answer."""
        operators = self.operators[:-1]
        order = np.lexsort((-self._sizes, operators))
        first_out = order[index_in_group(operators[order]) == _EMPTY_BODIES]
        self._support_cutoffs[operators[first_out]] = self._sizes[first_out]
        heads = np.flatnonzero(self._sizes > self._support_cutoffs[operators])
        supports = self._sizes[heads]
        sizes = self._graph.count_sources()[self._graph.inverse(operators[heads])]
        return np.stack([np.full(len(heads), self.everyone), heads, supports, sizes])

    def fire(self, queries: Ints, starts: Ints, hidden: Ints | None = None) -> Firings:
        """Applies the rules to questions.

        hidden: [B], for each question a stated answer to do without, or -1. That triple then
        satisfies no body, and is in no count.
        """
        graph, everyone, count = self._graph, self.everyone, len(starts)
        hidden = np.full(count, -1) if hidden is None else hidden
        asked = self._group(starts, queries)
        # With the triple, each of its ends leaves one group. Either is -1 if nothing is hidden.
        answers_group = np.where(self._has(asked, hidden), asked, -1)
        starts_group = self._group(hidden, graph.inverse(queries))
        starts_group[~self._has(starts_group, starts)] = -1

        rows, places = spans(self._memberships.indptr, starts)
        rows = np.append(rows, np.arange(count))
        groups = np.append(self._memberships.indices[places], np.full(count, everyone))
        loops_group = np.where(hidden == starts, answers_group, -1)
        stays = (groups != starts_group[rows]) & (groups != loops_group[rows])
        rows, groups = rows[stays], groups[stays]
        which, rules = self._by_body.lookup(groups * graph.operator_count + queries[rows])
        more_rows, more = self._by_head.lookup(asked)
        ways = np.repeat([0, 1], [len(rules), len(more)])
        rows, rules = np.append(rows[which], more_rows), np.append(rules, more)

        leaving = (answers_group[rows], hidden[rows]), (starts_group[rows], starts[rows])
        *counts, is_kept = self._counts_without(rules, *leaving)
        columns = rows, rules, ways, self.operators[self.bodies[rules]], *counts
        rows, rules, ways, *rest = (column[is_kept] for column in columns)

        first = np.count_nonzero(ways == 0)
        owners, places = spans(self.members.indptr, self.bodies[rules[first:]])
        owners, members = first + owners, self.members.indices[places]
        if (has_left := self.bodies[rules] == starts_group[rows]).any():
            stays = ~has_left[owners] | (members != starts[rows][owners])
            owners, members = owners[stays], members[stays]
        answers = np.append(self.constants[self.heads[rules[:first]]], members)
        owners = np.append(np.arange(first), owners)
        return Firings._make([rows, rules, ways, *rest, owners, answers])

    def _counts_without(
        self, rules: Ints, answer: tuple[Ints, Ints], start: tuple[Ints, Ints]
    ) -> tuple[Ints, Ints, Ints, Bools]:
        """Returns the rules' supports and two sizes, and whether they still count as rules.

        `answer` and `start` each hold, for every rule, a group and the entity that leaves it.
        """
        bodies, heads = self.bodies[rules], self.heads[rules]
        supports, body_sizes = self.supports[rules], self.body_sizes[rules]
        head_sizes, is_empty = self._sizes[heads], bodies == self.everyone
        for groups, entities in (answer, start):
            in_head, in_body = heads == groups, bodies == groups
            at = np.flatnonzero(in_head | in_body)
            others = np.where(in_head[at], bodies[at], heads[at])
            supports[at] -= is_empty[at] | self._has(others, entities[at])
            body_sizes, head_sizes = body_sizes - in_body, head_sizes - in_head
        # A loop's entity leaves both groups of a rule like `r(X, c) <- r(c, X)`, but counted once.
        supports += (answer[1] == start[1]) & (heads == answer[0]) & (bodies == start[0])
        supports += (answer[1] == start[1]) & (heads == start[0]) & (bodies == answer[0])
        at = np.flatnonzero(is_empty & (start[0] >= 0))  # Is it the start's only answer?
        queries = self._graph.inverse(self.operators[heads[at]])
        body_sizes[at] -= self._graph.count_edges(start[1][at], queries) == 1
        is_precise = smoothed_precision(supports, body_sizes) > self._cutoffs[heads]
        is_common = supports > self._support_cutoffs[self.operators[heads]]
        is_kept = np.where(is_empty, is_common, is_precise & (supports >= MIN_SUPPORT))
        return supports, body_sizes, head_sizes, is_kept

    def rule(self, number: int) -> Rule:
        """Returns one of the rules in the form that `Notation` writes."""
        head, body = self.heads.item(number), self.bodies.item(number)
        relations = self._graph.relation_count
        members_are_tails, topic = divmod(self.operators.item(head), relations)
        constant = self.constants.item(head)
        x, y = (constant, VARIABLE) if members_are_tails else (VARIABLE, constant)
        if body == self.everyone:
            return Rule(topic, (), x, y)
        path = inverted((self.operators.item(body),), relations)
        return Rule(topic, path, x, y, self.constants.item(body))

    @functools.cached_property
    def costs(self) -> Floats:
        """At most how many answers the firings of a question from each entity reach, as [E]."""
        keys, counts = self._by_body.keys, np.diff(self._by_body.offsets)
        by_body = np.zeros(self.everyone + 1)
        np.maximum.at(by_body, keys // self._graph.operator_count, counts)
        sizes = self.body_sizes * self._lists_members
        by_head = np.zeros(self._graph.entity_count)
        np.maximum.at(by_head, self.constants[:-1], np.bincount(self.heads, sizes, self.everyone))
        return np.asarray(self._memberships @ by_body[:-1] + by_body[-1] + by_head)

    def _group(self, constants: Ints, operators: Ints) -> Ints:
        """Returns the groups' numbers, with -1 for those that have no members."""
        groups = np.full(len(constants), -1)
        found, indices = locate(self._keys, constants * self._graph.operator_count + operators)
        groups[found] = indices
        return groups

    def _has(self, groups: Ints, entities: Ints) -> Bools:
        links = Questions(
            self._graph.inverse(self.operators[groups]), entities, self.constants[groups]
        )
        return np.asarray((groups >= 0) & (entities >= 0) & self._graph.contains(links))


@functools.lru_cache(maxsize=3)  # A run has up to three graphs: one for each split.
def constant_rules(graph: Graph) -> ConstantRules:
    """Returns a graph's rules with constants, and finds them only once."""
    return ConstantRules(graph)
