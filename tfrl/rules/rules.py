"""Extracts a model's rules, measures them on the graph, and writes them in several notations.

A rule's *weight* is its body's share of all the score that a query's questions hand out. Attention
alone does not tell it. Normalising cancels whatever is spent on edges that do not exist, so a model
may put 95% on a body that joins no pair, and get every answer from the rest. Paths are too many to
list, so a particle filter follows a sample of them through the recurrence.
"""

import collections
import dataclasses
import json
import re
import string
import urllib.parse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfrl.files.tables import to_csv
from tfrl.files.writing import write_text
from tfrl.interop import neural_lp
from tfrl.rules.dataset import GraphDataset, unique_triples
from tfrl.rules.graph import Floats, Graph, Ints, Questions, sorted_unique
from tfrl.rules.scores import Scorer
from tfrl.training.metrics import progress_bar

Body = tuple[int, ...]  # Operators, in the order in which they are applied.
Weights = dict[int, dict[Body, float]]  # By query, heaviest first.

RULE_FILES = ("rules.csv", "rules.pl", "rules.anyburl")
_PARTICLES = 100  # Per question and component.
_QUESTIONS_PER_QUERY = 100
_MAX_PAIRS = 1_000_000
_COLUMNS = ("relation", "rule", "weight", "precision", "support", "pairs", "estimated")
_PROLOG_PREAMBLE = """\
% inferred(Head, Relation, Tail, Precision) follows in one step from fact(Head, Relation, Tail).
:- encoding(utf8).
:- dynamic(fact/3).
"""


class _Particles(NamedTuple):
    """Sampled paths, each with the part of the score that it carries."""

    rows: Ints  # [P] question * L + component, sorted
    ends: Ints  # [P]
    bodies: Ints  # [P, H]; the identity where no edge was taken
    masses: Floats  # [P]

    def take(self, index: Ints) -> "_Particles":
        return _Particles._make(column[index] for column in self)


