"""Writes a model's rules, with their weights and counts, in several notations."""

import collections
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfrl.files.tables import to_csv
from tfrl.files.writing import write_text
from tfrl.interop import neural_lp
from tfrl.rules.constants import MIN_SUPPORT, constant_rules, smoothed_precision
from tfrl.rules.dataset import GraphDataset, unique_triples
from tfrl.rules.graph import Graph
from tfrl.rules.notation import VARIABLE, Body, Notation, Rule
from tfrl.rules.rule_stats import RuleCounter, RuleStats
from tfrl.rules.rule_weights import chain_weights, constant_weights
from tfrl.rules.scores import Scorer
from tfrl.training.metrics import progress_bar

RULE_FILES = ("rules.csv", "rules.pl", "rules.anyburl")
_QUESTIONS_PER_QUERY = 100
_MAX_CONSTANT_RULES = 500_000  # A spreadsheet holds about a million rows.
_PROLOG_PREAMBLE = """\
% inferred(Head, Relation, Tail, Precision) follows in one step from fact(Head, Relation, Tail).
:- encoding(utf8).
:- dynamic(fact/3).
"""


class _Weights(NamedTuple):
    """The weights of a model's rules."""

    listed: dict[int, dict[Body, float]]  # By query: its chain rules to list, heaviest first.
    # By rule: when asked for the head, and for the tail if that is ever done.
    by_rule: collections.defaultdict[Rule, list[float]]


def write_rules(folder: Path, dataset: GraphDataset, scorer: Scorer, threshold: float) -> None:
    """Writes the rules with constants, and the chain rules whose share is at least `threshold`.

    Each query's heaviest chain rule is written in any case. `scorer` must have the training graph.
    """
    notation = Notation(dataset.topics, dataset.relations, dataset.entities)
    listed, weights = _weigh(dataset, scorer, notation, threshold)
    chains = {notation.chain(query, body) for query in listed for body in listed[query]}
    stats = _measure(dataset, scorer, sorted(chains))
    rules = [rule for rule in stats if stats[rule].support]
    rules.sort(key=lambda rule: (rule.topic, -sum(weights[rule]), -stats[rule].precision))

    directions = ["weight_for_head", "weight_for_tail"][: 1 if dataset.vocabulary else 2]
    header = "relation", "rule", "weight", "precision", "support", "pairs", "estimated"
    rows = [[*header, *directions, "head_coverage", "pca_confidence"]]
    for rule in rules:
        found, both = stats[rule], weights[rule]
        shares = sum(both) / len(both), found.precision, *both
        cells = [f"{x:.4f}" for x in (*shares, found.head_coverage, found.pca_confidence)]
        counts = str(found.support), str(found.pairs), str(found.estimated).lower()
        names = dataset.topics[rule.topic], notation.readable(rule)
        rows.append([*names, *cells[:2], *counts, *cells[2:]])
    write_text(folder / "rules.csv", to_csv(rows, ","))
    clauses = (
        notation.prolog(rule, stats[rule].precision, scorer.config.irreflexive) + "\n"
        for rule in rules
        if rule.body or rule.constant == VARIABLE  # Prolog cannot list everyone.
    )
    write_text(folder / "rules.pl", _PROLOG_PREAMBLE + "".join(clauses))
    lines = (
        notation.anyburl(rule, stats[rule].pairs, stats[rule].support) + "\n"
        for rule in rules
        if rule.body or rule.constant != VARIABLE  # AnyBURL has no `X = Y`.
    )
    write_text(folder / "rules.anyburl", "".join(lines))
    neural_lp.write_rules(folder, listed, *notation.original_names())
    neural_lp.write_attention(folder, listed, scorer.attention.operators, scorer.attention.memories)


def _weigh(dataset: GraphDataset, scorer: Scorer, notation: Notation, threshold: float) -> _Weights:
    """Weighs rules on a sample of each query's training questions, or failing those its test ones.

    The tautology `r(X, Y) <- r(X, Y)` is left out. It only returns what the graph already states.
    """
    rng, hide = np.random.default_rng(0), dataset.hides_answers
    train, test = (dataset.questions(dataset.splits[split]) for split in ("train", "test"))
    queries = np.union1d(train.queries, test.queries).tolist()
    weights = _Weights(
        {}, collections.defaultdict(lambda: [0.0] * (1 if dataset.vocabulary else 2))
    )
    with progress_bar("weighing rules", len(queries), "query") as bar:
        for query in queries:
            pool, asks_tail = (
                train if query in train.queries else test,
                query >= len(dataset.topics),
            )
            sample = rng.permutation(np.flatnonzero(pool.queries == query))[:_QUESTIONS_PER_QUERY]
            asked, chain_share = pool.take(sample), 1.0
            if scorer.attention.constants is not None:
                table, (numbers, shares) = (
                    constant_rules(scorer.graph),
                    constant_weights(scorer, asked, hide),
                )
                chain_share = max(1 - float(shares.sum()), 0)
                for number, share in zip(numbers.tolist(), shares.tolist(), strict=True):
                    weights.by_rule[table.rule(number)][asks_tail] = share
            bodies = chain_weights(scorer, asked, hide)
            if not dataset.vocabulary:
                bodies.pop((query,), None)
            for body, share in bodies.items():
                weights.by_rule[notation.chain(query, body)][asks_tail] = share * chain_share
            least = min(threshold, max(bodies.values(), default=0.0))
            weights.listed[query] = {b: x * chain_share for b, x in bodies.items() if x >= least}
            bar.update()
    return weights


def _measure(dataset: GraphDataset, scorer: Scorer, chains: list[Rule]) -> dict[Rule, RuleStats]:
    """Counts the chain rules and any rules with constants, without the held-out triples."""
    if dataset.vocabulary:
        graph = dataset.graph(dataset.edges)
        known = Graph(dataset.splits["train"], len(dataset.entities), len(dataset.topics))
    else:
        graph = known = dataset.graph(unique_triples(dataset.edges, dataset.splits["train"]))
    counter, stats = RuleCounter(graph, known, scorer.config.irreflexive), {}
    with progress_bar("measuring rules", len(chains), "rule") as bar:
        for rule in chains:
            stats[rule] = counter.chain(rule)
            bar.update()
    if scorer.attention.constants is not None:
        table = constant_rules(scorer.graph)
        topics = table.operators[table.heads] % graph.relation_count
        is_listed = np.isin(topics, dataset.splits["train"][:, 1]) & (table.supports >= MIN_SUPPORT)
        order = np.argsort(-smoothed_precision(table.supports, table.body_sizes), kind="stable")
        numbers = order[is_listed[order]][:_MAX_CONSTANT_RULES]
        rules = map(table.rule, numbers.tolist())
        stats |= zip(rules, counter.constants(table, numbers), strict=True)
    return stats
