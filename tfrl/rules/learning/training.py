"""A run's epochs: train, validate, test and save, resuming where it stopped."""

import logging
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tfrl.errors import Error, Interrupted, explained
from tfrl.files.writing import write_text
from tfrl.rules.data.graph import Floats, Ints
from tfrl.rules.data.sources import SPLITS
from tfrl.rules.learning.epoch import Epoch
from tfrl.rules.learning.model import Controller
from tfrl.rules.learning.provenance import TRAINED
from tfrl.rules.learning.runs import History, Run, history
from tfrl.rules.learning.task import Task
from tfrl.rules.learning.trainer import Trainer
from tfrl.training.checkpoints import Checkpoint, by_path, values
from tfrl.training.loop import MOST_SKIPPED_STEPS, NonFiniteGuard
from tfrl.training.metrics import MetricsWriter, SaveSchedule, progress_bar
from tfrl.training.run_dir import run_flags

_log = logging.getLogger(__name__)

_FEW_STEPS = 100


class Identity(NamedTuple):
    """What each checkpoint says about its weights' meaning, and about what they were trained on."""

    note: dict[str, Any]
    trained: Ints  # Hashes of triples.


def train(
    run: Run,
    task: Task,
    model: Controller,
    resumed: Checkpoint | None,
    identity: Identity,
    stop: threading.Event,
) -> History:
    """Train until the run is finished, and return all its epochs."""
    past = history(resumed)
    if not past.is_finished(task.config.training):
        _Training(run, task, model, resumed, past, identity).finish(stop)
    return past


class _Training:
    """It adds each epoch to `past` once that is saved."""

    def __init__(
        self,
        run: Run,
        task: Task,
        model: Controller,
        resumed: Checkpoint | None,
        past: History,
        identity: Identity,
    ) -> None:
        self._run, self._task, self._model = run, task, model
        self._past, self._identity, self._config = past, identity, task.config.training
        self._trainer = Trainer(model, task.config, task.planner(), task.dataset.hides)
        self._variables = by_path(model.variables) | by_path(self._trainer.optimizer.variables)
        if resumed:
            resumed.restore(self._variables)
            _log.info("Resuming after epoch %d.", resumed.step)
        self._epoch = self._next_epoch()
        self._streak, self._schedule = NonFiniteGuard("--learning_rate"), SaveSchedule()
        self._metrics = MetricsWriter(run.path, run.path / "events", self._epoch.tally.step)

    def finish(self, stop: threading.Event) -> None:
        task, config, past = self._task, self._config, self._past
        size = len(task.dataset.splits["train"])
        _advise(len(task.batches(1)), size, config.batch_size, config.max_epoch)
        share = len(task.dataset.topics) / task.dataset.query_count  # Of a triple, per question.
        done = len(past.epochs) * size + round(len(self._epoch.losses) * share)
        try:
            with progress_bar("training", config.max_epoch * size, "triple", done) as bar:
                while not past.is_finished(config):
                    for questions in self._steps(stop):
                        bar.update(round(questions * share))
                    self._close_epoch()
                    if stop.is_set():
                        raise Interrupted("Stopped.")
        except (Error, OSError) as error:
            raise explained(error, self._standing()) from error

    def _next_epoch(self) -> Epoch:
        step = int(self._past.epochs[-1]["step"]) if self._past.epochs else 0
        data = self._identity.note["data"]
        return Epoch(self._run.unfinished, self._variables, step, self._task.config, data)

    def _steps(self, stop: threading.Event) -> Iterator[int]:
        """The rest of the epoch's, each as its number of questions."""
        epoch, tally, number = self._epoch, self._epoch.tally, len(self._past.epochs) + 1
        batches = self._task.batches(number)
        marks = set(np.linspace(0, len(batches), self._config.print_per_batch + 1).astype(int))
        for losses in self._trainer.epoch(number, batches[tally.batches :]):
            is_finite = epoch.add(losses)
            self._streak.count(tally.step, is_finite, min(MOST_SKIPPED_STEPS, len(batches)))
            if is_finite and tally.batches in marks:
                self._metrics.write(tally.step, {"train/running_loss": float(epoch.losses.mean())})
            is_stopped = stop.is_set()
            if is_finite and (is_stopped or self._schedule.is_due(tally.step)):
                epoch.save()
            if is_stopped:
                raise Interrupted("Stopped.")
            yield len(losses)

    def _close_epoch(self) -> None:
        number, tally = len(self._past.epochs) + 1, self._epoch.tally
        measured, examples = _evaluate(self._task, self._model, self._epoch.losses)
        figures = {"epoch": number, "step": tally.step, "seconds": tally.seconds}
        figures |= {"skipped_steps": tally.skipped_steps} | measured
        self._metrics.write(tally.step, figures)
        note = self._identity.note | {"history": [*self._past.epochs, figures]}
        arrays = values(self._variables) | {TRAINED: self._identity.trained}
        self._run.save(Checkpoint(number, arrays, note), examples)
        self._past.epochs.append(figures)
        self._epoch = self._next_epoch()
        write_text(self._run.path / "log.txt", self._past.log())
        _log.info(
            "Epoch %d: loss %.3f; validation loss %.3f, MRR %.4f.",
            number,
            *(measured[name] for name in ("train/loss", "valid/loss", "valid/mrr")),
        )

    def _standing(self) -> str:
        epochs, batches = len(self._past.epochs), self._epoch.saved
        if not epochs and not batches:
            return "The run has no checkpoint yet."
        kept = f"Batch {batches} of epoch {epochs + 1}" if batches else f"Epoch {epochs}"
        return f"{kept} is saved; the same command with {run_flags(self._run.path)} goes on."


def _evaluate(
    task: Task, model: Controller, losses: Floats
) -> tuple[dict[str, float], dict[str, Floats]]:
    """The epoch's figures, and its losses and in-top shares per question."""
    config, attention = task.config, model.attention()
    figures, examples = {}, {}
    for split in SPLITS:
        standings = task.evaluate(split, attention)
        raw, filtered = (r.settled(config.ranking, config.data.seed) for r in standings[1:])
        held_out = -np.log(np.maximum(standings.scores, config.model.scores.thr))
        examples[f"{split}/loss"] = losses if split == "train" else held_out
        examples[f"{split}/in_top"] = raw.hits(config.ranking.top_k)
        figures[f"{split}/mrr"] = float(filtered.reciprocal().mean())
    return figures | {name: float(array.mean()) for name, array in examples.items()}, examples


def _advise(batches: int, triples: int, batch_size: int, epochs: int) -> None:
    if batches > (whole := -(-triples // batch_size)):
        _log.info("To stay within --step_memory, %d batches are split into %d.", whole, batches)
    if batches * epochs < _FEW_STEPS:
        advice = "For more, lower --batch_size or raise --max_epoch, as --config=small does."
        _log.warning("At most %d steps are few. %s", batches * epochs, advice)
