"""A job's figures, as `metrics.jsonl` and as TensorBoard events."""

import json
import math
from collections.abc import Mapping
from pathlib import Path

from tensorboard.summary import Writer

from tfrl.files.atomic import write_text
from tfrl.files.tables import json_lines

_FILE = "metrics.jsonl"


def read_metrics(folder: Path) -> list[dict[str, float]]:
    """The whole rows. The last may be half written."""
    lines = (
        (folder / _FILE).read_text().splitlines(keepends=True) if (folder / _FILE).exists() else []
    )
    return [json.loads(line) for line in lines if line.endswith("}\n")]


class MetricsWriter:
    def __init__(self, folder: Path, events: Path, resumed_step: float = math.inf) -> None:
        """Rows beyond `resumed_step` describe work that was lost, and are dropped."""
        path = folder / _FILE
        write_text(path, json_lines(x for x in read_metrics(folder) if x["step"] <= resumed_step))
        self._file = path.open("a", buffering=1)
        self._events = Writer(str(events))

    def write(self, step: int, figures: Mapping[str, float]) -> None:
        finite = {name: value for name, value in figures.items() if math.isfinite(value)}
        self._file.write(json.dumps({"step": step, **finite}) + "\n")
        for name, value in finite.items():
            self._events.add_scalar(name, value, step)

    def close(self) -> None:
        self._file.close()
        self._events.close()
