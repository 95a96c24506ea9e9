"""A rule learner's page: its learning curves, test ranks, rules and sample proofs."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tfrl.errors import InputError
from tfrl.files.reading import FileOptions
from tfrl.report.page import Content, make_charts, render, series
from tfrl.rules.ask import Answerer
from tfrl.rules.config import AnswerConfig
from tfrl.rules.notation import Notation
from tfrl.rules.questions import every_question
from tfrl.rules.ranking import RuleResults
from tfrl.rules.readers import read_labels
from tfrl.rules.reasoner import Reasoner
from tfrl.rules.rule_sets import RuleRow, labelled_rows, rule_rows
from tfrl.training.metrics import read_metrics
from tfrl.training.run_dir import run_flags

_RULES_PER_RELATION, _QUESTIONS_PER_RELATION = 5, 30
_RULE_COLUMNS = ("relation", "rule", "weight", "precision", "support")
_SPLITS = {"train": "training", "valid": "validation"}


def rules_page(run: Path, max_links: int, labels_file: str = "") -> str:
    """Returns the page, with the proofs of at most `max_links` predicted links."""
    labels = read_labels(Path(labels_file), FileOptions()) if labels_file else {}
    model, rows = Reasoner.read(run).labelled(labels), read_metrics(run)
    result = RuleResults.read(run)
    shown = {name: model.topics[number] for name, number in model.topics.ids.items()}
    result.per_relation = {shown.get(name, name): x for name, x in result.per_relation.items()}
    curves = {
        title: {label: series(rows, f"{split}/{name}") for split, label in _SPLITS.items()}
        for name, title in (("loss", "Loss"), ("mrr", "Mean reciprocal rank"))
    }
    return render(
        "rules.html",
        run,
        model=model,
        result=result,
        charts=make_charts(curves),
        rules=_rules(run / "rules.csv", model.notation if labels else None),
        links=list(itertools.islice(_links(model.sweeping()), max_links)),
    )


def _rules(path: Path, notation: Notation | None) -> dict[str, list[dict[str, str]]]:
    """Returns each relation's rules with the highest weights. A --no_rules run has none.

    With a `notation`, they are written in that.
    """
    groups: dict[str, list[RuleRow]] = {}
    for place, row in rule_rows(path, FileOptions()) if path.exists() else []:
        if missing := [name for name in _RULE_COLUMNS if name not in row]:
            raise InputError(
                f"{place}: no {missing[0]!r}. Write the file again with"
                f" `tfrl neural-lp {run_flags(path.parent)} --no_train`."
            )
        if len(group := groups.setdefault(row["relation"], [])) < _RULES_PER_RELATION:
            group.append((place, row))
    return {
        relation: [row for _, row in (labelled_rows(rows, notation) if notation else rows)]
        for relation, rows in groups.items()
    }


def _links(model: Reasoner) -> Iterator[Content]:
    """Yields each relation's most confident new link in a sample, or else a known link."""
    answerer, random = Answerer(model, AnswerConfig()), np.random.default_rng(0)
    for topic in model.learnt.tolist():
        every = every_question(model, model.topics[topic])
        asked = every.take(random.permutation(len(every.starts))[:_QUESTIONS_PER_RELATION])
        found = [(n, answer) for n, answers in answerer.answer(asked) for answer in answers]
        if found := [pair for pair in found if pair[1].proofs]:
            number, answer = min(found, key=lambda pair: (pair[1].known, -pair[1].confidence))
            ends = model.entities[asked.starts[number]], answer.entity
            head, tail = ends[::-1] if model.is_language else ends
            yield {"head": head, "relation": model.topics[topic], "tail": tail, "answer": answer}
