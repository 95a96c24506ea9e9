"""Finds the paths behind an answer, and groups them by their rules."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tfrl.rules.constants import constant_rules
from tfrl.rules.graph import Floats, Graph, Ints, KeyIndex, Questions, index_in_group, split_by_cost
from tfrl.rules.reasoner import Reasoner
from tfrl.rules.scores import Scorer, firing_weights

_WALKS_AT_ONCE = 200_000

Path = list[tuple[str, str, str]]  # The graph's own triples, in the rule's order.


class Proof(NamedTuple):
    """One path from the question to an answer, and what it adds to the answer's score."""

    rule: str
    contribution: float
    path: Path


class RuleProof(NamedTuple):
    """All the paths by which one rule reaches an answer. They contribute equally."""

    rule: str
    precision: float | None  # It is unknown for a question in words.
    contribution: float  # That of all its paths.
    paths: int
    path: Path  # One of them.


class Answer(NamedTuple):
    """An entity that answers a question. `known` tells whether the graph states the link."""

    entity: str
    score: float
    confidence: float
    known: bool
    proofs: list[Proof]  # The heaviest paths.
    paths: int  # How many there are in all.
    rest: float  # What those that are not listed contribute.
    rules: list[RuleProof]  # The rules that contribute most.


def named_path(model: Reasoner, edges: list[int]) -> Path:
    """Returns the triple of each edge, whichever way the edge points."""
    graph, entities, path = model.scorer.graph, model.entities, []
    for edge in edges:
        forward, relation = divmod(graph.operators.item(edge), graph.relation_count)
        ends = entities[graph.sources.item(edge)], entities[graph.targets.item(edge)]
        head, tail = ends if forward else ends[::-1]
        path.append((head, model.relations[relation], tail))
    return path


def prove(
    model: Reasoner, links: Questions, normalisers: Floats, limit: int, hidden: Ints
) -> Iterator[tuple[list[Proof], int, list[RuleProof]]]:
    """Yields each link's heaviest paths, how many it has in all, and its heaviest rules.

    The arguments are those of `find_paths`.
    """
    scorer, count = model.scorer, len(links.starts)
    paths, grouped, totals = find_paths(scorer, links, normalisers, limit, hidden)

    def chains(found: Paths) -> list[list[RuleProof]]:
        by_link: list[list[RuleProof]] = [[] for _ in range(count)]
        for link, padded, part, number in zip(*(x.tolist() for x in found), strict=True):
            query, edges = links.queries.item(link), [edge for edge in padded if edge >= 0]
            rule = model.notation.chain(query, tuple(map(scorer.graph.operators.item, edges)))
            is_counted = found is grouped and not model.is_language
            precision = model.counter.chain(rule).precision if is_counted else None
            path = named_path(model, edges)[:: 1 if query >= len(model.topics) else -1]
            by_link[link].append(RuleProof(model.rule_text(rule), precision, part, number, path))
        return by_link

    def heaviest(proofs: list[RuleProof]) -> list[RuleProof]:
        return sorted(proofs, key=lambda proof: -proof.contribution)[: limit or None]

    constants: list[list[RuleProof]] = [[] for _ in range(count)]
    if scorer.attention.constants is not None:
        totals += _add_constant_proofs(model, links, limit, hidden, constants)
    for single, rules, more, total in zip(
        chains(paths), chains(grouped), constants, totals.tolist(), strict=True
    ):
        proofs = [Proof(x.rule, x.contribution, x.path) for x in heaviest(single + more)]
        yield proofs, total, heaviest(rules + more)


def _add_constant_proofs(
    model: Reasoner, links: Questions, limit: int, hidden: Ints, proofs: list[list[RuleProof]]
) -> Ints:
    """Adds each link's heaviest rules with constants to `proofs`, and returns how many it has."""
    scorer, size = model.scorer, len(model.entities)
    assert scorer.attention.constants is not None
    table, priors = constant_rules(scorer.graph), scorer.priors(links, hidden)
    # Links that differ only in their answers share one pass.
    asked, rows = np.unique(np.column_stack([*links[:2], hidden]), axis=0, return_inverse=True)
    wanted, totals = rows * size + links.answers, np.zeros(len(rows), np.int64)
    for chunk in scorer.chunks(asked[:, 0], asked[:, 1]):
        firings = scorer.fire(asked[chunk, 0], asked[chunk, 1], asked[chunk, 2:])
        keys = chunk[firings.rows[firings.owners]] * size + firings.answers
        hits = np.flatnonzero(np.isin(keys, wanted))
        owners, places = KeyIndex(keys[hits]).lookup(wanted)
        fired = firings.owners[hits[places]]
        weights = firing_weights(scorer.attention.constants, asked[chunk, 0], firings)
        parts = weights[fired] * priors[owners]
        totals += np.bincount(owners, minlength=len(totals))
        for index in _heaviest(owners, parts, limit).tolist():
            link, firing = owners.item(index), fired.item(index)
            rule = table.rule(firings.rules.item(firing))
            holder = model.entities[(links.answers if firings.ways[firing] else links.starts)[link]]
            path = []
            for operator in rule.body:
                forward, relation = divmod(operator, len(model.relations))
                head, tail = (holder, model.entities[rule.end])[:: 1 if forward else -1]
                path.append((head, model.relations[relation], tail))
            precision = firings.supports.item(firing) / firings.body_sizes.item(firing)
            proofs[link].append(
                RuleProof(model.rule_text(rule), precision, parts.item(index), 1, path)
            )
    return totals


