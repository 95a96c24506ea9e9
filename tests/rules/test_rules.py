import collections
import itertools

import numpy as np
import pytest

from tests.rules import oracle
from tfrl.interop import neural_lp
from tfrl.rules import rules
from tfrl.rules.config import ScoreConfig
from tfrl.rules.graph import Graph, Questions
from tfrl.rules.rules import Notation, Rule, RuleStats, rule_stats
from tfrl.rules.scores import Scorer


def score_by_body(stack, operators, memories, start, config):
    """The dense recurrence, with a vector for each sequence of operators."""
    total, identity = collections.Counter(), len(stack) - 1
    for steps in operators:
        reached = [[((), np.eye(stack.shape[1])[start])]]
        for step in range(len(steps) + 1):
            read = [
                (b, u * memories[step, s]) for s, memory in enumerate(reached) for b, u in memory
            ]
            if step < len(steps):
                after = [
                    ((*b, k), a * stack[k] @ u) for b, u in read for k, a in enumerate(steps[step])
                ]
                mass = 1 if config.no_norm else max(sum(u.sum() for _, u in after), config.thr)
                reached.append([(body, u / mass) for body, u in after])
        for body, u in read:
            total[tuple(k for k in body if k != identity)] += (
                u.sum() - u[start] * config.irreflexive
            )
    return total


@pytest.mark.parametrize("is_drum", [False, True])
@pytest.mark.parametrize("flags", [{}, {"no_norm": True}, {"irreflexive": True}], ids=str)
def test_a_weight_is_the_bodys_share_of_the_scores(is_drum, flags, monkeypatch):
    monkeypatch.setattr(rules, "_PARTICLES", 20_000)
    rng, config = np.random.default_rng(0), ScoreConfig(**flags)
    triples = oracle.random_triples(rng, 8, 2, 16)
    attention = oracle.random_attention(rng, 2, 3, is_drum)
    questions = Questions.of(triples, 2)
    for query in (0, 3):
        asked, expected = np.flatnonzero(questions.queries == query)[:4], collections.Counter()
        for row in asked:
            stack = oracle.matrices(np.delete(triples, row // 2, 0), 8, 2)
            outputs = attention.operators[query], attention.memories[query]
            expected.update(score_by_body(stack, *outputs, questions.starts[row], config))
        scorer = Scorer(Graph(triples, 8, 2), attention, config)
        found = rules.rule_weights(scorer, questions.take(asked), hide=True)
        assert list(found.values()) == sorted(found.values(), reverse=True)
        assert all(expected[body] > 0 for body in found)
        for body, score in expected.items():
            assert found.get(body, 0) == pytest.approx(score / expected.total(), abs=0.003)


def test_a_query_that_reaches_nothing_has_no_rule():
    triples = np.array([[0, 0, 1]])
    attention = oracle.random_attention(np.random.default_rng(0), 1, 2, is_drum=True)
    scorer = Scorer(Graph(triples, 2, 1), attention, ScoreConfig(irreflexive=True))
    assert rules.rule_weights(scorer, Questions.of(triples), hide=True) == {}
    assert rules.rule_weights(scorer, Questions.of(triples), hide=False) == {(0,): pytest.approx(1)}


@pytest.mark.parametrize("irreflexive", [False, True])
def test_support_and_precision_count_distinct_pairs(irreflexive):
    triples = oracle.random_triples(np.random.default_rng(0), 9, 2, 50)
    graph, stack = Graph(triples, 9, 2), oracle.matrices(triples, 9, 2)
    for body in itertools.chain(*(itertools.product(range(4), repeat=n) for n in range(4))):
        joined = np.linalg.multi_dot([np.eye(9), *stack[list(body[::-1])], np.eye(9)]) > 0
        joined &= ~(np.eye(9, dtype=bool) & irreflexive)
        expected = joined.sum(), (joined * stack[1]).sum(), False
        assert rule_stats(graph, graph, 1, body, None, irreflexive) == expected


@pytest.mark.parametrize("irreflexive", [False, True])
def test_a_fact_supports_a_rule_only_by_a_path_that_does_without_it(irreflexive):
    triples = oracle.random_triples(np.random.default_rng(0), 9, 2, 30)
    graph = Graph(triples, 9, 2)

    def joins(kept, body):
        stack = oracle.matrices(kept, 9, 2)
        joined = np.linalg.multi_dot([np.eye(9), *stack[list(body[::-1])]]) > 0
        return joined & ~(np.eye(9, dtype=bool) & irreflexive)

    facts = [(row, h, t) for row, (h, relation, t) in enumerate(triples) if relation == 1]
    for body in itertools.chain(*(itertools.product(range(4), repeat=n) for n in (1, 2, 3))):
        support = sum(joins(np.delete(triples, row, 0), body)[h, t] for row, h, t in facts)
        wrong = (joins(triples, body) > oracle.matrices(triples, 9, 2)[1]).sum()
        counted = rule_stats(graph, graph, 1, body, None, irreflexive)
        found = rules.without_circular(graph, 1, body, counted, not irreflexive)
        assert found == (wrong + support, support, False)


def test_a_body_that_joins_too_many_pairs_is_estimated(monkeypatch):
    graph = Graph(oracle.random_triples(np.random.default_rng(0), 200, 1, 4000), 200, 1)
    exact = rule_stats(graph, graph, 0, (0, 0), None, False)
    monkeypatch.setattr(rules, "_MAX_PAIRS", 20_000)
    sampled = rule_stats(graph, graph, 0, (0, 0), None, False)
    assert (exact.estimated, sampled.estimated) == (False, True)
    assert sampled[:2] == pytest.approx(exact[:2], rel=0.1)


def test_each_notation_keeps_direction_and_awkward_names(tmp_path):
    names = ["it's", "part of, mostly", "inv_x"]
    notation = Notation(names, names)
    rule = Rule(0, (4, 2), (0.5,), RuleStats(8, 6, False))
    assert notation.readable(0, rule.body) == (
        'it\'s(X, Y) <- "part of, mostly"(X, A), inv_x(Y, A)'
    )
    neural_lp.write_rules(tmp_path, {3: {rule.body: 0.5}}, *notation.original_names())
    assert (tmp_path / "rules.txt").read_text() == (
        '0.500 (1.000)\tinv__it\'s(C, A) <-- "inv__part of, mostly"(B, A), inv_x(C, B)\n'
    )
    assert notation.prolog(rule, irreflexive=True) == (
        r"inferred(X, 'it\'s', Y, 0.7500) :- "
        r"fact(X, 'part of, mostly', A), fact(Y, 'inv_x', A), X \== Y."
    )
    assert notation.anyburl(rule) == (
        "8\t6\t0.750000\tit's(X,Y) <= part%20of%2C%20mostly(X,A), inv_x(Y,A)"
    )
