"""tfrl commands as child processes that do not outlive their parent."""

import collections
import concurrent.futures
import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tfrl.errors import Error, InputError

_log = logging.getLogger(__name__)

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
    """Run `tfrl COMMAND`; on leaving, ask it to stop, and give it `grace` seconds for that.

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
    """A child that is started again if it is killed. The future holds its last exit status."""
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
            _log.warning("%s died of signal %d, and is started again.", name, -process.returncode)
        return process.returncode

    with concurrent.futures.ThreadPoolExecutor(1, name) as thread:
        try:
            yield thread.submit(keep)
        finally:
            leaving.set()


def failure(status: int, what: str) -> Error:
    """A child's bad input is its parent's too."""
    kind = InputError if status == InputError.exit_status else Error
    return kind(f"{what} (status {status}); any message of its own is above.")


def stop_with_parent() -> None:
    """In a process that `child` started, turn the parent's death into SIGTERM, then an end."""
    grace = int(os.environ.pop(_LIFELINE, 0))

    def watch() -> None:
        os.read(0, 1)  # Nothing is ever written, so this returns when the pipe closes.
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(grace)
        os._exit(1)

    if grace:
        threading.Thread(target=watch, name="lifeline", daemon=True).start()
