"""The eval job: it follows a run's checkpoints, scores each, and keeps the best.

`run_eval_job` is the job itself. A trainer runs it as an `EvalProcess` or an `EvalThread`.
"""

import concurrent.futures
import contextlib
import functools
import itertools
import logging
import math
import queue
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from tfrl.errors import Error, InputError, Interrupted
from tfrl.files.guards import check_links, is_locked, locked, wait_until_unlocked
from tfrl.summarizer import networks
from tfrl.summarizer.best_checkpoints import LIMITS, Scores
from tfrl.summarizer.jobs import EvalJob
from tfrl.summarizer.reward_functions import Function
from tfrl.summarizer.rewards import load_reward
from tfrl.summarizer.run import SummarizerRun, config_of
from tfrl.summarizer.validation import Validation
from tfrl.training.checkpoints import Checkpoint, CheckpointManager, Unreadable
from tfrl.training.devices import CPU
from tfrl.training.metrics import MetricsWriter
from tfrl.training.processes import Process, child, failure, interruptible, kept_alive

_log = logging.getLogger(__name__)

_SHOWN = (
    "loss",
    "rougeL",
    "rouge_drop",
    "reward",
    "kl",
    "policy_loss",
    "mean_q",
    "full_rougeL",
    "partial_rougeL",
)
_POLL_SECONDS = 0.1
_START_SECONDS = 5  # For a trainer that was started at the same moment to take its lock.
_GRACE_SECONDS = 3  # The job has nothing to save, and scoring a checkpoint may take minutes.


class TrainerWatch:
    """Tells from the trainer's lock whether more checkpoints may come."""

    def __init__(self, run: SummarizerRun, job: EvalJob, stop: threading.Event) -> None:
        self._run, self._job, self._stop = run, job, stop
        self._was_seen = False
        self._absent_since = time.monotonic()

    def wait_for_first_checkpoint(self) -> None:
        check_links(self._run.path)
        while not self._run.checkpoints.steps():
            if self.is_over(saved_last=False):
                raise self._run.no_checkpoint()
            self.pause()

    def is_over(self, saved_last: bool) -> bool:
        """Tells whether to stop waiting. `saved_last` is the newest checkpoint's `last` mark."""
        if self._job.once:
            return True
        if is_locked(self._run.lock_folder):
            self._was_seen, self._absent_since = True, time.monotonic()
            return False
        patience = self._job.wait_seconds
        if saved_last:
            patience = 0 if self._was_seen else min(patience, _START_SECONDS)
        return time.monotonic() - self._absent_since >= patience

    def pause(self, seconds: float = _POLL_SECONDS) -> None:
        """Waits a moment, and raises `Interrupted` if the job has been asked to stop."""
        if self._stop.wait(seconds):
            raise Interrupted("The eval job stopped. Started again, it goes on where it was.")


def run_eval_job(
    job: EvalJob,
    given: Mapping[str, Any],
    stop: threading.Event,
    functions: Mapping[str, Function] | None = None,
) -> dict[str, Any]:
    """Does what `tfrl eval` does. `given` are its flags, and `functions` any rewards they name."""
    run = SummarizerRun(job.location.path)
    trainer = TrainerWatch(run, job, stop)
    trainer.wait_for_first_checkpoint()
    config = run.config_with(given)
    reward = load_reward(config.objective.reward, given.get("reward_function"), functions)
    validation = Validation(run, job, config, reward, bool(given.get("partial_data_path")))
    with contextlib.closing(validation):
        return evaluate(run, job, validation, trainer)


def evaluate(
    run: SummarizerRun, job: EvalJob, validation: Validation, trainer: TrainerWatch
) -> dict[str, Any]:
    """Scores checkpoints until training ends. Returns the last one's scores, and the best step."""
    has_waited = False
    while _may_rank(run, job, validation, has_waited):
        with contextlib.ExitStack() as lock:
            try:
                lock.enter_context(locked(run.eval_folder, "eval job"))
            except InputError:
                pass
            else:
                return _keep_best(run, job, validation, trainer)
        if job.once:
            _log.info("Another eval job is keeping the best checkpoints, so this one only scores.")
            break
        if not has_waited:
            _log.info("Another eval job is keeping the best checkpoints. This one waits for it.")
        has_waited = True
        trainer.pause()
    return _only_score(run, validation, trainer)


def describe(scores: Mapping[str, float]) -> str:
    """Returns the main scores as one line."""
    return ", ".join(f"{name} {scores[name]:.3f}" for name in _SHOWN if name in scores)


def _may_rank(run: SummarizerRun, job: EvalJob, validation: Validation, has_waited: bool) -> bool:
    """Tells whether this job may change the best checkpoints, or must only print scores."""
    best = run.ranked()
    if best.steps:
        is_other_data = best.state.eval_fingerprint != validation.fingerprint
    else:  # A default run starts its own eval job, which ranks by the run's own settings.
        is_other_data = "eval" in run.provenance.automatic and not validation.is_runs_own
    has_trained_on = max(run.checkpoints.steps(), default=0) > best.state.last_step
    may_rerank = job.rerank or (validation.is_runs_own and has_trained_on)
    if has_waited and best.steps and not is_locked(run.lock_folder):
        may_rerank = False  # Training is over, and the other job's choice stands.
    if is_other_data and not may_rerank:
        _log.info(
            "The best checkpoints were chosen with other data or settings, so they are not"
            " changed. Add --rerank to choose them by these scores."
        )
        return False
    return True


