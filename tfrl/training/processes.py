"""Signals and child processes.

A signal is a request to stop at the next safe point. No child, whether it runs a tfrl command or
work that holds the interpreter's lock, outlives its parent.
"""

import collections
import concurrent.futures
import contextlib
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any, TypeVar

from tfrl.errors import Error, InputError, Interrupted
from tfrl.settings import setting

_log = logging.getLogger(__name__)

_GRACE_SECONDS = 2  # How long a user's function may go on after a request to stop.
_in_users_code = threading.Event()


class _Abandon(BaseException):
    """Not an `Exception`, so that the user's own handlers let it through."""


@contextlib.contextmanager
def stop_requests(passes_on: bool = False) -> Iterator[threading.Event]:
    """Yields an event that Ctrl-C, SIGTERM or a closed terminal sets. A second Ctrl-C interrupts.

    With `passes_on`, the program's own handler gets the signal once the block has ended.
    """
    stop = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield stop
        return

    received: list[int] = []
    over, main_thread = threading.Event(), threading.get_ident()

    def request() -> None:
        stop.set()
        while not over.wait(_GRACE_SECONDS):
            if _in_users_code.is_set():
                signal.pthread_kill(main_thread, signal.SIGTERM)

    def handle(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if not stop.is_set():
            # The interrupted code may hold the event's lock, so it is set from another thread.
            threading.Thread(target=request, daemon=True).start()
        elif _in_users_code.is_set():
            raise _Abandon
        elif number == signal.SIGINT:
            raise KeyboardInterrupt

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under `nohup`.
        numbers.append(signal.SIGHUP)
    previous = [signal.signal(number, handle) for number in numbers]
    try:
        yield stop
    finally:
        over.set()
        for number, handler in zip(numbers, previous, strict=True):
            signal.signal(number, handler)
        if passes_on and received:
            signal.raise_signal(received[0])


@contextlib.contextmanager
def interruptible(name: str) -> Iterator[None]:
    """Runs a user's code that may hang. Soon after a request to stop, it raises `Interrupted`.

    The code stays on the main thread, since it may set alarms of its own.
    """
    if threading.current_thread() is not threading.main_thread():  # It gets no signals.
        yield
        return
    try:
        _in_users_code.set()
        yield
    except _Abandon:
        raise Interrupted(f"Stopped while {name} was still running.") from None
    finally:
        _in_users_code.clear()


Process = subprocess.Popen[str]
_LIFELINE = "TFRL_LIFELINE_GRACE"  # If it is set, standard input closes when the parent dies.
_POLL_SECONDS = 0.1
_MOST_DEATHS, _HOUR = 12, 3600


@contextlib.contextmanager
def child(
    command: str,
    flags: Mapping[str, Any],
    stdout: int = subprocess.DEVNULL,
    stderr: int | None = None,
    grace: int = 60,
) -> Iterator[Process]:
    """Runs `tfrl COMMAND`. When the block ends, it gets SIGTERM, and `grace` seconds to stop.

    It has a process group of its own, so Ctrl-C reaches only the parent, which stops its children
    in order.
    """
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "tfrl", command, *(f"--{k}={v}" for k, v in flags.items())],
        stdin=subprocess.PIPE,
        stdout=stdout,
        stderr=stderr,
        env={**os.environ, _LIFELINE: str(grace)},
        start_new_session=True,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(grace)
            except subprocess.TimeoutExpired:
                process.kill()


@contextlib.contextmanager
def kept_alive(
    name: str, start: Callable[[], contextlib.AbstractContextManager[Process]]
) -> Iterator["concurrent.futures.Future[int]"]:
    """Starts a child again whenever it is killed, and yields the future of its last exit status."""
    leaving = threading.Event()

    def keep() -> int:
        deaths: collections.deque[float] = collections.deque(maxlen=_MOST_DEATHS)
        while True:
            with start() as process:
                while process.poll() is None and not leaving.wait(_POLL_SECONDS):
                    pass
            deaths.append(time.monotonic())
            keeps_dying = len(deaths) == _MOST_DEATHS and deaths[-1] - deaths[0] < _HOUR
            if leaving.is_set() or process.returncode >= 0 or keeps_dying:
                break
            _log.warning(
                "%s was killed by signal %d, and is being restarted.", name, -process.returncode
            )
        return process.returncode

    with concurrent.futures.ThreadPoolExecutor(1, name) as thread:
        try:
            yield thread.submit(keep)
        finally:
            leaving.set()


def failure(status: int, what: str) -> Error:
    """Returns the error for a child's exit status. Its bad input is its parent's too."""
    kind = InputError if status == InputError.exit_status else Error
    return kind(f"{what} (status {status}); any message of its own is above.")


def stop_with_parent() -> None:
    """In a process that `child` started, turns the parent's death into SIGTERM, then an exit."""
    grace = int(os.environ.pop(_LIFELINE, 0))

    def watch() -> None:
        os.read(0, 1)  # Nothing is ever written, so this returns when the pipe closes.
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(grace)
        os._exit(1)

    if grace:
        threading.Thread(target=watch, name="lifeline", daemon=True).start()


Result = TypeVar("Result")
Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]  # Like the built-in one.
# A terminal sends these to every process, but it is for the parent to stop at a safe point.
_STOPS = signal.SIGINT, signal.SIGHUP


def core_count() -> int:
    """Returns the number of cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):  # macOS lacks it.
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def processes_setting() -> Any:
    return setting(
        0,
        "The number of worker processes. 0 starts one per core, and 1 does the work in the main"
        " process.",
        at_least=0,
    )


@contextlib.contextmanager
def workers(count: int) -> Iterator[Map]:
    """Yields a `map` over `count` worker processes, which any thread may call.

    The modules of the functions that it is given should not import TensorFlow.
    """
    if (count := count or core_count()) == 1:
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
