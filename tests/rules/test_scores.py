"""Scores, proofs and ranks against the dense oracle and brute force."""

import itertools

import numpy as np
import pytest
from scipy import sparse

from tests.rules import oracle
from tests.rules.graphs import write
from tfrl.rules import dataset, proofs
from tfrl.rules.calibration import Calibration, CalibrationExamples
from tfrl.rules.config import DataConfig, ModelConfig, RankingConfig, ScoreConfig
from tfrl.rules.graph import Graph, Questions
from tfrl.rules.propagation import SubgraphBuilder
from tfrl.rules.ranking import Ranks, area_under_roc, frequency_baseline, rank, rank_answers
from tfrl.rules.scores import Attention, Scorer, edges_followed

ENTITIES, RELATIONS = 10, 3
QUERIES, STARTS = np.divmod(np.arange(2 * RELATIONS * ENTITIES), ENTITIES)
models = pytest.mark.parametrize(
    ("is_drum", "hops"), list(itertools.product([False, True], [1, 2, 3]))
)


def random_scorer(is_drum, hops, **flags):
    rng = np.random.default_rng([is_drum, hops])
    triples = oracle.random_triples(rng, ENTITIES - 1, RELATIONS, 22)  # One stands alone.
    attention = oracle.random_attention(rng, RELATIONS, hops, is_drum)
    return triples, Scorer(Graph(triples, ENTITIES, RELATIONS), attention, ScoreConfig(**flags))


@models
@pytest.mark.parametrize("flags", [{}, {"no_norm": True}, {"irreflexive": True}], ids=str)
def test_scores_match_the_dense_model(is_drum, hops, flags):
    triples, scorer = random_scorer(is_drum, hops, **flags)
    stack = oracle.matrices(triples, ENTITIES, RELATIONS)
    found = scorer.score(QUERIES, STARTS).values.toarray()
    for row, query, start in zip(found, QUERIES, STARTS, strict=True):
        expected = oracle.scores(
            stack, *(a[query] for a in scorer.attention[:2]), start, scorer.config
        )
        expected[start] *= not scorer.config.irreflexive
        np.testing.assert_allclose(row, expected, rtol=1e-10)


@models
def test_the_paths_are_all_there_and_add_up_to_the_score(is_drum, hops, monkeypatch):
    monkeypatch.setattr(proofs, "_WALKS_AT_ONCE", 100)
    triples, scorer = random_scorer(is_drum, hops)
    scores = scorer.score(QUERIES, STARTS)
    rows, answers = np.divmod(np.arange(len(STARTS) * ENTITIES), ENTITIES)
    links = Questions(QUERIES[rows], STARTS[rows], answers)
    paths, _, counts = proofs.find_paths(scorer, links, scores.normalisers[rows], limit=0)
    totals = np.bincount(paths.links, paths.contributions, len(rows))
    np.testing.assert_allclose(totals, scores.values.toarray().ravel(), rtol=1e-10)
    adjacent = oracle.matrices(triples, ENTITIES, RELATIONS)[:-1].sum(0)
    walks = sum(np.linalg.matrix_power(adjacent, length) for length in range(hops + 1))
    np.testing.assert_array_equal(counts, walks[links.starts, answers])
    best, _, _ = proofs.find_paths(scorer, links, scores.normalisers[rows], limit=1)
    peaks = [paths.contributions[paths.links == link].max() for link in best.links]
    np.testing.assert_array_equal(best.contributions, peaks)