def rule_weights(scorer: Scorer, asked: Questions, hide: bool) -> dict[Body, float]:
    """Returns each body's share of the score that these questions hand out, heaviest first.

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
        if not scorer.config.no_norm:
            totals = np.maximum(np.bincount(after.rows, after.masses), scorer.config.thr)
            after = after._replace(masses=after.masses / totals[after.rows])
        memories.append(after)
    last = read(attention.hops)
    if scorer.config.irreflexive:
        last = last.take(np.flatnonzero(last.ends != starts[last.rows]))
    return _by_body(last, graph.operator_count)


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


def inverted(body: Body, relations: int) -> Body:
    """Returns the same path, walked from its other end."""
    return tuple((operator + relations) % (2 * relations) for operator in reversed(body))


class RuleStats(NamedTuple):
    """How often a rule applies to a graph, and how often it is right."""

    pairs: int  # Distinct pairs of entities that the body joins.
    support: int  # Those for which the head holds as well.
    estimated: bool  # From a sample of the start entities.

    @property
    def precision(self) -> float:
        return self.support / self.pairs if self.pairs else 0.0


def rule_stats(
    graph: Graph, known: Graph, query: int, body: Body, starts: Ints | None, irreflexive: bool
) -> RuleStats:
    """Counts the pairs that a body joins in `graph`, and those that `known` states for the query.

    The paths begin at `starts`, or with None at every entity.
    """
    if starts is None:
        starts = graph.sources_of(body[0]) if body else np.arange(graph.entity_count)
    starts = np.random.default_rng(0).permutation(starts)  # So a prefix is a random sample.
    indices, ends, sampled = _walk(graph, starts, body)
    pairs = Questions(np.full(len(ends), query), starts[indices], ends)
    pairs = pairs.take(np.flatnonzero((pairs.starts != ends) | (not irreflexive)))
    scale = len(starts) / max(sampled, 1)
    counts = len(pairs.starts), int(known.contains(pairs).sum())
    return RuleStats(round(counts[0] * scale), round(counts[1] * scale), scale > 1)


def without_circular(
    graph: Graph, query: int, body: Body, found: RuleStats, loops: bool
) -> RuleStats:
    """Takes out of the counts the facts that the body joins only by way of themselves.

    `r(X, Y) <- r(X, A), s(A, B), s(Y, B)` reaches every fact with A = Y, which shows nothing.
    `loops` tells whether `found` counts pairs of an entity with itself.
    """
    if not {query, *inverted((query,), graph.relation_count)} & set(body):
        return found
    starts = graph.sources_of(query)
    rows, edges = graph.follow(starts, query)
    facts = Questions(np.full(len(rows), query), starts[rows], graph.targets[edges])
    counted = np.flatnonzero((facts.starts != facts.answers) | loops)
    facts = facts.take(np.random.default_rng(0).permutation(counted))
    own = graph.own_edges(facts)
    # The last atom is looked up and not followed, since only one of its ends matters.
    indices, ends, sampled = _walk(graph, facts.starts, body[:-1], own)
    last_atoms = Questions(np.full(len(ends), body[-1]), ends, facts.answers[indices])
    rows, edges = graph.matching_edges(last_atoms)
    proved = sorted_unique(indices[rows][(edges[:, None] != own[indices[rows]]).all(1)])
    scale = len(facts.starts) / max(sampled, 1)
    support = min(round(len(proved) * scale), found.support)
    return RuleStats(found.pairs - found.support + support, support, found.estimated or scale > 1)


def _walk(
    graph: Graph, starts: Ints, body: Body, hidden: Ints | None = None
) -> tuple[Ints, Ints, int]:
    """Follows the body from each start, avoiding that start's row of `hidden` edges.

    Returns the distinct pairs of an index in `starts` and an end, and how many starts were
    followed: where there would be too many pairs, only the first are.
    """
    size = graph.entity_count
    indices, ends, sampled = np.arange(len(starts)), starts, len(starts)
    for operator in body:
        coming = np.cumsum(graph.count_edges(ends, operator))
        if len(coming) and coming[-1] > _MAX_PAIRS:
            sampled = int(indices[np.searchsorted(coming, _MAX_PAIRS)]) + 1
            indices, ends = indices[indices < sampled], ends[indices < sampled]
        rows, edges = graph.follow(ends, operator)
        if hidden is not None:
            visible = (edges[:, None] != hidden[indices[rows]]).all(1)
            rows, edges = rows[visible], edges[visible]
        indices, ends = np.divmod(sorted_unique(indices[rows] * size + graph.targets[edges]), size)
    return indices, ends, sampled


@dataclasses.dataclass(frozen=True)
class Rule:
    """A rule `topic(X, Y) <- body`, whose body is a path from X to Y."""

    topic: int
    body: Body
    weights: tuple[float, ...]  # When asked for the head, and for the tail if that is ever done.
    stats: RuleStats

    @property
    def weight(self) -> float:
        return sum(self.weights) / len(self.weights)


@dataclasses.dataclass(frozen=True)
class Notation:
    """Writes rules as text.

    Query q < len(topics) asks for the head of topic q, and len(topics) + q for its tail.
    """

    topics: Sequence[str]
    relations: Sequence[str]

    def readable(self, topic: int, body: Body) -> str:
        """Returns a text like `uncle(X, Y) <- brother(X, A), father(A, Y)`."""
        atoms = [f"{_shown(name)}({head}, {tail})" for head, name, tail in self._atoms(body)]
        return f"{_shown(self.topics[topic])}(X, Y) <- {', '.join(atoms) or 'X = Y'}"

    def from_head(self, query: int, body: Body) -> tuple[int, Body]:
        """Returns a query's topic, and its body as it leads from X to Y."""
        asks_tail, topic = divmod(query, len(self.topics))
        return topic, body if asks_tail else inverted(body, len(self.relations))

    def original_names(self) -> tuple[list[str], list[str]]:
        """Returns what the original's notation calls each query and each operator."""
        queries = neural_lp.with_inverses(self.topics, self.relations)
        operators = neural_lp.with_inverses(self.relations, self.relations)
        return list(map(_shown, queries)), list(map(_shown, operators))

    def prolog(self, rule: Rule, irreflexive: bool) -> str:
        """Returns a clause whose names are data, since a relation may be called `shell` or `is`."""
        goals = [f"fact({h}, {_atom(name)}, {t})" for h, name, t in self._atoms(rule.body)]
        goals = (goals or ["X = Y"]) + ["X \\== Y"] * irreflexive
        head = f"inferred(X, {_atom(self.topics[rule.topic])}, Y, {rule.stats.precision:.4f})"
        return f"{head} :- {', '.join(goals)}."

    def anyburl(self, rule: Rule) -> str:
        """Returns a line of AnyBURL's rule files."""
        atoms = ", ".join(f"{_token(name)}({h},{t})" for h, name, t in self._atoms(rule.body))
        counts = f"{rule.stats.pairs}\t{rule.stats.support}\t{rule.stats.precision:.6f}"
        return f"{counts}\t{_token(self.topics[rule.topic])}(X,Y) <= {atoms}"

    def _atoms(self, body: Body) -> Iterator[tuple[str, str, str]]:
        variables = ["X", *string.ascii_uppercase[: len(body) - 1], "Y"]
        for step, operator in enumerate(body):
            forward, relation = divmod(operator, len(self.relations))
            head, tail = variables[step : step + 2][:: 1 if forward else -1]
            yield head, self.relations[relation], tail


