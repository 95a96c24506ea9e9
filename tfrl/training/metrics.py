"""What a long job reports: its metrics, log and progress bars, and the timers behind them."""

import contextlib
import io
import logging
import math
import statistics
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from tqdm import tqdm

from tfrl.files.writing import append_bytes, append_row, complete_rows, write_rows

_FILE = "metrics.jsonl"


def read_metrics(folder: Path) -> list[dict[str, float]]:
    """Returns the whole, well-formed rows of the folder's `metrics.jsonl`."""
    return list(filter(_is_row, complete_rows(folder / _FILE)))


def _is_row(row: Any) -> bool:
    return (
        isinstance(row, dict)
        and "step" in row
        and all(isinstance(x, int | float) and abs(x) <= sys.float_info.max for x in row.values())
    )


class MetricsWriter:
    """Appends each row of metrics to `metrics.jsonl` and to a TensorBoard event file, at once.

    TensorBoard's own writer is not used, because it has a thread that a full disk would kill.
    """

    def __init__(self, folder: Path, events: Path, resumed_step: int | None = None) -> None:
        """Rows beyond `resumed_step` describe work that was lost, and are dropped."""
        self._rows = folder / _FILE
        last = math.inf if resumed_step is None else resumed_step
        write_rows(self._rows, (row for row in read_metrics(folder) if row["step"] <= last))
        events.mkdir(parents=True, exist_ok=True)
        self._events = events / f"events.out.tfevents.{time.time_ns()}"
        self._add(file_version="brain.Event:2")
        if resumed_step is not None:  # TensorBoard forgets what it has from this step on.
            self._add(step=resumed_step + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        append_row(self._rows, {"step": step, **finite})
        scalars = [Summary.Value(tag=name, simple_value=value) for name, value in finite.items()]
        self._add(step=step, summary=Summary(value=scalars))

    def _add(self, **fields: Any) -> None:
        record = io.BytesIO()
        RecordWriter(record).write(Event(wall_time=time.time(), **fields).SerializeToString())
        append_bytes(self._events, record.getvalue())


SAVE_SECONDS = 60
_MAX_SAVING_SHARE = 0.02  # Of a run's time, for the saves that go by the clock.
_TIMED_STEPS = 1000


class _StderrHandler(logging.Handler):
    """Writes log records around any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            tqdm.write(self.format(record), file=sys.stderr)
        except OSError:
            self.handleError(record)


@contextlib.contextmanager
def logging_to_stderr(command: str) -> Iterator[None]:
    """Prints tfrl's log while the block runs, with the command's name before each line."""
    handler = _StderrHandler()
    clear = "\r\x1b[K" if sys.stderr.isatty() else ""  # Another process's bar may be on this line.
    layout = clear + "[%(command)s] %(message)s"
    handler.setFormatter(logging.Formatter(layout, defaults={"command": command}))
    loggers = [logging.getLogger(package) for package in ("tfrl", "tfrl_server")]
    before = [(logger, logger.level, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
    try:
        yield
    finally:
        for logger, level, propagate in before:
            logger.removeHandler(handler)
            logger.setLevel(level)
            logger.propagate = propagate


def progress_bar(
    label: str, total: int, unit: str, initial: int = 0, is_hidden: bool = False, delay: float = 0
) -> "tqdm[NoReturn]":
    """Returns a progress bar on stderr. In a log file it is redrawn only now and then.

    It appears once `delay` seconds have passed.
    """
    pause = 0.2 if sys.stderr.isatty() else 20
    return tqdm(
        desc=label,
        total=total,
        unit=unit,
        initial=initial,
        mininterval=pause,
        maxinterval=3 * pause,
        dynamic_ncols=True,
        disable=is_hidden,
        delay=delay,
    )


def forget_pace(bar: "tqdm[NoReturn]") -> None:
    """Keeps the time so far, which went into compiling, out of a bar's estimate of the rest."""
    done = bar.n
    bar.reset()
    bar.n = bar.initial = bar.last_print_n = done
    bar.refresh()


class StepTimer:
    """Measures the time between calls of `lap`."""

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
    """Returns the median time, without the first, which includes compilation."""
    return statistics.median(seconds[1:] or seconds or [0.0])


class SaveSchedule:
    """Tells when to save: every `steps` steps, or once a minute if that is 0.

    From a shorter `first_seconds`, each pause is twice the last until they are a minute long.
    """

    def __init__(self, steps: int = 0, first_seconds: float = SAVE_SECONDS) -> None:
        self._steps = steps
        self._pause = first_seconds
        self._last = time.monotonic()

    def is_due(self, step: int) -> bool:
        if self._steps:
            return step % self._steps == 0
        if time.monotonic() - self._last < self._pause:
            return False
        self._last, self._pause = time.monotonic(), min(2 * self._pause, SAVE_SECONDS)
        return True

    def saved(self, seconds: float) -> None:
        """Records how long a save took. After a slow one, as of a large model, the next waits."""
        if (pause := seconds / _MAX_SAVING_SHARE) > SAVE_SECONDS:
            self._last, self._pause = time.monotonic(), max(self._pause, pause)
