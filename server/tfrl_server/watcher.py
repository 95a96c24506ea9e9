"""A background thread, and the watcher that restarts it when it dies."""

import concurrent.futures
import logging
import threading
from collections.abc import Callable

_log = logging.getLogger(__name__)

MOST_DEATHS = 5  # In a row, with no work done in between.
_PAUSE_SECONDS = 0.2


def watch(work: Callable[[], bool], stop: threading.Event) -> BaseException | None:
    """Call `work` again and again in a thread of its own, until `stop` is set.

    `work` returns whether it got something done. If it raises, a new thread takes over. If it
    keeps raising, the last error is returned.
    """
    deaths = 0

    def loop() -> None:
        nonlocal deaths
        while not stop.is_set():
            if work():
                deaths = 0

    while True:
        with concurrent.futures.ThreadPoolExecutor(1, "learner") as thread:
            error = thread.submit(loop).exception()
        if error is None:
            return None
        deaths += 1
        if deaths == MOST_DEATHS:
            return error
        _log.warning("The learner died, and is restarted: %r", error)
        stop.wait(_PAUSE_SECONDS * deaths)
