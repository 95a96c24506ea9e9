"""Progress bars on stderr, and the clocks of a long loop."""

import statistics
import sys
import time
from collections import deque
from typing import NoReturn

from tqdm import tqdm

_SAVE_SECONDS = 60
_TIMED_STEPS = 1000


def progress_bar(label: str, total: int, unit: str, initial: int = 0) -> "tqdm[NoReturn]":
    """In a log file it is redrawn only now and then."""
    pause = 0.2 if sys.stderr.isatty() else 20
    return tqdm(
        desc=label,
        total=total,
        unit=unit,
        initial=initial,
        mininterval=pause,
        maxinterval=3 * pause,
        dynamic_ncols=True,
    )


class StepTimer:
    """The median time between calls of `lap`."""

    def __init__(self) -> None:
        self._last = time.perf_counter()
        self._laps: deque[float] = deque(maxlen=_TIMED_STEPS)

    def lap(self) -> float:
        start, self._last = self._last, time.perf_counter()
        self._laps.append(self._last - start)
        return self._laps[-1]

    def median(self) -> float:
        return warm_median(list(self._laps))


def warm_median(seconds: list[float]) -> float:
    """Without the first, which compiles."""
    return statistics.median(seconds[1:] or seconds or [0.0])


class SaveSchedule:
    """Every `steps` steps, or once a minute if that is 0.

    From a shorter `first_seconds`, each pause is twice the last until they are a minute long.
    """

    def __init__(self, steps: int = 0, first_seconds: float = _SAVE_SECONDS) -> None:
        self._steps = steps
        self._pause = first_seconds
        self._last = time.monotonic()

    def is_due(self, step: int) -> bool:
        if self._steps:
            return step % self._steps == 0
        if time.monotonic() - self._last < self._pause:
            return False
        self._last, self._pause = time.monotonic(), min(2 * self._pause, _SAVE_SECONDS)
        return True
