"""Files of rules: reading them, and applying them, against a search over all variable bindings."""

import itertools

import numpy as np
import pytest

from tests.rules import oracle
from tfrl.errors import InputError
from tfrl.files.reading import FileOptions
from tfrl.rules.config import AnswerConfig, ScoreConfig
from tfrl.rules.graph import Names, Questions
from tfrl.rules.notation import Notation, Rule
from tfrl.rules.reasoner import Reasoner
from tfrl.rules.rule_sets import ListedRule, RuleSet, RuleSetAnswerer, read_rules
from tfrl.rules.scores import Attention

ENTITIES = Names("entity", ["A", "b", "x y", "c, (d)", 'say "no"', "50%20", "é"])
RELATIONS = Names("relation", ["=r", "part of, mostly"])
NOTATION, SIZE = Notation(RELATIONS, RELATIONS, ENTITIES), len(ENTITIES)
TRIPLES = oracle.random_triples(np.random.default_rng(0), SIZE, 2, 22)


def random_rules(count):
    rng, rules = np.random.default_rng(1), set()
    while len(rules) < count:
        topic, kind, constant, end = rng.integers([2, 3, SIZE, SIZE + 1]).tolist()
        body = tuple(rng.integers(4, size=rng.integers(4 - bool(kind))).tolist())
        ends = [(-1, -1), (constant, -1), (-1, constant)][kind]
        rules.add(Rule(topic, body, *ends, end - 1 if kind and body else -1))
    confidences = np.sort(rng.random(count))[::-1].tolist()
    return list(map(ListedRule, sorted(rules, key=hash), confidences, confidences))


def holds(rule, stack, query, start, answer):
    """Tries every binding. A path may not return to the entity that it is followed from."""
    head, tail = (start, answer) if query >= 2 else (answer, start)
    if rule.topic != query % 2 or rule.head not in (-1, head) or rule.tail not in (-1, tail):
        return False
    if not rule.body and rule.constant >= 0 and (rule.head >= 0) == (query >= 2):
        return False  # Without a body, a rule only gives its constant as the answer.
    first, last = (head, tail) if rule.constant < 0 else (head if rule.head < 0 else tail, rule.end)
    for rest in itertools.product(range(SIZE), repeat=len(rule.body)):
        walk = first, *rest
        origin = start if rule.constant < 0 else rule.end
        has_edges = all(stack[k, b, a] for k, a, b in zip(rule.body, walk, walk[1:], strict=False))
        if has_edges and last in (-1, walk[-1]) and walk.count(origin) < 2:
            return True
    return False


def expected_score(rules, triples, *link):
    stack = oracle.matrices(triples, SIZE, 2)
    best = [each.confidence for each in rules if holds(each.rule, stack, *link)][:3]
    return sum(confidence / 1000**rank for rank, confidence in enumerate(best))


def model():
    names, attention = (ENTITIES, RELATIONS, RELATIONS), Attention.everywhere(4, 1, 4)
    return Reasoner(*names, np.arange(2), TRIPLES, 0, attention, ScoreConfig(), None, None, 1)


def test_the_best_rules_that_reach_an_entity_make_its_score():
    rules, starts = random_rules(40), np.arange(SIZE)
    for query in range(4):
        found = RuleSet(model(), rules).score(np.full(SIZE, query), starts).values.toarray()
        expected = [[expected_score(rules, TRIPLES, query, x, y) for y in starts] for x in starts]
        np.testing.assert_allclose(found, expected, rtol=1e-12)


def test_answers_have_proofs_from_the_graph_and_no_fact_proves_itself():
    rules, (queries, starts) = random_rules(40), np.divmod(np.arange(4 * SIZE), SIZE)
    questions = Questions(queries, starts, np.full(len(starts), -1))
    every, best = (
        dict(RuleSetAnswerer(model(), rules, AnswerConfig(top_k)).answer(questions))
        for top_k in (0, 2)
    )
    for index, (query, start) in enumerate(zip(queries, starts, strict=True)):
        assert [a.score for a in best[index]] == [a.score for a in every[index][:2]]
        for answer in every[index]:
            entity = ENTITIES.ids[answer.entity]
            own = [entity, query % 2, start][:: -1 if query >= 2 else 1]
            others = TRIPLES[np.any(np.not_equal(TRIPLES, own), 1)]
            assert answer.known == (len(others) < len(TRIPLES))
            assert answer.score == pytest.approx(
                expected_score(rules, others, query, start, entity)
            )
            named = {(ENTITIES[h], RELATIONS[r], ENTITIES[t]) for h, r, t in others}
            assert {triple for proof in answer.proofs for triple in proof.path} <= named


def test_what_is_written_is_read_back():
    for rule, *_ in random_rules(300):
        assert NOTATION.parse(NOTATION.readable(rule), "") == rule
        if rule.body or rule.constant >= 0:
            assert NOTATION.parse(NOTATION.anyburl(rule, 2, 1).split("\t")[3], "") == rule


def read(tmp_path, name, text):
    (tmp_path / name).write_text(text, "utf-8")
    return read_rules(tmp_path / name, NOTATION, FileOptions())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("rules.csv", 'rule,precision,pairs\n"\'=r(X, Y) <- =r(Y, X)",0.5,20\n'),
        ("saved.CSV", "\ufeffMy rules\n\nPairs;Precision;Rule\n;;\n20;0,5;=r(X, Y) <- =r(Y, X)\n"),
        ("rules-100", "20\t10\t0.5\t=r(X,Y) <= =r(Y,X)\r\n9\t9\t1.0\t=r(X,nobody) <= \r\n"),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_rule(tmp_path, name, text):
    assert read(tmp_path, name, text) == [(Rule(0, (0,)), 0.5, pytest.approx(10 / 25))]


def test_a_rule_without_numbers_is_trusted_and_its_atoms_may_be_in_any_order(tmp_path):
    text = '=r(P, Q) <- =r(B, Q), "part of, mostly"(B, P).\n'
    assert read(tmp_path, "mine.txt", text) == [(Rule(0, (1, 2)), 1, 1)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("=r(X, Y) if =r(Y, X)", "line 1: not a rule"),
        ("=r(X, Y) <- =r(Y, X) =r(X, Y)", "not a rule"),
        ("=r(X, Y) <- =r(X, A)", "must be one path"),
        ("=r(X, Y) <- =r(X, Y), =r(X, B)", "must be one path"),
        ("=r(X, Y) <- true", "must be one path"),
        ("=r(X, Y) <- r(Y, X)", "Did you mean '=r'"),
        ("2\t1\t50\t=r(X, Y) <- =r(Y, X)", "the precision is '50'"),
        ("0.5\t=r(X, Y) <- =r(Y, X)", "AnyBURL's format has"),
        ("=r(X, nobody) <- true", "no rule applies"),
        ("=r(X, Y) <- " + "x" * 5000, "more than 4,000 characters"),
    ],
    ids=lambda text: text[:40],
)
def test_a_bad_rule_is_refused(tmp_path, line, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, "mine.txt", line)
