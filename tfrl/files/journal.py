"""JSON Lines that grow a row at a time, and that a crash or a full disk may cut short."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tfrl.files.atomic import write_text
from tfrl.files.reading import read_bytes


def whole_rows(path: Path) -> Iterator[Any]:
    """Without those that are damaged or half written. A missing file has none."""
    for line in read_bytes(path, "").split(b"\n")[:-1] if path.is_file() else ():
        with contextlib.suppress(ValueError, RecursionError):
            yield json.loads(line)


def start(path: Path, rows: Iterable[Any]) -> None:
    write_text(path, "".join(json.dumps(row) + "\n" for row in rows))


def add(path: Path, row: Any) -> None:
    append(path, json.dumps(row).encode() + b"\n")


def append(path: Path, data: bytes) -> None:
    try:
        with path.open("ab") as file:
            file.write(data)
    except OSError as error:
        error.filename = str(path)  # A failed write names none.
        raise
