import collections
import itertools

import numpy as np
import pytest

from tests.rules import oracle
from tfrl.interop import neural_lp
from tfrl.rules import rule_stats, rule_weights
from tfrl.rules.config import ScoreConfig
from tfrl.rules.graph import Graph, Questions
from tfrl.rules.notation import Notation, Rule, inverted
from tfrl.rules.rule_stats import RuleCounter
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
                if config.avoid_start:
                    for body, u in after:
                        u[start] *= body[-1] == identity
                mass = 1 if config.no_norm else max(sum(u.sum() for _, u in after), config.thr)
                reached.append([(body, u / mass) for body, u in after])
        for body, u in read:
            total[tuple(k for k in body if k != identity)] += (
                u.sum() - u[start] * config.irreflexive
            )
    return total


@pytest.mark.parametrize("is_drum", [False, True])
@pytest.mark.parametrize(
    "flags", [{}, {"no_norm": True}, {"irreflexive": True}, {"avoid_start": True}], ids=str
)
def test_a_weight_is_the_bodys_share_of_the_scores(is_drum, flags, monkeypatch):
    monkeypatch.setattr(rule_weights, "_PARTICLES", 20_000)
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
        found = rule_weights.chain_weights(scorer, questions.take(asked), hide=True)
        assert list(found.values()) == sorted(found.values(), reverse=True)
        assert all(expected[body] > 0 for body in found)
        for body, score in expected.items():
            assert found.get(body, 0) == pytest.approx(score / expected.total(), abs=0.003)


def test_a_query_that_reaches_nothing_has_no_rule():
    triples = np.array([[0, 0, 1]])
    attention = oracle.random_attention(np.random.default_rng(0), 1, 2, is_drum=True)
    scorer = Scorer(Graph(triples, 2, 1), attention, ScoreConfig(irreflexive=True))
    assert rule_weights.chain_weights(scorer, Questions.of(triples), hide=True) == {}
    assert rule_weights.chain_weights(scorer, Questions.of(triples), hide=False) == {
        (0,): pytest.approx(1)
    }


@pytest.mark.parametrize("irreflexive", [False, True])
def test_a_fact_supports_a_rule_only_by_a_path_that_does_without_it(irreflexive):
    triples = oracle.random_triples(np.random.default_rng(0), 9, 2, 30)
    graph = Graph(triples, 9, 2)

    def joins(kept, body):
        stack = oracle.matrices(kept, 9, 2)
        joined = np.linalg.multi_dot([np.eye(9), *stack[list(body[::-1])], np.eye(9)]) > 0
        return joined & ~(np.eye(9, dtype=bool) & irreflexive)

    facts = oracle.matrices(triples, 9, 2)[1] > 0
    for body in itertools.chain(*(itertools.product(range(4), repeat=n) for n in range(4))):
        proved = np.zeros((9, 9), bool)
        for row, (head, relation, tail) in enumerate(triples):
            proved[head, tail] |= (
                relation == 1 and joins(np.delete(triples, row, 0), body)[head, tail]
            )
        expected = oracle.rule_counts(proved | (joins(triples, body) > facts), proved, facts)
        found = RuleCounter(graph, graph, irreflexive).chain(Rule(1, inverted(body, 2)))
        assert found == (*expected, False)


def test_a_body_that_joins_too_many_pairs_is_estimated(monkeypatch):
    graph = Graph(oracle.random_triples(np.random.default_rng(0), 200, 1, 4000), 200, 1)
    exact = RuleCounter(graph, graph, False).chain(Rule(0, (1, 1)))
    monkeypatch.setattr(rule_stats, "_MAX_PAIRS", 20_000)
    sampled = RuleCounter(graph, graph, False).chain(Rule(0, (1, 1)))
    assert (exact.estimated, sampled.estimated) == (False, True)
    assert sampled[:2] == pytest.approx(exact[:2], rel=0.1)


def test_each_notation_keeps_direction_and_awkward_names(tmp_path):
    names = ["it's", "part of, mostly", "inv_x"]
    notation = Notation(names, names, ["o'clock", "B"])
    rule = Rule(0, (4, 2))
    assert notation.readable(rule) == ('it\'s(X, Y) <- "part of, mostly"(X, A), inv_x(Y, A)')
    neural_lp.write_rules(tmp_path, {3: {rule.body: 0.5}}, *notation.original_names())
    assert (tmp_path / "rules.txt").read_text() == (
        '0.500 (1.000)\tinv__it\'s(C, A) <-- "inv__part of, mostly"(B, A), inv_x(C, B)\n'
    )
    assert notation.prolog(rule, 0.75, irreflexive=True) == (
        r"inferred(X, 'it\'s', Y, 0.7500) :- "
        r"fact(X, 'part of, mostly', A), fact(Y, 'inv_x', A), X \== Y."
    )
    assert notation.anyburl(rule, 8, 6) == (
        "8\t6\t0.750000\tit's(X,Y) <= part%20of%2C%20mostly(X,A), inv_x(Y,A)"
    )
    rule = Rule(2, (0,), head=0, end=1)
    assert notation.readable(rule) == "inv_x(o'clock, Y) <- it's(\"B\", Y)"
    assert notation.anyburl(rule, 2, 2).endswith("inv_x(o'clock,Y) <= it's(%42,Y)")
    assert notation.prolog(rule, 1, irreflexive=False) == (
        r"inferred('o\'clock', 'inv_x', Y, 1.0000) :- fact('B', 'it\'s', Y)."
    )
