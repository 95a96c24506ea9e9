"""The rule learner's part of the Python API. See docs/reference/python.md."""

import contextlib
import copy
import csv
import dataclasses
import hashlib
import io
import itertools
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfrl.errors import InputError, explained
from tfrl.files.reading import FileOptions
from tfrl.files.writing import write_text
from tfrl.flags import FlagParser
from tfrl.rules import dataset
from tfrl.rules.ask import Answerer
from tfrl.rules.columns import ROLES, usual_columns
from tfrl.rules.config import AnswerConfig, DataConfig, RankingConfig, TripleOptions
from tfrl.rules.graph import Questions, normalize_name
from tfrl.rules.job import AUTO, MEMORY_ADVICE, TrainingOptions, run_folder, run_training
from tfrl.rules.loading import with_config
from tfrl.rules.notation import Notation
from tfrl.rules.proofs import Answer
from tfrl.rules.questions import question
from tfrl.rules.ranking import RuleResults, baseline_metrics, frequency_baseline, rank
from tfrl.rules.readers import Triples, read_labels
from tfrl.rules.reasoner import Reasoner
from tfrl.rules.rule_sets import (
    ListedRule,
    RuleSet,
    RuleSetAnswerer,
    labelled_rows,
    read_rules,
    rule_rows,
)
from tfrl.rules.run import RuleRun, without_trained
from tfrl.training.devices import Placement, borrowed_tensorflow, memory_advice
from tfrl.training.metrics import logging_to_stderr

AnyPath = str | os.PathLike[str]


def train_rules(datadir: AnyPath | Iterable[Any], **flags: str | float | bool | AnyPath) -> "Rules":
    """Learns rules in this process, as `tfrl neural-lp` does. The same `exp_name` resumes a run.

    Args:
        datadir: A graph's path, or its triples: a pandas DataFrame, dicts, or (head, relation,
            tail) rows. Triples are stored in the run's folder.
        **flags: The flags of `tfrl neural-lp`, such as `exp_name` or `time_budget`. The default
            `config` is "auto".

    Raises:
        InputError: A flag or the graph is wrong.
        Error: Training failed. The message says which epoch is saved.
    """
    began, parser = time.monotonic(), FlagParser("neural-lp", TrainingOptions, AUTO)
    given = parser.parse_keywords(flags)
    folder, gpu = run_folder(given), TrainingOptions.from_flat(given.values).gpu
    if gpu and not gpu.removeprefix("-").isdecimal():
        raise InputError(f"gpu is {gpu!r}. Give one GPU's number, or -1 for the CPU.")
    placement = Placement.from_flat({"gpu_num": int(gpu or 0)})
    try:
        with (
            logging_to_stderr("neural-lp"),
            memory_advice(MEMORY_ADVICE),
            borrowed_tensorflow(placement),
            _graph_flags(datadir, folder) as graph,
        ):
            run_training(folder, parser.parse_keywords(graph | flags), began, from_python=True)
    except OSError as error:
        raise explained(error) from error
    return Rules(folder)


@contextlib.contextmanager
def _graph_flags(graph: Any, folder: Path) -> Iterator[dict[str, Any]]:
    """Yields the flags that name a graph. Rows are stored as `RUN/data/DIGEST.csv` for that."""
    if isinstance(graph, str | os.PathLike):
        yield {"datadir": graph}
        return
    text = io.StringIO()
    csv.writer(text).writerows(_table(graph))
    RuleRun(folder).check_writable()
    path = folder / "data" / f"{hashlib.sha256(text.getvalue().encode()).hexdigest()[:16]}.csv"
    is_new = not path.exists()
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, text.getvalue())
    try:
        yield {"datadir": path, "header": "yes"}
    except InputError:
        if is_new:
            path.unlink()
        raise


