"""A job's figures, as `metrics.jsonl` and as TensorBoard events."""

import io
import math
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from tfrl.files import journal

_FILE = "metrics.jsonl"


def read_metrics(folder: Path) -> list[dict[str, float]]:
    return list(filter(_is_row, journal.whole_rows(folder / _FILE)))


def _is_row(row: Any) -> bool:
    return (
        isinstance(row, dict)
        and "step" in row
        and all(isinstance(x, int | float) and abs(x) <= sys.float_info.max for x in row.values())
    )


class MetricsWriter:
    """It writes at once. TensorBoard's own writer has a thread, which a full disk would kill."""

    def __init__(self, folder: Path, events: Path, resumed_step: int | None = None) -> None:
        """Rows beyond `resumed_step` describe work that was lost, and are dropped."""
        self._rows = folder / _FILE
        last = math.inf if resumed_step is None else resumed_step
        journal.start(self._rows, (row for row in read_metrics(folder) if row["step"] <= last))
        events.mkdir(parents=True, exist_ok=True)
        self._events = events / f"events.out.tfevents.{time.time_ns()}"
        self._add(file_version="brain.Event:2")
        if resumed_step is not None:  # TensorBoard forgets what it has from this step on.
            self._add(step=resumed_step + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, step: int, figures: Mapping[str, float]) -> None:
        finite = {name: value for name, value in figures.items() if math.isfinite(value)}
        journal.add(self._rows, {"step": step, **finite})
        scalars = [Summary.Value(tag=name, simple_value=value) for name, value in finite.items()]
        self._add(step=step, summary=Summary(value=scalars))

    def _add(self, **fields: Any) -> None:
        record = io.BytesIO()
        RecordWriter(record).write(Event(wall_time=time.time(), **fields).SerializeToString())
        journal.append(self._events, record.getvalue())