class Paths(NamedTuple):
    """Paths that prove links. Each may stand for several with the same body."""

    links: Ints  # [P]
    edges: Ints  # [P, H], padded with -1
    contributions: Floats  # [P] that of all the paths that each stands for
    counts: Ints  # [P]

    @staticmethod
    def join(*parts: "Paths") -> "Paths":
        return Paths(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, index: Ints) -> "Paths":
        return Paths._make(column[index] for column in self)

    def heaviest(self, limit: int) -> "Paths":
        return self.take(_heaviest(self.links, self.contributions, limit))

    def by_body(self, graph: Graph) -> "Paths":
        """Returns one path for each link and body, which stands for all that share those."""
        keys = np.column_stack(
            [self.links, np.where(self.edges < 0, -1, graph.operators[self.edges])]
        )
        order = np.lexsort(keys.T)
        firsts = np.flatnonzero(np.diff(keys[order], axis=0, prepend=-2).any(1))
        sums = (np.add.reduceat(x[order], firsts) for x in (self.contributions, self.counts))
        return Paths(self.links[order[firsts]], self.edges[order[firsts]], *sums)


def find_paths(
    scorer: Scorer, links: Questions, normalisers: Floats, limit: int, hidden: Ints | None = None
) -> tuple[Paths, Paths, Ints]:
    """Returns each link's heaviest paths, its heaviest bodies, and how many paths it has in all.

    Their contributions add up to what chain rules give the link's score.

    Args:
        scorer: The model and its graph.
        links: The links to prove.
        normalisers: [links, L, H], those of each link's question.
        limit: How many paths and bodies each link keeps; 0 keeps all.
        hidden: [links, 2], the edges that each link's paths may not use, or -1.
    """
    graph, attention, count = scorer.graph, scorer.attention, len(links.starts)
    none, priors = np.zeros(0, np.int64), scorer.priors(links, hidden)
    kept = [Paths(none, np.zeros((0, attention.hops), np.int64), np.zeros(0), none)]
    grouped, totals = kept[:], np.zeros(count, np.int64)
    for owners, edges in _walk_paths(graph, links, attention.hops):
        bodies = graph.operators[edges]
        weights = attention.path_weights(links.queries[owners], bodies, normalisers[owners])
        if hidden is not None:
            weights[(edges[:, :, None] == hidden[owners, None]).any((1, 2))] = 0
        if scorer.config.avoid_start:
            weights[(graph.targets[edges] == links.starts[owners, None]).any(1)] = 0
        padded = np.pad(edges, [(0, 0), (0, attention.hops - edges.shape[1])], constant_values=-1)
        paths = Paths(owners, padded, weights * priors[owners], np.ones_like(owners))
        paths = paths.take(np.flatnonzero(weights > 0))
        totals += np.bincount(paths.links, minlength=count)
        kept.append(paths.heaviest(limit))
        grouped.append(paths.by_body(graph))
    rules = Paths.join(*grouped).by_body(graph)
    return Paths.join(*kept).heaviest(limit), rules.heaviest(limit), totals


def _heaviest(links: Ints, contributions: Floats, limit: int) -> Ints:
    order = np.lexsort((-contributions, links))
    return order[index_in_group(links[order]) < limit] if limit else order


def _walk_paths(graph: Graph, links: Questions, hops: int) -> Iterator[tuple[Ints, Ints]]:
    """Yields paths in groups of one length, as links [P] and edges [P, length], to bound memory."""
    degrees = np.diff(graph.offsets)

    def extend(owners: Ints, edges: Ints, ends: Ints) -> Iterator[tuple[Ints, Ints]]:
        rows, last = graph.edges_between(ends, links.answers[owners])
        yield owners[rows], np.column_stack([edges[rows], last])
        if edges.shape[1] + 1 < hops:
            for part in split_by_cost(np.arange(len(ends)), degrees[ends], _WALKS_AT_ONCE):
                rows, steps = graph.out_edges(ends[part])
                longer = np.column_stack([edges[part[rows]], steps])
                yield from extend(owners[part[rows]], longer, graph.targets[steps])

    owners, no_edges = np.arange(len(links.starts)), np.zeros((len(links.starts), 0), np.int64)
    is_loop = links.starts == links.answers
    yield owners[is_loop], no_edges[is_loop]
    yield from extend(owners, no_edges, links.starts)