def _table(rows: Any) -> list[list[str]]:
    """Returns a header and the rows as text. A missing value is an empty cell."""
    if hasattr(rows, "itertuples"):  # A DataFrame of pandas.
        if not rows.columns.is_unique:
            raise InputError("Several columns have the same name. Rename or drop one.")
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    elif hasattr(rows, "to_dicts"):  # One of Polars, whose iterator gives columns.
        rows = rows.to_dicts()
    rows = list(rows)
    if not rows or any(
        isinstance(row, str | bytes) or not isinstance(row, Iterable) for row in rows
    ):
        raise InputError("Give a DataFrame, dicts, or a list of (head, relation, tail) rows.")
    header: list[Any] = list(ROLES)
    if all(isinstance(row, Mapping) for row in rows):
        keys = list(rows[0])
        header = header if keys == [0, 1, 2] else keys
        rows = [[row.get(key) for key in keys] for row in rows]
    return [list(map(_name, row)) for row in (header, *rows)]


def _name(cell: Any) -> str:
    """Returns a cell as text. pandas turns a column of integers into floats if it has a gap."""
    if isinstance(cell, float | np.floating):
        return "" if np.isnan(cell) else str(cell).removesuffix(".0")
    return "" if cell is None else str(cell)


def _triples(rows: Any, place: str) -> list[list[str]]:
    """Returns each row's head, relation and tail. Named columns may be in any order."""
    header, *table = _table(rows)
    columns = usual_columns(header)
    unnamed = (column for column in itertools.count() if column not in columns)
    order = [next(unnamed) if column is None else column for column in columns]
    for number, row in enumerate(table, 1):
        if len(row) != len(header) or len(row) < 3 or (None in columns and len(row) > 3):
            raise InputError(f"{place}, row {number}: give a head, a relation and a tail.")
    return [[normalize_name(row[column]) for column in order] for row in table]