@models
@pytest.mark.parametrize("flags", [{}, {"no_norm": True}], ids=str)
def test_a_stated_link_is_scored_and_proved_as_on_a_graph_without_it(is_drum, hops, flags):
    triples, scorer = random_scorer(is_drum, hops, **flags)
    links = Questions.of(triples, RELATIONS)
    expected = []
    for row, (query, start, answer) in enumerate(zip(*links, strict=True)):
        stack = oracle.matrices(np.delete(triples, row // 2, 0), ENTITIES, RELATIONS)
        outputs = (a[query] for a in scorer.attention[:2])
        expected.append(oracle.scores(stack, *outputs, start, scorer.config)[answer])
    scores, normalisers = scorer.score_links(links)
    np.testing.assert_allclose(scores, expected, rtol=1e-10)
    paths, _, _ = proofs.find_paths(scorer, links, normalisers, 0, scorer.graph.own_edges(links))
    totals = np.bincount(paths.links, paths.contributions, len(expected))
    np.testing.assert_allclose(totals, expected, rtol=1e-10)


@models
def test_mirrored_attention_scores_a_link_as_its_other_end_does(is_drum, hops):
    _, scorer = random_scorer(is_drum, hops, no_norm=True)
    mirror = Scorer(scorer.graph, scorer.attention.mirrored(), scorer.config)
    own, mirrored = (
        s.score(QUERIES, STARTS).values.toarray().reshape(2, RELATIONS, ENTITIES, ENTITIES)
        for s in (scorer, mirror)
    )
    np.testing.assert_allclose(mirrored, own[::-1].swapaxes(2, 3), rtol=1e-10)


@pytest.mark.parametrize("hops", [1, 2, 3])
def test_no_subgraph_follows_more_edges_than_its_bound(hops):
    graph = random_scorer(False, hops)[1].graph
    bounds = edges_followed(graph, hops)
    for start in range(ENTITIES):
        subgraph = SubgraphBuilder(graph, ModelConfig(num_step=hops + 1), graph).build(
            Questions(*np.array([[0], [start], [0]])), False
        )
        assert sum(len(hop.sources) for hop in subgraph.hops) <= bounds[start]


def test_ranks_are_the_mean_over_every_order_of_the_ties():
    rng = np.random.default_rng(0)
    values = rng.integers(3, size=(40, 6)) / 3
    answers, right = rng.integers(6, size=40), rng.random((40, 6)) < 0.3
    right[np.arange(40), answers] = True
    result = rank_answers(sparse.csr_array(values), answers, sparse.csr_array(right.astype(float)))
    orders = np.array(list(itertools.permutations(range(6))))
    for ranks, rivals in ((result.raw, np.ones_like(right)), (result.filtered, ~right)):
        for row, answer in enumerate(answers):
            jittered = values[row] + orders / 100
            places = 1 + ((jittered > jittered[:, [answer]]) & rivals[row]).sum(1)
            assert ranks.reciprocal()[row] == pytest.approx(np.mean(1 / places))
            assert ranks.hits(3)[row] == pytest.approx(np.mean(places <= 3))
            assert ranks.break_ties(RankingConfig(adv_rank=True), 0).above[row] + 1 == places.max()


def test_a_model_that_reaches_nothing_scores_at_chance():
    held_out = np.array([[2 * n, 0, 2 * n + 1] for n in range(49)])
    scorer = Scorer(
        Graph(np.array([[98, 0, 99]]), 100, 1),
        Attention.everywhere(2, 2, 2),
        ScoreConfig(True, 1, True),
    )
    ranks = rank(scorer, Questions.of(held_out, 1), Graph(held_out, 100, 1)).filtered
    metrics = ranks.metrics(RankingConfig(), 0)
    assert metrics["mrr"] == pytest.approx(np.mean(1 / np.arange(1, 101)))
    assert metrics["hits@10"] == pytest.approx(0.1)
    assert metrics["tied_share"] == 1


@pytest.mark.parametrize("raw", [False, True])
def test_the_baseline_ranks_by_counts_in_the_training_triples(tmp_path, raw):
    rows = oracle.random_triples(np.random.default_rng(0), 15, 2, 150)
    rows = [(f"e{head}", f"r{relation}", f"e{tail}") for head, relation, tail in rows]
    data = dataset.load(DataConfig(str(write(tmp_path / "graph.tsv", rows))))
    questions = data.questions(data.splits["test"])
    counts, known = oracle.matrices(data.edges, 15, 2).sum(2), oracle.matrices(data.answers, 15, 2)
    found = frequency_baseline(data, questions, raw)
    for row, (query, start, answer) in enumerate(zip(*questions, strict=True)):
        rivals = counts[query, np.arange(15) != answer if raw else known[query, :, start] == 0]
        assert found.above[row] == np.sum(rivals > counts[query, answer])
        assert found.tied[row] == np.sum(rivals == counts[query, answer])


def test_the_area_under_the_curve_counts_ordered_pairs():
    true, false = np.split(np.random.default_rng(0).integers(5, size=50), [20])
    assert area_under_roc(true, false) == pytest.approx(
        np.sign(true[:, None] - false).mean() / 2 + 0.5
    )


def test_random_ties_give_uniform_ranks():
    ranks = Ranks(np.full(8000, 2), np.full(8000, 3)).break_ties(RankingConfig(rand_break=True), 0)
    np.testing.assert_allclose(np.bincount(ranks.above) / 8000, [0, 0, *[0.25] * 4], atol=0.02)


def test_calibration_recovers_each_relations_own_probs():
    rng = np.random.default_rng(0)
    topics, inputs = rng.integers(2, size=20_000), rng.normal(size=(20_000, 7))
    probs = 1 / (1 + np.exp(-np.sum(rng.normal(size=(2, 7))[topics] * inputs, 1)))
    right = rng.random(20_000) < probs
    kept = right | (np.arange(20_000) % 2 == 0)  # Each wrong one stands for two.
    fitted = Calibration.fit(
        CalibrationExamples(topics[kept], inputs[kept], right[kept], 2.0 - right[kept]), 3
    )
    assert np.abs(fitted.confidences(topics, inputs) - probs).mean() < 0.015
