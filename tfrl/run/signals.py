"""Ctrl-C, SIGTERM and a closed terminal as a request to stop at the next safe point."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from tfrl.errors import Interrupted

_GRACE_SECONDS = 2  # How long a user's function may go on after a request to stop.
_in_users_code = threading.Event()


class _Abandon(BaseException):
    """Not an `Exception`, so that the user's own handlers let it through."""


@contextlib.contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """An event that the first signal sets. A second Ctrl-C interrupts at once."""
    stop = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield stop
        return

    over, main_thread = threading.Event(), threading.get_ident()

    def request() -> None:
        stop.set()
        while not over.wait(_GRACE_SECONDS):
            if _in_users_code.is_set():
                signal.pthread_kill(main_thread, signal.SIGTERM)

    def handle(number: int, frame: FrameType | None) -> None:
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


@contextlib.contextmanager
def interruptible(name: str) -> Iterator[None]:
    """Run a user's code that may hang. Soon after a request to stop, it raises `Interrupted`.

    The code stays on the main thread, since it may set alarms of its own.
    """
    try:
        _in_users_code.set()
        yield
    except _Abandon:
        raise Interrupted(f"Stopped while {name} was still running.") from None
    finally:
        _in_users_code.clear()