class Rules:
    """A trained rule model, which answers questions and gives proofs. It needs no TensorFlow."""

    def __init__(
        self,
        run: AnyPath,
        *,
        graph: AnyPath | None = None,
        rules: AnyPath | None = None,
        labels: AnyPath | Mapping[str, str] | None = None,
        **reading: str,
    ) -> None:
        """Loads a `neural-lp` run.

        Args:
            run: The run's folder, or its `model.npz`.
            graph: Apply the rules to these triples instead of the run's own.
            rules: Answer by the rules of this file, an edited `rules.csv` or AnyBURL's.
            labels: The text to show for each id, or a table of those.
            **reading: The flags of `tfrl ask` that say how to read files, such as `encoding` and
                `head_field`. They apply to the files above, and to the graph that `score` reads.
        """
        given = FlagParser("ask", TripleOptions).parse_keywords(reading)
        self._reading = TripleOptions.from_flat(given.values)
        self._model = self._trained = Reasoner.read(Path(run))
        self.run_dir = Path(run) if Path(run).is_dir() else Path(run).parent
        if graph is not None:
            self._model = self._model.on_graph(Path(graph), self._reading)
        if isinstance(labels, str | os.PathLike):
            labels = read_labels(Path(labels), self._reading.files)
        self._labels = {_name(name): str(label) for name, label in (labels or {}).items()}
        self._rule_file = None if rules is None else Path(rules)
        self._prepare()

    @property
    def metrics(self) -> dict[str, float]:
        """The run's test metrics, such as `mrr`, `hits@10` and the baseline's `frequency_mrr`."""
        return RuleResults.read(self.run_dir).metrics

    def ask(
        self, relation: str, *, head: str = "", tail: str = "", top_k: int = 10
    ) -> list[Answer]:
        """Returns the best entities for the end that is left out. Given both, it scores them."""
        relation, head, tail = map(_name, (relation, head, tail))
        if not (head or tail):
            raise InputError("Give a head, a tail, or both.")
        answerer = with_config(self._answerer, AnswerConfig(top_k))
        [(_, answers)] = answerer.answer(
            question(answerer.model, head, relation, tail, "Rules.ask")
        )
        return answers

    def ask_many(self, questions: Iterable[Any], *, top_k: int = 10) -> list[list[Answer]]:
        """Answers (head, relation, tail) rows or a DataFrame, with None or "?" at the open end."""
        answerer, asked = with_config(self._answerer, AnswerConfig(top_k)), []
        for number, row in enumerate(_triples(questions, "Rules.ask_many"), 1):
            head, relation, tail = ("" if name == "?" else name for name in row)
            place = f"Rules.ask_many, row {number}"
            asked.append(question(answerer.model, head, relation, tail, place))
        found = dict(answerer.answer(Questions.concatenate(asked)))
        return [found[number] for number in range(len(asked))]

    def rules(self) -> list[dict[str, Any]]:
        """Returns the rows of the run's `rules.csv`, or of the file that was given as `rules`."""
        if self._rule_file:
            rows = rule_rows(self._rule_file, self._reading.files)
        else:
            rows = rule_rows(self.run_dir / "rules.csv", FileOptions())
        if self._labels:
            rows = labelled_rows(rows, self._shown.notation)
        return [{name: _typed(name, cell) for name, cell in row.items()} for _, row in rows]

    def with_facts(self, facts: Iterable[Any]) -> "Rules":
        """Returns a copy whose graph also has these rows of (head, relation, tail), or a DataFrame.

        The facts may name new entities. Nothing is trained again.
        """
        rows, place = _triples(facts, "Rules.with_facts"), "Rules.with_facts"
        if empty := [number for number, row in enumerate(rows, 1) if not all(row)]:
            raise InputError(f"{place}, row {empty[0]}: a name is missing. Complete the row.")
        model, shown = self._model, self._shown
        columns = [
            [plain[names.ids[name]] if name in names.ids else name for name in column]
            for column, plain, names in zip(
                zip(*rows, strict=True),
                (model.entities, model.relations, model.entities),
                (shown.entities, shown.relations, shown.entities),
                strict=True,
            )
        ]
        extended = copy.copy(self)
        extended._model = model.with_facts(Triples(*columns), place)
        extended._prepare()
        return extended

    def score(self, graph: AnyPath) -> dict[str, float]:
        """Ranks the test triples of another graph, given its other triples, and returns `metrics`.

        `graph` is anything that `--datadir` takes. Triples of the run's own graph are not ranked.
        """
        own = self._model
        if own.is_language:
            raise InputError("To score questions in words, run `tfrl neural-lp --from_model_ckpt`.")
        data = dataset.load(DataConfig(str(graph), self._reading), own.relations)
        if new := data.relations[len(own.relations) :]:
            raise InputError(f"{graph}: the model lacks {new[0]!r}. Remove those triples.")
        trained = self._trained
        stated = dataset.triple_hashes(trained.triples, trained.entities, trained.relations)
        test = without_trained(data, stated, str(graph)).splits["test"]
        if not len(test := test[np.isin(test[:, 1], own.learnt)]):
            raise InputError(f"{graph}: no test triple has a relation that the model has learned.")
        facts = dataset.remove_triples(data.given_edges, data.splits["test"])
        model = dataclasses.replace(own, entities=data.entities, triples=facts)
        rules, questions = self._read_rules(model), data.questions(test)
        ranks = rank(RuleSet(model, rules) if rules else model.scorer, questions, data.known)
        baseline = baseline_metrics(frequency_baseline(data, questions), RankingConfig(), 0)
        return ranks.filtered.metrics(RankingConfig(), 0) | baseline

    def _prepare(self) -> None:
        self._shown = self._model.labelled(self._labels) if self._labels else self._model
        model, rules, config = self._shown, self._read_rules(self._model), AnswerConfig()
        self._answerer = RuleSetAnswerer(model, rules, config) if rules else Answerer(model, config)

    def _read_rules(self, model: Reasoner) -> list[ListedRule]:
        if not self._rule_file:
            return []
        names = model.entities, model.relations, model.topics
        entities, relations, topics = (each.labelled(self._labels) for each in names)
        notation = Notation(topics, relations, entities)
        return read_rules(self._rule_file, notation, self._reading.files)


def _typed(column: str, cell: str) -> Any:
    if column == "estimated":
        return cell.lower() == "true"
    if column not in ("relation", "rule"):
        for kind in (int, float):
            with contextlib.suppress(ValueError):
                return kind(cell)
    return cell
