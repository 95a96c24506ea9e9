"""Worker processes for work that holds the interpreter's lock. They do not outlive their parent."""

import concurrent.futures
import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from tfrl.errors import Error
from tfrl.settings import setting

Result = TypeVar("Result")
Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]  # Like the built-in one.
# A terminal sends these to every process, but it is for the parent to stop at a safe point.
_STOPS = signal.SIGINT, signal.SIGHUP


def processes_setting() -> Any:
    return setting(0, "Worker processes; 0 is one per core, and 1 needs none.", at_least=0)


@contextlib.contextmanager
def workers(count: int) -> Iterator[Map]:
    """A `map` that any thread may call. Its functions' modules should not import TensorFlow."""
    if (count := count or len(os.sched_getaffinity(0))) == 1:
        yield map
        return
    context = multiprocessing.get_context("spawn")  # Forking is unsafe once threads run.
    pool = concurrent.futures.ProcessPoolExecutor(count, context, _follow_parent)

    def mapped(function: Callable[[Any], Result], items: Iterable[Any]) -> Iterator[Result]:
        try:
            before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)  # New workers inherit this.
            try:
                results = pool.map(function, items)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, before)
            yield from results
        except concurrent.futures.BrokenExecutor:
            raise Error("A worker process died. If memory ran out, lower --processes.") from None

    try:
        yield mapped
    finally:
        pool.shutdown(cancel_futures=True)


def _follow_parent() -> None:
    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, name="lifeline", daemon=True).start()
