"""A rule learner's page: curves, ranks, rules and sample proofs."""

import csv
import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tfrl.files.reading import read_text
from tfrl.report.charts import charts, series
from tfrl.report.page import render
from tfrl.rules.answering import Answerer
from tfrl.rules.config import AnswerConfig
from tfrl.rules.questions import every_question
from tfrl.rules.reasoner import Reasoner
from tfrl.rules.results import Result
from tfrl.run.metrics import read_metrics

_RULES_EACH, _QUESTIONS_EACH = 5, 30
_SPLITS = {"train": "training", "valid": "validation"}


def page(run: Path, shown: int) -> str:
    model, rows = Reasoner.read(run), read_metrics(run)
    curves = {
        title: {label: series(rows, f"{split}/{name}") for split, label in _SPLITS.items()}
        for name, title in (("loss", "Loss"), ("mrr", "Mean reciprocal rank"))
    }
    return render(
        "rules.html",
        name=run.resolve().name,
        model=model,
        result=Result.read(run),
        charts=charts(curves),
        rules=_rules(run / "rules.csv"),
        links=list(itertools.islice(_links(model.sweeping()), shown)),
    )


def _rules(path: Path) -> dict[str, list[dict[str, str]]]:
    """Each relation's heaviest. A run with --no_rules has none."""
    rows = csv.DictReader(io.StringIO(read_text(path, "utf-8") if path.exists() else ""))
    groups = itertools.groupby(rows, lambda row: row["relation"])
    return {relation: list(some)[:_RULES_EACH] for relation, some in groups}


def _links(model: Reasoner) -> Iterator[dict[str, Any]]:
    """For each relation, the surest new link from a sample of entities, or else a known one."""
    answerer, random = Answerer(model, AnswerConfig()), np.random.default_rng(0)
    for topic in model.learnt.tolist():
        every = every_question(model, model.topics[topic])
        asked = every.take(random.permutation(len(every.starts))[:_QUESTIONS_EACH])
        found = [(n, answer) for n, answers in answerer.answer(asked) for answer in answers]
        if found:
            number, answer = min(found, key=lambda pair: (pair[1].known, -pair[1].confidence))
            ends = model.entities[asked.starts[number]], answer.entity
            head, tail = ends[::-1] if model.is_language else ends
            yield {"head": head, "relation": model.topics[topic], "tail": tail, "answer": answer}
