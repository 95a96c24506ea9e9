"""Rules' weights: each body's share of all the score that a query's questions hand out.

Attention alone does not tell it. Normalising cancels whatever is spent on edges that do not exist,
so a model may put 95% on a body that joins no pair, and get every answer from the rest. Paths are
too many to list, so a particle filter follows a sample of them through the recurrence.

Rules, and their support and precision on a graph.

Rules as text: for people, for the original's scripts, for Prolog and for AnyBURL.

The pickles that the original's scripts read, also in Python 2. tfrl never reads one.

A run's rules, written in every notation.
"""

import collections
import dataclasses
import functools
import json
import pickle
import re
import string
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfrl.files.tables import to_csv
from tfrl.files.writing import replacing, write_text
from tfrl.rules import graph as splits
from tfrl.rules.dataset import Dataset
from tfrl.rules.graph import Floats, Graph, Ints, Questions, distinct
from tfrl.rules.scores import Attention, Scorer
from tfrl.training.metrics import progress_bar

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
        after = _advance_particles(graph, read(hop), table, hop, own, random)
        if not scorer.config.no_norm:
            totals = np.maximum(np.bincount(after.rows, after.masses), scorer.config.thr)
            after = after._replace(masses=after.masses / totals[after.rows])
        held.append(after)
    last = read(attention.hops)
    if scorer.config.irreflexive:
        last = last.take(np.flatnonzero(last.ends != starts[last.rows]))
    return _by_body(last, graph.operator_count)


