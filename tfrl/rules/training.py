"""A run's epochs: train, validate, test and save, resuming where it stopped."""

import contextlib
import logging
import threading
import time
from typing import Any

import numpy as np

from tfrl.errors import Interrupted
from tfrl.files.atomic import write_text
from tfrl.rules.dataset import SPLITS
from tfrl.rules.graph import Floats
from tfrl.rules.model import Controller
from tfrl.rules.runs import History, Run, history
from tfrl.rules.task import Task
from tfrl.rules.trainer import Trainer
from tfrl.run.checkpoints import Checkpoint, by_path, values
from tfrl.run.metrics import MetricsWriter
from tfrl.run.progress import progress_bar

_log = logging.getLogger(__name__)

_FEW_STEPS = 100


def train(
    run: Run,
    task: Task,
    model: Controller,
    resumed: Checkpoint | None,
    identity: dict[str, Any],
    stop: threading.Event,
) -> History:
    """`identity` goes into each checkpoint's note."""
    past, config = history(resumed), task.config.training
    if past.is_finished(config):
        return past
    trainer = Trainer(model, task.config, task.planner(), task.dataset.hides)
    variables = by_path(model.variables) | by_path(trainer.optimizer.variables)
    if resumed:
        resumed.restore(variables)
        _log.info("Resuming after epoch %d.", resumed.step)
    step = int(past.epochs[-1]["step"]) if past.epochs else 0
    size = len(task.dataset.splits["train"])
    _advise(len(task.batches(1)), size, config.batch_size, config.max_epoch)
    metrics = MetricsWriter(run.path, run.path / "events", step)
    bar = progress_bar("training", config.max_epoch * size, "triple", len(past.epochs) * size)
    with contextlib.closing(metrics), bar:
        while not past.is_finished(config):
            epoch, began, losses = len(past.epochs) + 1, time.perf_counter(), []
            batches = task.batches(epoch)
            marks = set(np.linspace(0, len(batches), config.print_per_batch + 1).astype(int))
            for batch in trainer.epoch(epoch, batches):
                losses.append(batch)
                step += 1
                bar.update(len(batch) * len(task.dataset.topics) // task.dataset.query_count)
                if len(losses) in marks:
                    running = float(np.concatenate(losses).mean())
                    metrics.write(step, {"train/running_loss": running})
                    bar.set_postfix_str(f"epoch {epoch}, loss {running:.3f}", refresh=False)
                _check(stop, epoch - 1)
            figures = {"epoch": epoch, "step": step, "seconds": time.perf_counter() - began}
            measured, examples = _evaluate(task, model, np.concatenate(losses))
            past.epochs.append(figures | measured)
            metrics.write(step, past.epochs[-1])
            note = identity | {"history": past.epochs}
            run.save(Checkpoint(epoch, values(variables), note), examples)
            write_text(run.path / "log.txt", past.log())
            _log.info(
                "Epoch %d: loss %.3f; validation loss %.3f, MRR %.4f.",
                epoch,
                *(measured[name] for name in ("train/loss", "valid/loss", "valid/mrr")),
            )
    return past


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
        _log.warning("At most %d steps are few. Try --config=small.", batches * epochs)


def _check(stop: threading.Event, saved: int) -> None:
    if stop.is_set():
        kept = f"Epoch {saved} is saved" if saved else "No epoch was finished"
        raise Interrupted(f"Stopped. {kept}; the same command and --exp_name go on from there.")
