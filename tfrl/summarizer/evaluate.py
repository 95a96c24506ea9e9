"""The eval job: follow a run's checkpoints, score each, and keep the best."""

import contextlib
import itertools
import logging
import math
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

from tfrl.errors import Error, InputError, Interrupted
from tfrl.files.guards import check_links, is_locked, locked
from tfrl.summarizer.best_checkpoints import BestModels
from tfrl.summarizer.config import EvalJob
from tfrl.summarizer.networks import WEIGHTS
from tfrl.summarizer.run import SummarizerRun, config_of
from tfrl.summarizer.validation import Validation
from tfrl.text.dataset import Dataset
from tfrl.training.checkpoints import Checkpoint, CheckpointManager, Unreadable
from tfrl.training.metrics import MetricsWriter

_log = logging.getLogger(__name__)

_SHOWN = ("loss", "rougeL", "reward", "policy_loss", "mean_q", "full_rougeL", "partial_rougeL")
_POLL_SECONDS = 0.2
_START_SECONDS = 5  # For a trainer that was started at the same moment to take its lock.


def evaluate(job: EvalJob, overrides: Mapping[str, Any], stop: threading.Event) -> dict[str, Any]:
    """Returns the last scored step and its figures, and the best step."""
    run = SummarizerRun(job.location.path)
    check_links(run.path)
    if job.data.data_path:
        Dataset(job.data.data_path, job.data.reading)  # A wrong path should show before the wait.
    trainer = _TrainerWatch(run, job, stop)
    while not run.checkpoints.steps():
        if trainer.is_over(said_last=False):
            raise run.no_checkpoint()
        trainer.pause()

    validation = Validation(run, job, overrides)
    with contextlib.closing(validation), contextlib.ExitStack() as stack:
        if _take_charge(stack, run, job, validation, trainer):
            return _keep_best(run, job, validation, trainer)
        return _only_score(run, validation, trainer)


def _take_charge(
    stack: contextlib.ExitStack,
    run: SummarizerRun,
    job: EvalJob,
    validation: Validation,
    trainer: "_TrainerWatch",
) -> bool:
    """Lock the best checkpoints for this job, and return True.

    Return False if the job may only print scores: the best are chosen on other data or settings,
    or it has --once and another job holds the lock.
    """
    is_runs_own, has_waited = validation.is_runs_own, False
    # A default run starts its own eval job, which chooses the best by the run's own settings.
    has_own_job = "eval" in run.provenance.automatic
    while True:
        best = BestModels(run.eval_folder)
        if best.steps:
            is_other = best.eval_fingerprint != validation.eval_fingerprint
        else:
            is_other = has_own_job and not is_runs_own
        has_trained_on = max(run.checkpoints.steps(), default=0) > best.last_step
        may_rerank = job.rerank or (is_runs_own and has_trained_on)
        if has_waited and not is_locked(run.checkpoints.folder) and best.steps:
            may_rerank = False  # Training is over, and the other job's choice stands.
        if is_other and not may_rerank:
            _log.info(
                "The best checkpoints are chosen on other data or settings, and stay as they are."
                " Add --rerank to choose them by these scores."
            )
            return False
        with contextlib.suppress(InputError):
            stack.enter_context(locked(run.eval_folder, "eval job"))
            return True
        if job.once:
            _log.info("Another eval job is keeping the best checkpoints, so this one only scores.")
            return False
        if not has_waited:
            _log.info("Another eval job is keeping the best checkpoints. This one waits for it.")
        has_waited = True
        trainer.pause()


def _keep_best(
    run: SummarizerRun, job: EvalJob, validation: Validation, trainer: "_TrainerWatch"
) -> dict[str, Any]:
    best, metric = BestModels(run.eval_folder), validation.config.evaluation.metric
    if "reward" in (metric, best.metric) and not validation.reward:
        raise InputError(f"{run.path} keeps its best by its reward. Give --reward_function.")
    scored = best.last_step if best.last_step >= 0 else None
    metrics = MetricsWriter(run.eval_folder, run.eval_folder, scored)
    _score_kept(best, validation)
    best.keep_by(metric)
    for step, checkpoint in _follow(run.checkpoints, best.last_step, trainer):
        # A checkpoint that "follows" a scheduled one was saved only so that training can resume.
        if checkpoint and "follows" in checkpoint.metadata:
            if job.once and best.steps:
                shown_alone = step, described(validation.score(checkpoint))
                _log.info("Step %d: %s. It is off the run's schedule, so not ranked.", *shown_alone)
            continue
        if not checkpoint or not (figures := _finite_score(validation, checkpoint)):
            best.pass_over(step, run.checkpoints.saved_at(step))
            continue
        metrics.write(step, figures)
        best.offer(checkpoint, config_of(checkpoint).objective_name, figures)
        shown = step, described(figures), metric, best.ranking(metric)[0]
        _log.info("Step %d: %s. Best by %s: step %d.", *shown)
    if best.last_step < 0:  # There may still be one that is off the schedule.
        return _only_score(run, validation, trainer)
    return {"step": best.last_step, **best.last_figures, "best_step": best.ranking(metric)[0]}


