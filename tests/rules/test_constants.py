"""Rules with constants and the prior, against the dense oracle."""

import dataclasses

import numpy as np
import pytest

from tests.rules import oracle
from tfrl.rules import constants
from tfrl.rules.ask import Answerer
from tfrl.rules.calibration import Calibration, feature_count
from tfrl.rules.config import AnswerConfig, ScoreConfig
from tfrl.rules.graph import Graph, Names, Questions
from tfrl.rules.reasoner import Reasoner
from tfrl.rules.rule_stats import RuleCounter
from tfrl.rules.rule_weights import constant_weights

ENTITIES, RELATIONS = 8, 2
QUERIES, STARTS = np.divmod(np.arange(2 * RELATIONS * ENTITIES), ENTITIES)
CONFIGS = [ScoreConfig(), ScoreConfig(no_norm=True, irreflexive=True, avoid_start=True)]


def random_model(seed, config):
    rng = np.random.default_rng(seed)
    triples = oracle.random_triples(rng, ENTITIES, RELATIONS, 36)
    attention = oracle.random_attention(rng, RELATIONS, 3, is_drum=seed % 2)._replace(
        prior=0.3 * rng.normal(size=(4, 9)), constants=0.5 * rng.normal(size=(4, 2, 9))
    )
    entities, relations = Names("entity", "abcdefgh"), Names("relation", "rs")
    calibration = Calibration(rng.normal(size=(2, feature_count(attention))))
    graph = entities, relations, relations, np.arange(2), triples, 0
    return Reasoner(*graph, attention, config, calibration, calibration, 1)


def dense(model, triples, query, start):
    stack, outputs = oracle.matrices(triples, ENTITIES, RELATIONS), model.attention
    scores = oracle.scores(stack, *(x[query] for x in outputs[:2]), start, model.config)
    scores = scores + oracle.constant_scores(stack, outputs.constants[query], query, start)
    scores[start] *= not model.config.irreflexive
    return scores * oracle.priors(stack, outputs.prior[query], start)


models = pytest.mark.parametrize(
    ("seed", "config"), list(enumerate(2 * CONFIGS[:1] + 2 * CONFIGS[1:]))
)


@models
def test_scores_match_the_dense_model(seed, config):
    model = random_model(seed, config)
    expected = [dense(model, model.triples, *each) for each in zip(QUERIES, STARTS, strict=True)]
    found = model.scorer.score(QUERIES, STARTS).values.toarray()
    np.testing.assert_allclose(found, expected, rtol=1e-10)


@models
def test_a_hidden_triple_is_in_no_count(seed, config):
    model = random_model(seed, config)
    links = Questions.of(model.triples, RELATIONS)
    found = model.scorer.score(*links[:2], model.scorer.graph.own_edges(links)).values.toarray()
    for row, question in enumerate(zip(*links[:2], strict=True)):
        expected = dense(model, np.delete(model.triples, row // 2, 0), *question)
        np.testing.assert_allclose(found[row], expected, rtol=1e-10)


@models
def test_proofs_add_up_and_a_link_has_one_confidence(seed, config):
    model, confidences = random_model(seed, config), {}
    answerer = Answerer(model, AnswerConfig(top_k=0, max_proofs=0))
    stated = {(model.entities[h], "rs"[r], model.entities[t]) for h, r, t in model.triples}
    for index, answers in answerer.answer(Questions(QUERIES, STARTS, np.full(len(STARTS), -1))):
        for answer in answers:
            for parts in (answer.proofs, answer.rules):
                assert sum(part.contribution for part in parts) == pytest.approx(answer.score)
            assert answer.paths == len(answer.proofs) == sum(rule.paths for rule in answer.rules)
            assert len({rule.rule for rule in answer.rules}) == len(answer.rules)
            link = answer.entity, "rs"[QUERIES[index] % 2], model.entities[STARTS[index]]
            link = link[:: -1 if QUERIES[index] >= 2 else 1]
            assert {triple for proof in answer.proofs for triple in proof.path} <= stated - {link}
            if answer.score:
                assert confidences.setdefault(link, answer.confidence) == pytest.approx(
                    answer.confidence
                )


def test_a_fact_is_judged_as_on_a_graph_without_it():
    model = random_model(0, CONFIGS[0])
    for row, confidence in enumerate(model.judge(model.triples)):
        without = dataclasses.replace(model, triples=np.delete(model.triples, row, 0))
        assert without.judge(model.triples[[row]]) == pytest.approx(confidence)


def test_each_rule_has_the_counts_of_its_text():
    model = random_model(0, CONFIGS[0])
    graph, stack = model.known, oracle.matrices(model.triples, ENTITIES, RELATIONS)
    table = constants.constant_rules(graph)
    counts = RuleCounter(graph, graph, False).constants(table, np.arange(len(table.heads)))
    for number, found in enumerate(counts):
        rule, pairs = table.rule(number), np.zeros((ENTITIES, ENTITIES), bool)
        facts = stack[rule.topic] > 0
        holds = stack[rule.body[0], rule.end] if rule.body else facts.any(int(rule.head < 0))
        (pairs.T if rule.head < 0 else pairs)[rule.constant] = holds
        assert found == (*oracle.rule_counts(pairs, pairs & facts, facts), False)


def test_weights_are_the_rules_shares_of_the_score():
    model = random_model(1, CONFIGS[1])
    asked = Questions.of(model.triples[model.triples[:, 1] == 0])
    chains = dataclasses.replace(model.scorer, attention=model.attention._replace(constants=None))
    hidden = model.known.own_edges(asked)
    whole, part = (x.score(*asked[:2], hidden).values.sum() for x in (model.scorer, chains))
    assert constant_weights(model.scorer, asked, True)[1].sum() == pytest.approx(1 - part / whole)


def test_a_head_keeps_only_its_most_precise_bodies(monkeypatch):
    graph = Graph(oracle.random_triples(np.random.default_rng(0), 30, 2, 400), 30, 2)
    monkeypatch.setattr(constants, "_RULES_PER_HEAD", 1000)
    every = constants.ConstantRules(graph)
    monkeypatch.setattr(constants, "_RULES_PER_HEAD", 5)
    monkeypatch.setattr(constants, "_PAIRS_AT_ONCE", 500)
    kept = constants.ConstantRules(graph)

    def precisions(table, head):
        rules = (table.heads == head) & (table.bodies != table.everyone)
        return np.sort(table.supports[rules] / (table.body_sizes[rules] + 5))[::-1]

    for head in range(every.everyone):
        ranked = precisions(every, head)
        expected = ranked[ranked > ranked[5]] if len(ranked) > 5 else ranked
        np.testing.assert_array_equal(precisions(kept, head), expected)
    queries, starts = np.divmod(np.arange(120), 30)
    firings = kept.fire(queries, starts)
    assert (np.bincount(firings.rows[firings.owners]) <= kept.costs[starts]).all()


def test_sampling_a_hubs_edges_leaves_the_counts_of_its_rules_whole():
    """Entities 0 and 1 are hubs. Everyone has an edge to the first, and half to the second."""
    triples = [(n, 0, 0) for n in range(2, 102)] + [(n, 1, 1) for n in range(2, 52)]
    table = constants.ConstantRules(Graph(np.array(triples), 102, 2, max_degree=10))
    for start in range(52, 102):
        found = table.fire(np.array([3]), np.array([start]))
        assert (found.supports.tolist(), found.body_sizes.tolist()) == ([50, 50], [100, 50])
    assert len(table.fire(np.array([1]), np.array([1])).answers) <= 10
