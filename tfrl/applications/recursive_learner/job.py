"""Training the recursive learner in its run folder, and using its best checkpoint."""

import statistics
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tfrl.applications.recursive_learner.config import COMMAND, RUN_KIND, RunConfig
from tfrl.applications.recursive_learner.expressions import corpus
from tfrl.applications.recursive_learner.languages import pairs_by_split
from tfrl.applications.recursive_learner.networks import Model
from tfrl.applications.recursive_learner.scoring import Score
from tfrl.applications.recursive_learner.tracing import Tracer
from tfrl.applications.recursive_learner.trainer import Trainer
from tfrl.training.checkpoints import by_path
from tfrl.training.solo import Plan, RunDir, absolute, fit

_ROWS_PER_VALIDATION = 4


def train(folder: Path, overrides: Mapping[str, Any], stop: threading.Event) -> dict[str, Any]:
    """Returns the best checkpoint's figures on the test expressions."""
    run = RunDir(folder)
    config = RunConfig.from_flat(absolute({**run.earlier_flags(COMMAND), **overrides}, "data_path"))
    splits = corpus(config, run.split_version(COMMAND))
    training, pairs = config.training, pairs_by_split(config.task.nlang)
    with run.owned(RUN_KIND):
        note = run.data_note(COMMAND, splits["train"], config.data_path or "the generator")
        run.settle(RUN_KIND, config, training.max_episodes)
        model = Model(config.architecture, config.task.nlang, config.seed)
        trainer, every = Trainer(model, splits, config), training.valid_every
        periods = training.max_episodes, -(-every // _ROWS_PER_VALIDATION), every
        figures = fit(run, trainer, Plan(*periods, "accuracy", "--lr"), note, stop)
        (best := run.best()).restore(by_path(model.variables))
        figures |= {"best_step": best.step, "valid_accuracy": best.metadata["score"]}
        held, seen = (trainer.scorer(splits["test"], pairs[name]) for name in ("test", "train"))
        tables = {f"{name}_by_terms": _by_terms(held, name) for name in Score._fields[2:]}
        tables["seen_pairs_by_terms"] = _by_terms(seen, "accuracy")
        cells = {f"{name}/{k}": x for name, table in tables.items() for k, x in table.items()}
        run.write_result(figures | cells)
    scores = [score._asdict() | {"pair": str(score.pair)} for score in dict.fromkeys(held + seen)]
    return {**figures, **tables, "scores": scores}


def _by_terms(scores: Sequence[Score], figure: str) -> dict[str, float]:
    return {
        str(terms): statistics.fmean(getattr(s, figure) for s in scores if s.terms == terms)
        for terms in sorted({score.terms for score in scores})
    }


def tracer(folder: Path) -> Tracer:
    run = RunDir(folder)
    config = RunConfig.from_flat(run.flags(COMMAND))
    model = Model(config.architecture, config.task.nlang)
    run.best().restore(by_path(model.variables))
    return Tracer(model, config.task.nlang)