def _keep_best(
    run: SummarizerRun, job: EvalJob, validation: Validation, trainer: TrainerWatch
) -> dict[str, Any]:
    best, metric = run.ranked(), validation.config.evaluation.metric
    if "reward" in (metric, best.deciding_metric) and not validation.reward:
        raise InputError(
            f"{run.path} ranks its checkpoints by your own reward. Give --reward_function, so that"
            " it can be computed."
        )
    last_scored = best.state.last_step if best.state.last_step >= 0 else None
    writer = MetricsWriter(run.eval_folder, run.eval_folder, last_scored)

    objective, kept_scores = best.state.objective, {}
    for checkpoint in _readable(best.checkpoints, best.unscored(validation.fingerprint)[::-1]):
        objective = objective or config_of(checkpoint).objective_name
        if config_of(checkpoint).objective_name == objective:
            kept_scores[checkpoint.step] = validation.score(checkpoint)
    best.rescore(validation.fingerprint, objective, kept_scores)
    best.rank_by(metric)
    if best.deciding_metric != metric:
        _log.warning(
            "Other commands will load the best checkpoint by %s, not by %s, because this run has"
            " been ranked by both.",
            best.deciding_metric,
            metric,
        )

    for step, latest in _follow(run.checkpoints, best.state.last_step, trainer):
        # A checkpoint that "follows" a scheduled one was saved only so that training can resume.
        if latest and "follows" in latest.metadata:
            if job.once and best.steps:
                line = describe(validation.score(latest))
                _log.info(
                    "Step %d: %s. This checkpoint was saved only for resuming, so it is not"
                    " ranked.",
                    step,
                    line,
                )
        elif latest and (scores := _finite_scores(validation, latest)):
            writer.write(step, scores)
            best.offer(latest, config_of(latest).objective_name, scores)
            best_step = best.ranking(metric)[0]
            for flag in (flag for name, flag in LIMITS.items() if scores.get(name)):
                _log.info("Step %d is beyond --%s, so it ranks low.", step, flag)
            _log.info(
                "Step %d: %s. Best by %s: step %d.", step, describe(scores), metric, best_step
            )
        else:
            best.pass_over(step, run.checkpoints.saved_at(step))
    if best.state.last_step < 0:  # There may still be one that is off the schedule.
        return _only_score(run, validation, trainer)
    state = best.state
    best.warn_if_beyond_limits(best.ranking(metric)[0])
    return {"step": state.last_step, **state.last_scores, "best_step": best.ranking(metric)[0]}


def _only_score(
    run: SummarizerRun, validation: Validation, trainer: TrainerWatch
) -> dict[str, Any]:
    """Scores the best checkpoints and the trainer's, and writes nothing."""
    best, by_step = run.ranked(), {}
    latest = (checkpoint for _, checkpoint in _follow(run.checkpoints, -1, trainer) if checkpoint)
    for checkpoint in itertools.chain(_readable(best.checkpoints, best.steps), latest):
        if checkpoint.step not in by_step and (scores := _finite_scores(validation, checkpoint)):
            by_step[checkpoint.step] = scores
            _log.info("Step %d: %s.", checkpoint.step, describe(scores))
    if not by_step:
        raise Error(f"No checkpoint of {run.path} could be scored; the warnings above say why.")
    step = max(by_step)
    best_step = next(iter(best.ranking()), step)
    return {"step": step, **by_step[step], "best_step": best_step, "scores": by_step}


def _finite_scores(validation: Validation, checkpoint: Checkpoint) -> Scores | None:
    scores = validation.score(checkpoint)
    if math.isfinite(scores.get("loss", 0.0)):
        return scores
    _log.warning("Step %d is not ranked, because its loss is not finite.", checkpoint.step)
    return None


def _follow(
    checkpoints: CheckpointManager, after: int, trainer: TrainerWatch
) -> Iterator[tuple[int, Checkpoint | None]]:
    """Yields each step beyond `after` with its checkpoint, in order, until the trainer is over.

    A checkpoint that cannot be read is yielded as None.
    """
    newest = next(_readable(checkpoints, checkpoints.steps()[::-1], only=()), None)
    saved_last = newest is not None and newest.metadata["last"]
    unreadable: dict[int, float] = {}  # One that is written again gets another try.
    while True:
        # This is asked before the listing, so that a checkpoint saved in between is not missed.
        is_over = trainer.is_over(saved_last)
        times = {step: checkpoints.saved_at(step) for step in checkpoints.steps() if step > after}
        pending = [step for step, saved_at in times.items() if unreadable.get(step) != saved_at]
        for step in pending if is_over else pending[:1]:
            trainer.pause(0)
            if checkpoint := next(_readable(checkpoints, [step]), None):
                after, saved_last = step, checkpoint.metadata["last"]
            else:
                unreadable[step] = times[step]
            yield step, checkpoint
        if is_over:
            return
        if not pending:
            trainer.pause()


