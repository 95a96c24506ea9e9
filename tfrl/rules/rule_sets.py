"""Reads a file of rules, and answers questions with those rules in place of a model's weights.

As in AnyBURL's maximum aggregation, the most precise rule that reaches an entity decides its rank,
and the next ones break ties. A path never returns to the entity that it starts from.
"""

import collections
import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import sparse

from tfrl.errors import InputError
from tfrl.files.reading import FileOptions, read_text, suffix
from tfrl.files.tables import TABLES, WORKBOOK, table_rows
from tfrl.rules.columns import HEADER_SEARCH_ROWS
from tfrl.rules.config import AnswerConfig
from tfrl.rules.constants import smoothed_precision
from tfrl.rules.graph import Floats, Graph, Ints, Questions, index_in_group, spans, with_progress
from tfrl.rules.notation import VARIABLE, Body, DoesNotApply, Notation, Rule, inverted
from tfrl.rules.proofs import Answer, Proof, RuleProof, named_path
from tfrl.rules.questions import OPEN
from tfrl.rules.reasoner import Reasoner
from tfrl.rules.scores import Scores, entry_rows, indicator

_log = logging.getLogger(__name__)

RuleRow = tuple[str, dict[str, str]]  # Its file and line, and its cells by their columns' names.

_RANK_WEIGHTS = np.array([1, 1e-3, 1e-6])  # What the three best rules' confidences count for.
_QUESTIONS_AT_ONCE = 128


class ListedRule(NamedTuple):
    """A rule of a file. Its confidence is its precision, lowered if few pairs back that."""

    rule: Rule
    precision: float
    confidence: float


def rule_rows(path: Path, options: FileOptions) -> Iterator[RuleRow]:
    """Yields each row of a table like `rules.csv`, or each line of AnyBURL's format."""
    if suffix(path) not in (*TABLES, WORKBOOK):
        for number, line in enumerate(read_text(path, options.encoding).splitlines(), 1):
            if line.strip() and not line.startswith("#"):
                *counts, rule = line.strip().split("\t")
                if len(counts) not in (0, 3):
                    raise InputError(
                        f"{path}, line {number}: AnyBURL's format has pairs, support, precision and"
                        " the rule, separated by tabs. A table's name must end in .csv or .tsv."
                    )
                cells = dict(zip(("pairs", "support", "precision"), counts, strict=False))
                yield f"{path}, line {number}", cells | {"rule": rule}
        return
    header: list[str] = []
    for index, (number, row) in enumerate(table_rows(path, options)):
        if header:
            cells = dict(zip(header, row, strict=False))
            if cells.get("rule", "").strip():  # Clearing the cell deletes the rule.
                yield f"{path}, line {number}", cells
        elif "rule" in (names := [cell.strip().casefold() for cell in row]):
            header = names
        elif index == HEADER_SEARCH_ROWS:
            break
    if not header:
        raise InputError(f"{path}: no column is named 'rule'. Add a header like that of rules.csv.")


def labelled_rows(rows: Iterable[RuleRow], notation: Notation) -> Iterator[RuleRow]:
    """Yields the rows with their rules and relations as a notation with labels writes them."""
    for place, cells in rows:
        with contextlib.suppress(DoesNotApply):
            rule = notation.parse(cells["rule"], place)
            cells |= {"relation": notation.topics[rule.topic], "rule": notation.readable(rule)}
        yield place, cells


def read_rules(path: Path, notation: Notation, options: FileOptions) -> list[ListedRule]:
    """Returns a file's distinct rules that can fire, the most confident first."""
    found, skipped = dict[Rule, ListedRule](), []
    for place, cells in rule_rows(path, options):
        precision = _number(cells, "precision", 1, place)
        pairs = _number(cells, "pairs", math.inf, place)
        confidence = precision = 1.0 if precision is None else precision
        if pairs is not None:
            confidence = float(smoothed_precision(precision * pairs, pairs))
        try:
            rule = notation.parse(cells["rule"].strip(), place)
        except DoesNotApply as error:
            skipped.append(str(error))
            continue
        found[rule] = ListedRule(rule, precision, confidence)  # The last one wins.
    if skipped:
        _log.warning(
            "%d rules do not apply to this graph. The first is %s", len(skipped), skipped[0]
        )
    if not (rules := [each for each in found.values() if each.confidence]):
        raise InputError(f"{path}: no rule applies to this graph. Check the file.")
    return sorted(rules, key=lambda each: -each.confidence)