def _advance_particles(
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


_MOST_PAIRS = 1_000_000


def inverted(body: Body, relations: int) -> Body:
    """The same path, walked from its other end."""
    return tuple((operator + relations) % (2 * relations) for operator in reversed(body))


class Measure(NamedTuple):
    pairs: int  # Distinct pairs of entities that the body joins.
    support: int  # Those for which the head holds as well.
    estimated: bool  # From a sample of the start entities.

    @property
    def precision(self) -> float:
        return self.support / self.pairs if self.pairs else 0.0


def measure(
    graph: Graph, known: Graph, query: int, body: Body, starts: Ints | None, irreflexive: bool
) -> Measure:
    """From `starts`, or from every entity."""
    if starts is None:
        starts = graph.sources_of(body[0]) if body else np.arange(graph.entity_count)
    starts = np.random.default_rng(0).permutation(starts)  # So a prefix is a random sample.
    places, ends, sampled = _walk(graph, starts, body)
    pairs = Questions(np.full(len(ends), query), starts[places], ends)
    pairs = pairs.take(np.flatnonzero((pairs.starts != ends) | (not irreflexive)))
    scale = len(starts) / max(sampled, 1)
    counts = len(pairs.starts), int(known.states(pairs).sum())
    return Measure(round(counts[0] * scale), round(counts[1] * scale), scale > 1)


def without_circular(graph: Graph, query: int, body: Body, found: Measure, loops: bool) -> Measure:
    """Take out of a measure the facts that the body joins only by way of themselves.

    `r(X, Y) <- r(X, A), s(A, B), s(Y, B)` reaches every fact with A = Y, which shows nothing.
    `loops` tells whether the measure counts pairs of an entity with itself.
    """
    if not {query, *inverted((query,), graph.relation_count)} & set(body):
        return found
    starts = graph.sources_of(query)
    rows, edges = graph.following(starts, query)
    facts = Questions(np.full(len(rows), query), starts[rows], graph.targets[edges])
    counted = np.flatnonzero((facts.starts != facts.answers) | loops)
    facts = facts.take(np.random.default_rng(0).permutation(counted))
    own = graph.own_edges(facts)
    # The last atom is looked up and not followed, since only one of its ends matters.
    places, ends, sampled = _walk(graph, facts.starts, body[:-1], own)
    last_atoms = Questions(np.full(len(ends), body[-1]), ends, facts.answers[places])
    rows, edges = graph.matching(last_atoms)
    proved = distinct(places[rows][(edges[:, None] != own[places[rows]]).all(1)])
    scale = len(facts.starts) / max(sampled, 1)
    support = min(round(len(proved) * scale), found.support)
    return Measure(found.pairs - found.support + support, support, found.estimated or scale > 1)


def _walk(
    graph: Graph, starts: Ints, body: Body, hidden: Ints | None = None
) -> tuple[Ints, Ints, int]:
    """Follow the body from each start, avoiding that start's row of `hidden` edges.

    Returns the distinct pairs of a place in `starts` and an end, and how many starts were followed:
    where there would be too many pairs, only the first are.
    """
    size = graph.entity_count
    places, ends, sampled = np.arange(len(starts)), starts, len(starts)
    for operator in body:
        coming = np.cumsum(graph.count_following(ends, operator))
        if len(coming) and coming[-1] > _MOST_PAIRS:
            sampled = int(places[np.searchsorted(coming, _MOST_PAIRS)]) + 1
            places, ends = places[places < sampled], ends[places < sampled]
        rows, edges = graph.following(ends, operator)
        if hidden is not None:
            visible = (edges[:, None] != hidden[places[rows]]).all(1)
            rows, edges = rows[visible], edges[visible]
        places, ends = np.divmod(distinct(places[rows] * size + graph.targets[edges]), size)
    return places, ends, sampled


@dataclasses.dataclass(frozen=True)
class Rule:
    """topic(X, Y) <- a path from X to Y."""

    topic: int
    body: Body
    weights: tuple[float, ...]  # When asked for the head, and for the tail if that is ever done.
    measure: Measure

    @property
    def weight(self) -> float:
        return sum(self.weights) / len(self.weights)


@dataclasses.dataclass(frozen=True)
class Notation:
    """Query q < len(topics) asks for the head of topic q, and len(topics) + q for its tail."""

    topics: Sequence[str]
    relations: Sequence[str]

    def readable(self, topic: int, body: Body) -> str:
        """`uncle(X, Y) <- brother(X, A), father(A, Y)`, for a body that leads from X to Y."""
        atoms = [f"{_shown(name)}({head}, {tail})" for head, name, tail in self._atoms(body)]
        return f"{_shown(self.topics[topic])}(X, Y) <- {', '.join(atoms) or 'X = Y'}"

    def from_head(self, query: int, body: Body) -> tuple[int, Body]:
        """The topic, and a query's body as it leads from X to Y."""
        asks_tail, topic = divmod(query, len(self.topics))
        return topic, body if asks_tail else inverted(body, len(self.relations))

    def query_name(self, query: int) -> str:
        is_inverse, topic = divmod(query, len(self.topics))
        return self._inverse * is_inverse + self.topics[topic]

    def original(self, query: int, body: Body) -> str:
        """`uncle(C, A) <-- father(B, A), brother(C, B)`, where A is the start entity."""
        letters, atoms = string.ascii_uppercase, []
        for step, operator in enumerate(body):
            is_inverse, relation = divmod(operator, len(self.relations))
            name = _shown(self._inverse * is_inverse + self.relations[relation])
            atoms.append(f"{name}({letters[step + 1]}, {letters[step]})")
        head = f"{_shown(self.query_name(query))}({letters[len(body) or 1]}, A)"
        return f"{head} <-- {', '.join(atoms) or 'equal(B, A)'}"

    def prolog(self, rule: Rule, irreflexive: bool) -> str:
        """Names are data, never predicates: a relation may be called `shell` or `is`."""
        goals = [f"fact({h}, {_atom(name)}, {t})" for h, name, t in self._atoms(rule.body)]
        goals = (goals or ["X = Y"]) + ["X \\== Y"] * irreflexive
        head = f"inferred(X, {_atom(self.topics[rule.topic])}, Y, {rule.measure.precision:.4f})"
        return f"{head} :- {', '.join(goals)}."

    def anyburl(self, rule: Rule) -> str:
        atoms = ", ".join(f"{_token(name)}({h},{t})" for h, name, t in self._atoms(rule.body))
        figures = f"{rule.measure.pairs}\t{rule.measure.support}\t{rule.measure.precision:.6f}"
        return f"{figures}\t{_token(self.topics[rule.topic])}(X,Y) <= {atoms}"

    def _atoms(self, body: Body) -> Iterator[tuple[str, str, str]]:
        variables = ["X", *string.ascii_uppercase[: len(body) - 1], "Y"]
        for step, operator in enumerate(body):
            forward, relation = divmod(operator, len(self.relations))
            head, tail = variables[step : step + 2][:: 1 if forward else -1]
            yield head, self.relations[relation], tail

    @functools.cached_property
    def _inverse(self) -> str:
        """The original's prefix, made longer while some relation's name starts with it."""
        prefix = "inv_"
        while any(name.startswith(prefix) for name in self.relations):
            prefix += "_"
        return prefix


def _shown(name: str) -> str:
    plain = name.isprintable() and not re.search(r'[(),"]', name)
    return name if plain else json.dumps(name, ensure_ascii=False)


def _atom(name: str) -> str:
    escaped = re.sub(r"[\\']", r"\\\g<0>", name)
    return "'" + "".join(c if c.isprintable() else f"\\x{ord(c):x}\\" for c in escaped) + "'"


def _token(name: str) -> str:
    """AnyBURL's format has no quoting."""
    return re.sub(r"[\s(),]", lambda match: urllib.parse.quote(match[0]), name)


class _Array:
    """Unpickles as an array in any NumPy. An array's own pickle needs the version that wrote it."""

    def __init__(self, values: Floats) -> None:
        self._values = values

    def __reduce__(self) -> tuple[Any, ...]:
        return np.array, (self._values.tolist(),)


def _write(path: Path, content: Any) -> None:
    with replacing(path) as file:
        pickle.dump(content, file, protocol=2)


def write_results(
    folder: Path, epochs: Sequence[Mapping[str, Floats]], splits: Sequence[str]
) -> None:
    content = [
        [[epoch[f"{split}/{name}"].tolist() for name in ("loss", "in_top")] for epoch in epochs]
        for split in splits
    ]
    _write(folder / "results.pckl", content)


def _pickle_rules(
    folder: Path, rules: Mapping[int, dict[Body, float]], attention: Attention
) -> None:
    listed = {q: [(list(body), w) for body, w in found.items()] for q, found in rules.items()}
    operators, memories = {}, {}
    for query in rules:
        steps = attention.operators[query]
        if attention.components == 1 and not steps[..., -1].any():
            # Neural-LP's layout: no identity, and a last step that applies no operator.
            steps = np.pad(steps[0, :, :-1], [(0, 1), (0, 0)])
        operators[query] = _Array(steps)
        memories[query] = [_Array(row[: t + 1]) for t, row in enumerate(attention.memories[query])]
    _write(folder / "rules.pckl", listed)
    _write(folder / "attentions.pckl", [operators, memories])


def write_vocabulary(folder: Path, embedding: Floats, words: Sequence[str]) -> None:
    labels = {word: row for row, word in enumerate(words)}
    _write(folder / "vocab_embed.pckl", {"embedding": _Array(embedding), "labels": labels})


Weights = dict[int, dict[Body, float]]  # By query, heaviest first.

FILES = ("rules.txt", "rules.csv", "rules.pl", "rules.anyburl", "rules.pckl", "attentions.pckl")
_COLUMNS = ("relation", "rule", "weight", "precision", "support", "pairs", "estimated")
_QUESTIONS = 100
_PROLOG_PREAMBLE = """\
% inferred(Head, Relation, Tail, Precision) follows in one step from fact(Head, Relation, Tail).
:- encoding(utf8).
:- dynamic(fact/3).
"""


def write_rules(folder: Path, dataset: Dataset, scorer: Scorer, threshold: float) -> None:
    """`scorer` has the training graph."""
    notation, irreflexive = Notation(dataset.topics, dataset.relations), scorer.config.irreflexive
    weights = _weigh(dataset, scorer)
    best = {query: max(found.values(), default=0.0) for query, found in weights.items()}
    listed = {
        query: {body: w for body, w in found.items() if w >= min(threshold, best[query])}
        for query, found in weights.items()
    }
    found = {notation.from_head(query, body) for query in listed for body in listed[query]}
    rules = _measured(dataset, sorted(found), weights, irreflexive)
    rows = [[*_COLUMNS, "weight_for_head", *["weight_for_tail"] * (not dataset.vocabulary)]]
    for rule in rules:
        names = dataset.topics[rule.topic], notation.readable(rule.topic, rule.body)
        counts = rule.measure.support, rule.measure.pairs, rule.measure.estimated
        figures = [f"{value:.4f}" for value in (rule.weight, rule.measure.precision, *rule.weights)]
        rows.append([*names, *figures[:2], *(str(n).lower() for n in counts), *figures[2:]])
    original = (
        f"{weight:.3f} ({weight / best[query]:.3f})\t{notation.original(query, body)}\n"
        for query in listed
        for body, weight in listed[query].items()
    )
    supported = [rule for rule in rules if rule.measure.support]
    clauses = (notation.prolog(rule, irreflexive) + "\n" for rule in supported)
    write_text(folder / "rules.txt", "".join(original))
    write_text(folder / "rules.csv", to_csv(rows, ","))
    write_text(folder / "rules.pl", _PROLOG_PREAMBLE + "".join(clauses))
    write_text(
        folder / "rules.anyburl", "".join(notation.anyburl(r) + "\n" for r in supported if r.body)
    )
    _pickle_rules(folder, listed, scorer.attention)


def _weigh(dataset: Dataset, scorer: Scorer) -> Weights:
    """Weigh rules on a sample of each query's training questions, or failing those its test ones.

    The tautology `r(X, Y) <- r(X, Y)` is left out. It only returns what the graph already states.
    """
    random = np.random.default_rng(0)
    train, test = (dataset.questions(dataset.splits[split]) for split in ("train", "test"))
    queries, weights = np.union1d(train.queries, test.queries).tolist(), {}
    with progress_bar("weighing rules", len(queries), "query") as bar:
        for query in queries:
            pool = train if query in train.queries else test
            sample = random.permutation(np.flatnonzero(pool.queries == query))[:_QUESTIONS]
            weights[query] = shares(scorer, pool.take(sample), dataset.hides)
            if not dataset.vocabulary:
                weights[query].pop((query,), None)
            bar.update()
    return weights


def _measured(
    dataset: Dataset, found: list[tuple[int, Body]], weights: Weights, irreflexive: bool
) -> list[Rule]:
    """Return one rule per topic and body from X to Y, measured without the held-out triples."""
    if dataset.vocabulary:
        graph = dataset.graph(dataset.edges)
        known = Graph(dataset.splits["train"], len(dataset.entities), len(dataset.topics))
    else:
        graph = known = dataset.graph(splits.unique(dataset.edges, dataset.splits["train"]))
    rules = []
    with progress_bar("measuring rules", len(found), "rule") as bar:
        for topic, body in found:
            backward = inverted(body, len(dataset.relations))
            ways = [(topic, backward), (len(dataset.topics) + topic, body)]
            both = tuple(weights[query].get(way, 0.0) for query, way in ways if query in weights)
            # A question's answers are known only for the entities that it was asked about.
            starts = known.sources_of(topic) if dataset.vocabulary else None
            measured = measure(graph, known, topic, backward, starts, irreflexive)
            if not dataset.vocabulary:
                measured = without_circular(graph, topic, backward, measured, not irreflexive)
            rules.append(Rule(topic, body, both, measured))
            bar.update()
    return sorted(rules, key=lambda rule: (rule.topic, -rule.weight))
