"""tfrl commands as child processes that do not outlive their parent."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from tfrl.errors import Error, InputError

_LIFELINE = "TFRL_STDIN_IS_LIFELINE"
_GRACE_SECONDS = 60


@contextlib.contextmanager
def child(
    command: str,
    flags: Mapping[str, Any],
    stdout: int = subprocess.DEVNULL,
    stderr: int | None = None,
) -> Iterator["subprocess.Popen[str]"]:
    """Run `tfrl COMMAND`; on leaving, ask it to stop and wait until it has.

    It has a process group of its own, so Ctrl-C reaches only the parent, which stops its children
    in order.
    """
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "tfrl", command, *(f"--{k}={v}" for k, v in flags.items())],
        stdin=subprocess.PIPE,
        stdout=stdout,
        stderr=stderr,
        env={**os.environ, _LIFELINE: "1"},
        start_new_session=True,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(_GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()


def failure(status: int, what: str) -> Error:
    """A child's bad input is its parent's too."""
    kind = InputError if status == InputError.exit_status else Error
    return kind(f"{what} (status {status}); any message of its own is above.")


def stop_with_parent() -> None:
    """In a process that `child` started, turn the parent's death into SIGTERM."""

    def watch() -> None:
        os.read(0, 1)  # Nothing is ever written, so this returns when the pipe closes.
        os.kill(os.getpid(), signal.SIGTERM)

    if os.environ.pop(_LIFELINE, None):
        threading.Thread(target=watch, name="lifeline", daemon=True).start()