def _shown(name: str) -> str:
    plain = name.isprintable() and not re.search(r'[(),"]', name)
    return name if plain else json.dumps(name, ensure_ascii=False)


def _atom(name: str) -> str:
    escaped = re.sub(r"[\\']", r"\\\g<0>", name)
    return "'" + "".join(c if c.isprintable() else f"\\x{ord(c):x}\\" for c in escaped) + "'"


def _token(name: str) -> str:
    """Percent-encodes a name's separators, since AnyBURL's format has no quoting."""
    return re.sub(r"[\s(),]", lambda match: urllib.parse.quote(match[0]), name)


def write_rules(folder: Path, dataset: GraphDataset, scorer: Scorer, threshold: float) -> None:
    """Writes the rules that weigh at least `threshold`, and each query's heaviest in any case.

    `scorer` must have the training graph.
    """
    notation, irreflexive = Notation(dataset.topics, dataset.relations), scorer.config.irreflexive
    weights, listed = _weigh(dataset, scorer), {}
    for query, bodies in weights.items():
        least = min(threshold, max(bodies.values(), default=0.0))
        listed[query] = {body: weight for body, weight in bodies.items() if weight >= least}
    found = {notation.from_head(query, body) for query in listed for body in listed[query]}
    rules = _measure(dataset, sorted(found), weights, irreflexive)

    directions = ["weight_for_head", "weight_for_tail"][: 1 if dataset.vocabulary else 2]
    rows = [[*_COLUMNS, *directions]]
    for rule in rules:
        names = dataset.topics[rule.topic], notation.readable(rule.topic, rule.body)
        counts = rule.stats.support, rule.stats.pairs, rule.stats.estimated
        shares = [f"{value:.4f}" for value in (rule.weight, rule.stats.precision, *rule.weights)]
        rows.append([*names, *shares[:2], *(str(n).lower() for n in counts), *shares[2:]])
    write_text(folder / "rules.csv", to_csv(rows, ","))
    supported = [rule for rule in rules if rule.stats.support]
    clauses = (notation.prolog(rule, irreflexive) + "\n" for rule in supported)
    write_text(folder / "rules.pl", _PROLOG_PREAMBLE + "".join(clauses))
    lines = (notation.anyburl(rule) + "\n" for rule in supported if rule.body)
    write_text(folder / "rules.anyburl", "".join(lines))
    neural_lp.write_rules(folder, listed, *notation.original_names())
    neural_lp.write_attention(folder, listed, *scorer.attention)


def _weigh(dataset: GraphDataset, scorer: Scorer) -> Weights:
    """Weighs rules on a sample of each query's training questions, or failing those its test ones.

    The tautology `r(X, Y) <- r(X, Y)` is left out. It only returns what the graph already states.
    """
    rng = np.random.default_rng(0)
    train, test = (dataset.questions(dataset.splits[split]) for split in ("train", "test"))
    queries, weights = np.union1d(train.queries, test.queries).tolist(), {}
    with progress_bar("weighing rules", len(queries), "query") as bar:
        for query in queries:
            pool = train if query in train.queries else test
            sample = rng.permutation(np.flatnonzero(pool.queries == query))[:_QUESTIONS_PER_QUERY]
            weights[query] = rule_weights(scorer, pool.take(sample), dataset.hides_answers)
            if not dataset.vocabulary:
                weights[query].pop((query,), None)
            bar.update()
    return weights


def _measure(
    dataset: GraphDataset, found: list[tuple[int, Body]], weights: Weights, irreflexive: bool
) -> list[Rule]:
    """Returns one rule per topic and body from X to Y, measured without the held-out triples."""
    if dataset.vocabulary:
        graph = dataset.graph(dataset.edges)
        known = Graph(dataset.splits["train"], len(dataset.entities), len(dataset.topics))
    else:
        graph = known = dataset.graph(unique_triples(dataset.edges, dataset.splits["train"]))
    rules = []
    with progress_bar("measuring rules", len(found), "rule") as bar:
        for topic, body in found:
            backward = inverted(body, len(dataset.relations))
            ways = [(topic, backward), (len(dataset.topics) + topic, body)]
            both = tuple(weights[query].get(way, 0.0) for query, way in ways if query in weights)
            # A question's answers are known only for the entities that it was asked about.
            starts = known.sources_of(topic) if dataset.vocabulary else None
            stats = rule_stats(graph, known, topic, backward, starts, irreflexive)
            if not dataset.vocabulary:
                stats = without_circular(graph, topic, backward, stats, not irreflexive)
            rules.append(Rule(topic, body, both, stats))
            bar.update()
    return sorted(rules, key=lambda rule: (rule.topic, -rule.weight))