def _only_score(
    run: SummarizerRun, validation: Validation, trainer: "_TrainerWatch"
) -> dict[str, Any]:
    """Score the best checkpoints and the trainer's, and write nothing."""
    best, scores = BestModels(run.eval_folder), {}
    latest = (checkpoint for _, checkpoint in _follow(run.checkpoints, -1, trainer) if checkpoint)
    for checkpoint in itertools.chain(_readable(best.keeper, best.steps), latest):
        if checkpoint.step not in scores and (figures := _finite_score(validation, checkpoint)):
            scores[checkpoint.step] = figures
            _log.info("Step %d: %s.", checkpoint.step, described(figures))
    if not scores:
        raise Error(f"No checkpoint of {run.path} could be scored; the warnings above say why.")
    step, best_step = max(scores), next(iter(best.ranking()), max(scores))
    return {"step": step, **scores[step], "best_step": best_step, "scores": scores}


def _finite_score(validation: Validation, checkpoint: Checkpoint) -> dict[str, float] | None:
    figures = validation.score(checkpoint)
    if math.isfinite(figures["loss"]):
        return figures
    _log.warning("Step %d is passed over: its loss is not finite.", checkpoint.step)
    return None


def _score_kept(best: BestModels, validation: Validation) -> None:
    objective, scores = best.objective, {}
    for checkpoint in _readable(best.keeper, best.unscored(validation.eval_fingerprint)[::-1]):
        objective = objective or config_of(checkpoint).objective_name
        if config_of(checkpoint).objective_name == objective:
            scores[checkpoint.step] = validation.score(checkpoint)
    best.take_up(validation.eval_fingerprint, objective, scores)


def described(figures: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {figures[name]:.3f}" for name in _SHOWN if name in figures)


class _TrainerWatch:
    """Tells from the trainer's lock whether more checkpoints may come."""

    def __init__(self, run: SummarizerRun, job: EvalJob, stop: threading.Event) -> None:
        self._folder = run.checkpoints.folder
        self._job = job
        self._stop = stop
        self._seen = False
        self._absent_since = time.monotonic()

    def is_over(self, said_last: bool) -> bool:
        """`said_last`: the trainer saved its newest checkpoint on its way out."""
        if self._job.once:
            return True
        if is_locked(self._folder):
            self._seen, self._absent_since = True, time.monotonic()
            return False
        patience = self._job.wait_seconds
        if said_last:
            patience = 0 if self._seen else min(patience, _START_SECONDS)
        return time.monotonic() - self._absent_since >= patience

    def pause(self, seconds: float = _POLL_SECONDS) -> None:
        if self._stop.wait(seconds):
            raise Interrupted("The eval job stopped. Started again, it goes on where it was.")


def _follow(
    keeper: CheckpointManager, after: int, trainer: _TrainerWatch
) -> Iterator[tuple[int, Checkpoint | None]]:
    """Yield each step beyond `after` with its checkpoint, in order, until the trainer is over.

    A checkpoint that cannot be read is yielded as None.
    """
    newest = next(_readable(keeper, keeper.steps()[::-1], only=()), None)
    said_last = newest is not None and newest.metadata["last"]
    unreadable: dict[int, float] = {}  # One that is written again gets another try.
    while True:
        # Asked before listing, so that a checkpoint saved in between is not missed.
        over = trainer.is_over(said_last)
        times = {step: keeper.saved_at(step) for step in keeper.steps() if step > after}
        pending = [step for step, saved in times.items() if unreadable.get(step) != saved]
        for step in pending if over else pending[:1]:
            trainer.pause(0)
            if checkpoint := next(_readable(keeper, [step]), None):
                after, said_last = step, checkpoint.metadata["last"]
            else:
                unreadable[step] = times[step]
            yield step, checkpoint
        if over:
            return
        if not pending:
            trainer.pause()


def _readable(
    keeper: CheckpointManager, steps: list[int], only: tuple[str, ...] = WEIGHTS
) -> Iterator[Checkpoint]:
    for step in steps:
        try:
            yield keeper.read(step, only)
        except Unreadable as error:
            _log.warning("%s. It is passed over.", error)
