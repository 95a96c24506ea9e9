"""A run's rules, written in every notation."""

from pathlib import Path

import numpy as np

from tfrl.files.tables import to_csv
from tfrl.files.writing import write_text
from tfrl.rules.data import splits
from tfrl.rules.data.dataset import Dataset
from tfrl.rules.data.graph import Graph
from tfrl.rules.outputs import pickles
from tfrl.rules.outputs.measures import Rule, inverted, measure, without_circular
from tfrl.rules.outputs.notation import Notation
from tfrl.rules.outputs.weights import Body, shares
from tfrl.rules.scoring.scorer import Scorer
from tfrl.training.metrics import progress_bar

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
    pickles.write_rules(folder, listed, scorer.attention)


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