def _readable(
    checkpoints: CheckpointManager, steps: list[int], only: tuple[str, ...] | None = None
) -> Iterator[Checkpoint]:
    """Yields those that can be read, with their weights, or `only` the arrays of these prefixes."""
    for step in steps:
        try:
            yield checkpoints.read(step, networks.WEIGHTS if only is None else only)
        except Unreadable as error:
            _log.warning("%s. It is passed over.", error)


class EvalProcess:
    """`tfrl eval` as a child process of the trainer. It is started again if it is killed."""

    def __init__(self, run: SummarizerRun, status: "concurrent.futures.Future[int]") -> None:
        self._run = run
        self._status = status

    @staticmethod
    @contextlib.contextmanager
    def started(run: SummarizerRun, flags: Mapping[str, Any]) -> Iterator["EvalProcess"]:
        @contextlib.contextmanager
        def process() -> Iterator[Process]:
            # The job of a trainer that was killed may still be ending.
            wait_until_unlocked(run.eval_folder, _GRACE_SECONDS + 1)
            with child("eval", flags, grace=_GRACE_SECONDS) as started:
                yield started

        with kept_alive("The eval job", process) as status:
            yield EvalProcess(run, status)

    def check(self) -> None:
        """Raises if the job has failed."""
        if self._status.done() and (status := self._status.result()):
            raise failure(status, "The eval job failed")

    def wait_for_score(self, step: int, stop: threading.Event) -> None:
        """Returns once the job has dealt with that checkpoint, or has ended."""
        while saved_at := self._run.checkpoints.saved_at(step):
            if self._run.ranked().has_tried(step, saved_at) or self._status.done():
                return
            if self._pause(stop):
                raise Interrupted("Stopped.")

    def wait_for_end(self, stop: threading.Event) -> None:
        while not self._status.done():
            if self._pause(stop):
                raise Interrupted("Stopped before the last checkpoint was evaluated.")
        if status := self._status.result():
            raise failure(status, "Training is done and saved, but the eval job failed")

    def _pause(self, stop: threading.Event) -> bool:
        """Waits a moment, and tells whether the trainer has been asked to stop."""
        return stop.wait(_POLL_SECONDS)


class EvalThread(EvalProcess):
    """The eval job as a thread of the trainer, for reward functions that no child could import.

    The trainer's own thread makes the calls, between its steps and while it waits. A function may
    therefore set alarms, or hold a connection that belongs to that thread.
    """

    def __init__(
        self, run: SummarizerRun, flags: Mapping[str, Any], functions: Mapping[str, Function]
    ) -> None:
        super().__init__(run, concurrent.futures.Future())
        self._calls: queue.SimpleQueue[tuple[Function, concurrent.futures.Future[Any]]]
        self._calls, self._leaving = queue.SimpleQueue(), threading.Event()
        delegated = {name: self._delegated(function) for name, function in functions.items()}
        has_gpu = flags["gpu_num"] != CPU and tf.config.get_visible_devices("GPU")
        arguments = flags, delegated, f"GPU:{flags['gpu_num']}" if has_gpu else "CPU:0"
        self._thread = threading.Thread(target=self._evaluate, args=arguments, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Ends the job, which notices before its next batch is scored."""
        self._leaving.set()
        self._thread.join()

    def check(self) -> None:
        self._make_call(wait_seconds=0)
        super().check()

    def _pause(self, stop: threading.Event) -> bool:
        self._make_call(_POLL_SECONDS)
        return stop.is_set()

    def _evaluate(
        self, flags: Mapping[str, Any], functions: Mapping[str, Function], device: str
    ) -> None:
        try:
            with tf.device(device):
                run_eval_job(EvalJob.from_flat(flags), flags, self._leaving, functions)
            self._status.set_result(0)
        except Error as error:
            self._status.set_exception(error)
        except BaseException as error:  # After an `Error`, training saves.
            failed = Error(f"The eval job failed: {error!r}.")
            failed.__cause__ = error
            self._status.set_exception(failed)

    def _delegated(self, function: Function) -> Function:
        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            result: concurrent.futures.Future[Any] = concurrent.futures.Future()
            self._calls.put((functools.partial(function, *arguments, **keywords), result))
            while not self._leaving.is_set():
                if concurrent.futures.wait([result], _POLL_SECONDS).done:
                    return result.result()
            raise Interrupted("Stopped.")

        return call

    def _make_call(self, wait_seconds: float) -> None:
        try:
            call, result = self._calls.get(timeout=wait_seconds)
        except queue.Empty:
            return
        with interruptible("the eval job's reward"):
            try:
                result.set_result(call())
            except Exception as error:
                result.set_exception(error)
