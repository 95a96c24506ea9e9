"""The eval job that a trainer starts beside itself, as that trainer sees it."""

import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from tfrl.errors import Interrupted
from tfrl.run.children import Process, child, failure, kept_alive
from tfrl.run.folder import wait_until_unlocked
from tfrl.summarizer.evaluation.best import BestModels
from tfrl.summarizer.runs import Run

_GRACE_SECONDS = 3  # It has nothing to save, and scoring a checkpoint may take minutes.
_POLL_SECONDS = 0.1


class Evaluator:
    def __init__(self, run: Run, status: "concurrent.futures.Future[int]") -> None:
        self._run = run
        self._status = status

    def check(self) -> None:
        """Raise if the job has failed."""
        if self._status.done() and (status := self._status.result()):
            raise failure(status, "The eval job failed")

    def wait_for_score(self, step: int, stop: threading.Event) -> None:
        """Return once the job has dealt with that checkpoint or has ended, or `stop` is set."""
        while saved_at := self._run.checkpoints.saved_at(step):
            has_tried = BestModels(self._run.eval_folder).has_tried(step, saved_at)
            if has_tried or self._status.done() or stop.wait(_POLL_SECONDS):
                return

    def wait_for_end(self, stop: threading.Event) -> None:
        while not self._status.done():
            if stop.wait(_POLL_SECONDS):
                raise Interrupted("Stopped before the last checkpoint was evaluated.")
        if status := self._status.result():
            raise failure(status, "Training is done and saved, but the eval job failed")


@contextlib.contextmanager
def started_evaluator(run: Run, flags: Mapping[str, Any]) -> Iterator[Evaluator]:
    """Run `tfrl eval` with these flags, and start it again if it is killed."""
    with kept_alive("The eval job", functools.partial(_process, run, flags)) as status:
        yield Evaluator(run, status)


@contextlib.contextmanager
def _process(run: Run, flags: Mapping[str, Any]) -> Iterator[Process]:
    wait_until_unlocked(run.eval_folder, _GRACE_SECONDS + 1)  # A killed trainer's may be ending.
    with child("eval", flags, grace=_GRACE_SECONDS) as process:
        yield process
