"""Rows with named fields, from JSON and Parquet. Each comes with its place, like "line 7"."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tfrl.errors import InputError
from tfrl.files.config import FileOptions
from tfrl.files.limits import MAX_NESTING, check_nesting, check_unpacked, too_deep
from tfrl.files.reading import read_bytes, read_text

Rows = Iterator[tuple[str, dict[str, Any]]]
_BATCH_ROWS = 16  # Parquet can repeat a long text at no cost, so its size shows only in reading.
_BYTES_PER_ROW = 100  # At least, in memory.


def json_rows(path: Path, options: FileOptions, may_be_array: bool = False) -> Rows:
    """Yields the objects of a JSON Lines file or, if `may_be_array`, of a whole JSON document."""
    text = read_text(path, options.encoding, "" if may_be_array else "line")
    if may_be_array and (items := _array(text, path)) is not None:
        values = ((f"item {number}", item) for number, item in enumerate(items, 1))
    else:
        lines = ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
        values = ((f"line {number}", _parsed(line, path, number)) for number, line in lines)
    for place, value in values:
        if not isinstance(value, dict):
            raise InputError(f"{path}, {place}: not an object. Each row must be one JSON object.")
        yield place, value


def own_rows(path: Path) -> list[dict[str, Any]]:
    """Of a JSON Lines file that tfrl wrote."""
    return [row for _, row in json_rows(path, FileOptions(encoding="utf-8"))]


def parquet_rows(path: Path) -> Rows:
    data = read_bytes(path, "")
    try:
        import pyarrow.parquet
    except ImportError:
        raise InputError(f"{path}: Parquet needs tfrl's `parquet` extra. Install it.") from None
    try:
        file = pyarrow.parquet.ParquetFile(io.BytesIO(data))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        check_unpacked(sum(group.total_byte_size for group in groups), len(data), path)
        size, rows = _BYTES_PER_ROW * file.metadata.num_rows, []
        for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
            check_unpacked(size := size + batch.nbytes, len(data), path)
            batch.validate(full=True)
            rows += batch.to_pylist()
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{path}: not a whole Parquet file ({error}). Copy it again.") from None
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _array(text: str, path: Path) -> list[Any] | None:
    """None for JSON Lines, which many programs also name `.json`."""
    first, _, rest = text.strip().partition("\n")
    if not first or (rest and first.startswith("{") and first.rstrip().endswith("}")):
        return None
    whole = _parsed(text, path, 1)
    return whole if isinstance(whole, list) else [whole]


def _parsed(text: str, path: Path, line: int) -> Any:
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep(f"{path}, line {line}") from None
    except ValueError as error:
        line, cause = line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
        raise InputError(f"{path}, line {line}: not JSON ({cause}). Mend that line.") from None
    if text.count("[") + text.count("{") > MAX_NESTING:
        check_nesting(value, f"{path}, line {line}")
    return value