def _number(cells: dict[str, str], name: str, most: float, place: str) -> float | None:
    if not (text := cells.get(name, "").strip()):
        return None
    try:
        value = float(text.replace(",", ".") if name == "precision" else text)
    except ValueError:
        value = math.nan
    if not (0 <= value <= most and math.isfinite(value)):
        allowed = "a number from 0 to 1" if most == 1 else "a count"
        raise InputError(f"{place}: the {name} is {text!r}. Write {allowed}, or leave it empty.")
    return value


class _Matches(NamedTuple):
    """The rules that reach each answer, sorted by question, answer and rule."""

    keys: Ints  # question * E + answer
    rules: Ints


class _Holders(NamedTuple):
    """A topic's rules with constants, and the entities that their bodies hold for."""

    numbers: Ints
    heads: Ints
    tails: Ints
    bodies: Ints  # Each rule's row of `holders`. Row 0 is the empty body's.
    holders: sparse.csr_array  # [distinct bodies, E]


class RuleSet:
    """Scores entities by listed rules, on a model's graph. Lower numbers are better rules."""

    def __init__(self, model: Reasoner, rules: Sequence[ListedRule]) -> None:
        self.rules, self._graph, self._irreflexive = (
            rules,
            model.scorer.graph,
            model.config.irreflexive,
        )
        self._topics = len(model.topics)
        self.confidences = np.array([each.confidence for each in rules])
        self._by_topic = collections.defaultdict(list)
        for number, each in enumerate(rules):
            self._by_topic[each.rule.topic].append(number)
        self._adjacent = functools.cache(functools.partial(_adjacency, self._graph))
        self._holders = functools.lru_cache(maxsize=2)(self._find_holders)

    def chunks(self, queries: Ints, starts: Ints) -> Iterator[Ints]:
        """Yields the indices of questions to score together, which have one query."""
        for query in sorted(np.unique(queries), key=lambda query: query % self._topics):
            asked = np.flatnonzero(queries == query)
            yield from np.split(asked, range(_QUESTIONS_AT_ONCE, len(asked), _QUESTIONS_AT_ONCE))

    def score(self, queries: Ints, starts: Ints) -> Scores:
        """Scores every entity as the answer to each question of a chunk."""
        size, matches = self._graph.entity_count, self.matches(int(queries[0]), starts)
        keys, scores = self.totals(matches)
        values = sparse.csr_array((scores, np.divmod(keys, size)), (len(starts), size))
        return Scores(values, np.ones((len(starts), 0, 0)))

    def totals(self, matches: _Matches) -> tuple[Ints, Floats]:
        """Returns the distinct keys, and their scores."""
        ranks = index_in_group(matches.keys)
        counted = ranks < len(_RANK_WEIGHTS)
        parts = self.confidences[matches.rules[counted]] * _RANK_WEIGHTS[ranks[counted]]
        sums = np.bincount(np.cumsum(ranks[counted] == 0) - 1, parts)
        return matches.keys[ranks == 0], sums.astype(float)

    def matches(self, query: int, starts: Ints) -> _Matches:
        """Finds every rule that reaches an answer from each of the starts."""
        asks_tail, topic = divmod(query, self._topics)
        found = []
        for number in self._by_topic[topic]:
            if (rule := self.rules[number].rule).constant == VARIABLE:
                rows, answers = self._reach(starts, self._walked(rule, asks_tail)).nonzero()
                found.append(np.stack([rows, answers, np.full(len(rows), number)]))

        numbers, heads, tails, bodies, holders = self._holders(topic)
        given, answered = (heads, tails) if asks_tail else (tails, heads)
        naming = np.flatnonzero(answered != VARIABLE)  # The body must hold for the start.
        which, rows = holders[:, starts][bodies[naming]].nonzero()
        found.append(np.stack([rows, answered[naming[which]], numbers[naming[which]]]))
        # Or it must hold for the answer. A rule without a body says nothing about who that is.
        which, rows = np.nonzero((given[:, None] == starts) & (bodies[:, None] > 0))
        owners, places = spans(holders.indptr, bodies[which])
        found.append(np.stack([rows[owners], holders.indices[places], numbers[which[owners]]]))

        rows, answers, rules = np.concatenate(found, 1).astype(np.int64)
        is_allowed = (answers != starts[rows]) | (not self._irreflexive)
        keys = (rows * self._graph.entity_count + answers)[is_allowed]
        order = np.lexsort((rules[is_allowed], keys))
        return _Matches(keys[order], rules[is_allowed][order])

    def path(self, number: int, link: tuple[int, int, int], hidden: Ints) -> list[int] | None:
        """Returns the edges by which a rule reaches a link without the `hidden` ones, if it does.

        They are in the order of the rule's text, but may point the other way.
        """
        rule, (query, start, answer) = self.rules[number].rule, link
        asks_tail = query >= self._topics
        if rule.constant == VARIABLE:
            edges = self._find_path(start, self._walked(rule, asks_tail), answer, hidden)
            return edges and edges[:: 1 if asks_tail else -1]
        holder = start if (rule.head == VARIABLE) == asks_tail else answer
        if rule.end == VARIABLE:
            return self._find_path(holder, rule.body, VARIABLE, hidden)
        edges = self._find_path(rule.end, self._walked(rule, False), holder, hidden)
        return edges and edges[::-1]

    def _walked(self, rule: Rule, is_forward: int) -> Body:
        return rule.body if is_forward else inverted(rule.body, self._graph.relation_count)

    def _reach(self, starts: Ints, body: Body) -> sparse.csr_array:
        """Returns [starts, E], which is not zero where the body leads from the start."""
        reached = indicator(np.arange(len(starts)), starts, (len(starts), self._graph.entity_count))
        for operator in body:
            reached = reached @ self._adjacent(operator)
            reached.data = (reached.indices != starts[entry_rows(reached)]).astype(float)
            reached.eliminate_zeros()
        return reached

    def _find_holders(self, topic: int) -> _Holders:
        size, rules, counted = self._graph.entity_count, [], 1
        by_body = collections.defaultdict[tuple[Body, bool], list[int]](list)
        for number in self._by_topic[topic]:
            if (rule := self.rules[number].rule).constant != VARIABLE:
                by_body[self._walked(rule, False), rule.end == VARIABLE].append(number)
        parts = [sparse.csr_array(np.ones((1, size)))]
        for (body, ends_anywhere), numbers in by_body.items():
            heads, tails, ends = np.array([self.rules[number].rule[2:] for number in numbers]).T
            ends, rows = np.unique(ends, return_inverse=True)
            if not ends_anywhere:
                parts.append(self._reach(ends, body))
            elif body:
                holds = np.ones(size)
                for operator in body:
                    holds = np.sign(holds @ self._adjacent(operator))
                parts.append(sparse.csr_array(holds[None]))
            if body:
                rows, counted = rows + counted, counted + len(ends)
            rules.append(np.stack([numbers, heads, tails, rows]))
        columns = np.concatenate([np.zeros((4, 0), np.int64), *rules], 1)
        return _Holders._make([*columns, sparse.vstack(parts, "csr")])

    def _find_path(self, start: int, body: Body, goal: int, hidden: Ints) -> list[int] | None:
        graph, reached, layers = self._graph, np.array([start]), []
        for operator in body:
            edges = graph.follow(reached, operator)[1]
            edges = edges[(edges[:, None] != hidden).all(1)]
            if goal != VARIABLE:
                edges = edges[graph.targets[edges] != start]
            reached, firsts = np.unique(graph.targets[edges], return_index=True)
            layers.append((reached, edges[firsts]))
        if not len(ends := reached if goal == VARIABLE else reached[reached == goal]):
            return None
        path, entity = [], ends[0]
        for reached, edges in reversed(layers):
            path.append(int(edges[np.searchsorted(reached, entity)]))
            entity = graph.sources[path[-1]]
        return path[::-1]


