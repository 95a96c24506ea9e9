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
    """The median time between calls of `lap`, leaving out the first, which compiles."""

    def __init__(self) -> None:
        self._last = time.perf_counter()
        self._laps: deque[float] = deque(maxlen=_TIMED_STEPS)

    def lap(self) -> float:
        start, self._last = self._last, time.perf_counter()
        self._laps.append(self._last - start)
        return self._laps[-1]

    def median(self) -> float:
        return statistics.median(list(self._laps)[1:] or self._laps or [0.0])


class SaveSchedule:
    """Every `steps` steps, or once a minute if that is 0."""

    def __init__(self, steps: int = 0) -> None:
        self._steps = steps
        self._last = time.monotonic()

    def is_due(self, step: int) -> bool:
        if self._steps:
            return step % self._steps == 0
        if time.monotonic() - self._last < _SAVE_SECONDS:
            return False
        self._last = time.monotonic()
        return True
