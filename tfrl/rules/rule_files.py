"""A run's rules, written in every notation."""

from pathlib import Path

import numpy as np

from tfrl.files.atomic import write_text
from tfrl.files.tables import table
from tfrl.rules import pickles, splits
from tfrl.rules.attention import Attention
from tfrl.rules.dataset import Dataset
from tfrl.rules.extraction import Rule, Weighted, extract, inverted, measure
from tfrl.rules.notation import Notation
from tfrl.run.progress import progress_bar

FILES = ("rules.txt", "rules.csv", "rules.pl", "rules.anyburl", "rules.pckl", "attentions.pckl")
_COLUMNS = ("relation", "rule", "weight", "precision", "support", "pairs", "estimated")
_PROLOG_PREAMBLE = """\
% inferred(Head, Relation, Tail, Precision) follows in one step from fact(Head, Relation, Tail).
:- encoding(utf8).
:- dynamic(fact/3).
"""


def write_rules(
    folder: Path, dataset: Dataset, attention: Attention, threshold: float, irreflexive: bool
) -> None:
    notation = Notation(dataset.topics, dataset.relations)
    asked = dataset.questions(np.concatenate([dataset.splits["train"], dataset.splits["test"]]))
    queries = np.unique(asked.queries).tolist()
    weighted = {query: extract(attention, query, threshold, irreflexive) for query in queries}
    rules = _measured(dataset, attention, notation, weighted, irreflexive)
    rows = [
        [*_COLUMNS, "weight_for_head", "weight_for_tail"][: len(_COLUMNS) + len(rules[0].weights)]
    ]
    for rule in rules:
        names = dataset.topics[rule.topic], notation.readable(rule.topic, rule.body)
        counts = rule.measure.support, rule.measure.pairs, rule.measure.estimated
        figures = [f"{value:.4f}" for value in (rule.weight, rule.measure.precision, *rule.weights)]
        rows.append([*names, *figures[:2], *(str(n).lower() for n in counts), *figures[2:]])
    original = (
        f"{weight:.3f} ({weight / listed[0][1]:.3f})\t{notation.original(query, body)}\n"
        for query, listed in weighted.items()
        for body, weight in listed
    )
    supported = [rule for rule in rules if rule.measure.support]
    clauses = (notation.prolog(rule, irreflexive) + "\n" for rule in supported)
    write_text(folder / "rules.txt", "".join(original))
    write_text(folder / "rules.csv", table(rows, ","))
    write_text(folder / "rules.pl", _PROLOG_PREAMBLE + "".join(clauses))
    write_text(
        folder / "rules.anyburl", "".join(notation.anyburl(r) + "\n" for r in supported if r.body)
    )
    pickles.write_rules(folder, weighted, attention)


def _measured(
    dataset: Dataset,
    attention: Attention,
    notation: Notation,
    weighted: dict[int, Weighted],
    irreflexive: bool,
) -> list[Rule]:
    """One rule per topic and body, whichever direction found it, measured on every known triple."""
    graph = dataset.known
    if dataset.vocabulary:
        graph = dataset.graph(splits.unique(dataset.edges, dataset.test_edges))
    found = {notation.from_head(q, body) for q, listed in weighted.items() for body, _ in listed}
    rules = []
    with progress_bar("measuring rules", len(found), "rule") as bar:
        for topic, body in sorted(found):
            backward = inverted(body, len(dataset.relations))
            ways = [(topic, backward), (len(dataset.topics) + topic, body)]
            weights = tuple(
                float(attention.weigh(np.array([query]), np.array([steps], np.int64))[0])
                for query, steps in ways
                if query < dataset.query_count
            )
            # A question's answers are known only for the entities that it was asked about.
            starts = dataset.known.sources_of(topic) if dataset.vocabulary else None
            measured = measure(graph, dataset.known, topic, backward, starts, irreflexive)
            rules.append(Rule(topic, body, weights, measured))
            bar.update()
    return sorted(rules, key=lambda rule: (rule.topic, -rule.weight))
