"""Files that have an example in each row, with named columns: tables, JSON, Parquet, TFRecord."""

import itertools
import logging
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tfrl.errors import InputError
from tfrl.files.limits import check_record
from tfrl.files.tables import table_rows
from tfrl.text.config import CorpusOptions
from tfrl.text.examples import Example, Wanted, cleaned
from tfrl.text.formats.columns import Columns, Sheet, normalise

_log = logging.getLogger(__name__)

Row = dict[str, Any]
Line = tuple[int, list[str]]
_ROWS_ABOVE_HEADER, _SAMPLE = 8, 200


def from_objects(
    path: Path, objects: Iterable[tuple[str, Row]], options: CorpusOptions, wanted: Wanted
) -> Iterator[Example]:
    """Each object comes with its place, like "line 7"."""
    names: dict[str, str] = {}  # Of every row, so that one that lacks a key changes nothing.
    rows = [
        (place, {names.setdefault(key, normalise(key)): value for key, value in row.items()})
        for place, row in objects
    ]
    if rows:
        header = [key.strip() for key, name in names.items() if name]
        sheet = Sheet(str(path), header, [row for _, row in rows[:_SAMPLE]])
        columns = sheet.choose(options, wanted)
        blank = dict.fromkeys(columns.required)  # For a row of another kind, such as totals.
        rows = [
            (place, row | blank if blank.keys().isdisjoint(row) else row) for place, row in rows
        ]
        yield from _examples(path, rows, columns)


def from_table(path: Path, options: CorpusOptions, wanted: Wanted) -> Iterator[Example]:
    lines = table_rows(path, options.files)
    first = list(itertools.islice(lines, _SAMPLE))
    refusals = []
    # The header is the first row that names the columns; what stands above it is a title.
    for index, (number, cells) in enumerate(first[:_ROWS_ABOVE_HEADER]):
        names, body = [normalise(name) for name in cells], first[index + 1 :]
        header = [name.strip() for name in cells if name.strip()]
        sample = [dict(zip(names, row, strict=False)) for _, row in body]
        try:
            columns = Sheet(f"{path}, line {number}", header, sample).choose(options, wanted)
        except InputError as refusal:
            refusals.append((len(header), _mixed(path, number, header, body) or refusal))
            continue
        rows = (_named(path, names, *line) for line in itertools.chain(body, lines))
        yield from _examples(
            path, (row for row in rows if len(names) == 1 or any(row[1].values())), columns
        )
        return
    if refusals:
        raise max(refusals, key=lambda item: item[0])[1]


def _mixed(path: Path, number: int, header: list[str], body: list[Line]) -> InputError | None:
    if len(header) > 1 or not body or not re.fullmatch(r"\w+([,;\t]\w+)+", "".join(header)):
        return None
    return InputError(
        f"{path}, line {number}: the header {header[0]!r} is one cell, so the rows are broken from"
        f" line {body[0][0]} on. The file mixes two separators, as when a spreadsheet has saved it"
        " again. Take the original, or name the right one with --delimiter."
    )


def _named(path: Path, names: list[str], number: int, cells: list[str]) -> tuple[str, Row]:
    if any(cell.strip() for cell in cells[len(names) :]):
        raise InputError(
            f"{path}, line {number}: {len(cells)} cells, but the header has {len(names)}."
            " Put cells that hold the separator in quotes."
        )
    return f"line {number}", dict(zip(names, cells, strict=False))


def _examples(path: Path, rows: Iterable[tuple[str, Row]], columns: Columns) -> Iterator[Example]:
    for count, (place, row) in enumerate(rows):
        if not count:
            _announce(path, columns, isinstance(row.get(columns.abstract), list))
        try:
            example = _example(row, columns, f"{path.name}:{place.split()[-1]}")
        except InputError as error:
            raise InputError(f"{path}, {place}: {error}") from None
        check_record(len(example.article) + len(example.abstract), f"{path}, {place}", "row")
        yield example


def _announce(path: Path, columns: Columns, has_lists: bool) -> None:
    read = [f"articles from {columns.article!r}"]
    read += [f"summaries from {columns.abstract!r}"] * bool(columns.abstract)
    read += [f"more references from {', '.join(map(repr, columns.references))}"] * bool(
        columns.references
    )
    if columns.article != "article" or columns.abstract not in ("abstract", ""):
        _log.info("%s: reading %s.", path, ", ".join(read))
    if has_lists:
        kind = "alternative summaries" if columns.has_alternatives else "one summary's sentences"
        _log.info("%s: a list is read as %s. --abstract_lists changes that.", path, kind)


def _example(row: Row, columns: Columns, fallback_id: str) -> Example:
    def texts(name: str) -> list[str]:
        value = row.get(name) if name else None
        return [_text(name, item) for item in (value if isinstance(value, list) else [value])]

    def whole(name: str) -> str:
        parts = [part for part in map(cleaned, texts(name)) if part]
        return ("\n" if any(" " in part for part in parts) else " ").join(parts)  # Or tokens.

    def each(name: str) -> list[str]:
        return [text for text in map(cleaned, texts(name)) if text]

    for name in columns.required:
        if name not in row:
            raise InputError(f"no {name!r}. Add it, or remove the row.")
    summaries = each(columns.abstract) if columns.has_alternatives else [whole(columns.abstract)]
    abstract, *references = summaries or [""]
    references += [text for name in columns.references for text in each(name)]
    name = whole(columns.id) or fallback_id
    return Example(name, whole(columns.article), abstract, tuple(references), whole(columns.group))


def _text(name: str, value: Any) -> str:
    if isinstance(value, list | dict | bytes):
        raise InputError(
            f"{name!r} holds a {type(value).__name__}, not text. Give a string or strings."
        )
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else str(value)
