"""A rule learner's page: curves, ranks, rules and sample proofs."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tfrl.errors import InputError
from tfrl.files.reading import FileOptions
from tfrl.files.tables import table_rows
from tfrl.report.page import make_charts, render, series
from tfrl.rules.ask import Answerer, every_question
from tfrl.rules.config import AnswerConfig
from tfrl.rules.ranking import RuleResults
from tfrl.rules.reasoner import Reasoner
from tfrl.training.metrics import read_metrics
from tfrl.training.run_dir import run_flags

_RULES_EACH, _QUESTIONS_EACH = 5, 30
_SHOWN = ("relation", "rule", "weight", "precision", "support")
_SPLITS = {"train": "training", "valid": "validation"}


def rules_page(run: Path, shown: int) -> str:
    model, rows = Reasoner.read(run), read_metrics(run)
    curves = {
        title: {label: series(rows, f"{split}/{name}") for split, label in _SPLITS.items()}
        for name, title in (("loss", "Loss"), ("mrr", "Mean reciprocal rank"))
    }
    return render(
        "rules.html",
        name=run.resolve().name,
        model=model,
        result=RuleResults.read(run),
        charts=make_charts(curves),
        rules=_rules(run / "rules.csv"),
        links=list(itertools.islice(_links(model.sweeping()), shown)),
    )


def _rules(path: Path) -> dict[str, list[dict[str, str]]]:
    """Each relation's heaviest. A run with --no_rules has none."""
    if not path.exists():
        return {}
    lines = table_rows(path, FileOptions())  # People open this file in a spreadsheet, and save it.
    _, header = next(lines, (1, []))
    groups: dict[str, list[dict[str, str]]] = {}
    for number, cells in lines:
        row = dict(zip(header, cells, strict=False))
        if missing := [name for name in _SHOWN if name not in row]:
            raise InputError(
                f"{path}, line {number}: no {missing[0]!r}. Write the file again with"
                f" `tfrl neural-lp {run_flags(path.parent)} --no_train`."
            )
        groups.setdefault(row["relation"], []).append(row)
    return {relation: some[:_RULES_EACH] for relation, some in groups.items()}


def _links(model: Reasoner) -> Iterator[dict[str, Any]]:
    """For each relation, the surest new link from a sample of entities, or else a known one."""
    answerer, random = Answerer(model, AnswerConfig()), np.random.default_rng(0)
    for topic in model.learnt.tolist():
        every = every_question(model, model.topics[topic])
        asked = every.take(random.permutation(len(every.starts))[:_QUESTIONS_EACH])
        found = [(n, answer) for n, answers in answerer.answer(asked) for answer in answers]
        if found := [pair for pair in found if pair[1].proofs]:
            number, answer = min(found, key=lambda pair: (pair[1].known, -pair[1].confidence))
            ends = model.entities[asked.starts[number]], answer.entity
            head, tail = ends[::-1] if model.is_language else ends
            yield {"head": head, "relation": model.topics[topic], "tail": tail, "answer": answer}
