"""A rule learner's page: its learning curves, test ranks, rules and sample proofs."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tfrl.errors import InputError
from tfrl.files.reading import FileOptions
from tfrl.files.tables import table_rows
from tfrl.report.page import Content, make_charts, render, series
from tfrl.rules.ask import Answerer, every_question
from tfrl.rules.config import AnswerConfig
from tfrl.rules.ranking import RuleResults
from tfrl.rules.reasoner import Reasoner
from tfrl.training.metrics import read_metrics
from tfrl.training.run_dir import run_flags

_RULES_PER_RELATION, _QUESTIONS_PER_RELATION = 5, 30
_RULE_COLUMNS = ("relation", "rule", "weight", "precision", "support")
_SPLITS = {"train": "training", "valid": "validation"}


def rules_page(run: Path, max_links: int) -> str:
    """Returns the page, with the proofs of at most `max_links` predicted links."""
    model, rows = Reasoner.read(run), read_metrics(run)
    curves = {
        title: {label: series(rows, f"{split}/{name}") for split, label in _SPLITS.items()}
        for name, title in (("loss", "Loss"), ("mrr", "Mean reciprocal rank"))
    }
    return render(
        "rules.html",
        run,
        model=model,
        result=RuleResults.read(run),
        charts=make_charts(curves),
        rules=_rules(run / "rules.csv"),
        links=list(itertools.islice(_links(model.sweeping()), max_links)),
    )


def _rules(path: Path) -> dict[str, list[dict[str, str]]]:
    """Returns each relation's rules with the highest weights. A --no_rules run has none."""
    if not path.exists():
        return {}
    lines = table_rows(path, FileOptions())  # People open this file in a spreadsheet, and save it.
    _, header = next(lines, (1, []))
    groups: dict[str, list[dict[str, str]]] = {}
    for number, cells in lines:
        row = dict(zip(header, cells, strict=False))
        if missing := [name for name in _RULE_COLUMNS if name not in row]:
            raise InputError(
                f"{path}, line {number}: no {missing[0]!r}. Write the file again with"
                f" `tfrl neural-lp {run_flags(path.parent)} --no_train`."
            )
        groups.setdefault(row["relation"], []).append(row)
    return {relation: rules[:_RULES_PER_RELATION] for relation, rules in groups.items()}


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