def _adjacency(graph: Graph, operator: int) -> sparse.csr_array:
    edges = np.flatnonzero(graph.operators == operator)
    return indicator(graph.sources[edges], graph.targets[edges], (graph.entity_count,) * 2)


class RuleSetAnswerer:
    """Ranks and proves answers as `Answerer` does, but by listed rules."""

    def __init__(self, model: Reasoner, rules: Sequence[ListedRule], config: AnswerConfig) -> None:
        learnt = np.unique([each.rule.topic for each in rules])
        self.model, self.config = dataclasses.replace(model, learnt=learnt), config
        self._rules = RuleSet(self.model, rules)

    def answer(self, questions: Questions) -> Iterator[tuple[int, list[Answer]]]:
        """Yields each question's index and its answers, best first. Questions come in any order."""
        size = len(self.model.entities)
        for chunk in self._rules.chunks(questions.queries, questions.starts):
            keys, rules = self._rules.matches(
                int(questions.queries[chunk[0]]), questions.starts[chunk]
            )
            bounds = np.searchsorted(keys, np.arange(len(chunk) + 1) * size)
            for index, begin, end in zip(chunk.tolist(), bounds, bounds[1:], strict=False):
                matches = _Matches(keys[begin:end] % size, rules[begin:end])
                query, start, wanted = (column.item(index) for column in questions)
                yield index, self._answers(query, start, wanted, matches)

    def judge(self, triples: Ints) -> Floats:
        """Returns the confidence of each triple, as if the graph did not state it."""
        links = Questions.for_tails(triples, len(self.model.topics))
        confidences = np.zeros(len(triples))
        for chunk in with_progress("judging", self._rules.chunks(*links[:2]), len(triples)):
            for index, answers in self.answer(links.take(chunk)):
                confidences[chunk[index]] = sum(answer.confidence for answer in answers)
        return confidences

    def _answers(self, query: int, start: int, wanted: int, matches: _Matches) -> list[Answer]:
        config, known = self.config, self.model.known
        stated = known.targets[known.follow(np.array([start]), query)[1]]
        entities, bounds = self._rules.totals(matches)
        unreached = np.setdiff1d(stated, entities)
        entities, bounds = np.append(entities, unreached), np.append(bounds, 0 * unreached)
        is_known = np.isin(entities, stated)
        is_wanted = ((entities == wanted) | (wanted == OPEN)) & (config.known | ~is_known)
        answers: list[Answer] = []
        # Hiding a known answer's own edge can only lower its score, so `bounds` are upper bounds.
        order = np.argsort(-bounds, kind="stable")
        for index in order[is_wanted[order]]:
            is_full = 0 < config.top_k <= len(answers) and answers[-1].score >= bounds[index]
            if is_full or bounds[index] < config.min_confidence:
                break
            entity = int(entities[index])
            rules = matches.rules[slice(*np.searchsorted(matches.keys, [entity, entity + 1]))]
            answer = self._answer((query, start, entity), rules, bool(is_known[index]))
            if answer.confidence >= config.min_confidence:
                answers.append(answer)
                if config.top_k:
                    answers = sorted(answers, key=lambda each: -each.score)[: config.top_k]
        return sorted(answers, key=lambda each: -each.score)

    def _answer(self, link: tuple[int, int, int], rules: Ints, is_known: bool) -> Answer:
        model, found = self.model, list[RuleProof]()
        hidden = np.zeros(0, np.int64)
        if is_known:
            hidden = model.scorer.graph.own_edges(Questions(*np.array(link)[:, None]))[0]
        for number in rules:
            if (edges := self._rules.path(number, link, hidden)) is not None:
                rule, precision, confidence = self._rules.rules[number]
                part = confidence * _RANK_WEIGHTS.item(len(found))
                text, path = model.notation.readable(rule), named_path(model, edges)
                found.append(RuleProof(text, precision, part, 1, path))
                if len(found) == len(_RANK_WEIGHTS):
                    break
        parts, shown = (
            [each.contribution for each in found],
            found[: self.config.max_proofs or None],
        )
        proofs = [Proof(each.rule, each.contribution, each.path) for each in shown]
        numbers = float(sum(parts)), parts[0] if parts else 0.0, is_known
        rest = float(sum(parts[len(shown) :]))
        return Answer(model.entities[link[2]], *numbers, proofs, len(found), rest, shown)
