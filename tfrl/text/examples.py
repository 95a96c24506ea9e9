"""One corpus file, of any format that we read, as examples."""

import itertools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import regex

from tfrl.errors import InputError
from tfrl.files.reading import suffix
from tfrl.files.tables import JSON_LINES, TABLES, json_rows, table_rows
from tfrl.text.columns import Columns, Wanted, choose, normalise
from tfrl.text.config import CorpusOptions
from tfrl.text.records import read_records

_log = logging.getLogger(__name__)

RECORDS = ".bin"
SUFFIXES = (*JSON_LINES, *TABLES, RECORDS)
_ROWS_ABOVE_HEADER = 8
_VISIBLE = regex.compile(r"[^\p{Cc}\p{Z}\u200b\ufeff]")
_SURROGATE = regex.compile(r"\p{Cs}")


class Example(NamedTuple):
    id: str
    article: str
    abstract: str = ""
    references: tuple[str, ...] = ()  # Other good summaries.
    group: str = ""


def is_blank(text: str) -> bool:
    """Whether the tokenizer would find nothing in it."""
    return not _VISIBLE.search(text)


def read_examples(path: Path, options: CorpusOptions, wanted: Wanted) -> Iterator[Example]:
    """Every row in order, those with empty texts too. One without an id is named by its place."""
    if suffix(path) == RECORDS:
        for number, (article, abstract) in enumerate(read_records(path), 1):
            yield Example(f"{path.name}:{number}", article, abstract)
    elif suffix(path) in JSON_LINES:
        yield from _from_json(path, options, wanted)
    elif suffix(path) in TABLES:
        yield from _from_table(path, options, wanted)
    else:
        raise InputError(
            f"{path}: unknown format. A corpus file's name ends in {', '.join(SUFFIXES)},"
            " or one of those and .gz."
        )


def _from_json(path: Path, options: CorpusOptions, wanted: Wanted) -> Iterator[Example]:
    rows = list(json_rows(path, options.files))
    if not rows:
        return
    # From every row, so that a first one that lacks a key cannot change what is read.
    columns = choose({key: None for _, row in rows for key in row}, options, wanted, str(path))
    _announce(path, columns)
    for number, row in rows:
        yield _example({normalise(key): row[key] for key in row}, columns, path, number)


def _from_table(path: Path, options: CorpusOptions, wanted: Wanted) -> Iterator[Example]:
    rows = table_rows(path, options.files)
    refusals = []
    # The header is the first row that names the columns; what stands above it is a title.
    for number, header in itertools.islice(rows, _ROWS_ABOVE_HEADER):
        try:
            columns = choose(header, options, wanted, f"{path}, line {number}")
            break
        except InputError as refusal:
            refusals.append((sum(bool(cell.strip()) for cell in header) > 1, refusal))
    else:
        if refusals:
            raise max(refusals, key=lambda item: item[0])[1]
        return
    _announce(path, columns)
    names = [normalise(name) for name in header]
    for number, cells in rows:
        if any(cell.strip() for cell in cells[len(names) :]):
            raise InputError(
                f"{path}, line {number}: {len(cells)} cells, but the header has {len(names)}."
                " Put cells that hold the separator in quotes."
            )
        yield _example(dict(zip(names, cells, strict=False)), columns, path, number)


def _announce(path: Path, columns: Columns) -> None:
    if columns.article != "article" or columns.abstract not in ("abstract", ""):
        summaries = f" and summaries from {columns.abstract!r}" if columns.abstract else ""
        _log.info("%s: reading articles from %r%s.", path, columns.article, summaries)


def _example(row: dict[str, Any], columns: Columns, path: Path, number: int) -> Example:
    def text(name: str, value: Any) -> str:
        if isinstance(value, list | dict):
            raise InputError(
                f"{path}, line {number}: {name!r} is a {type(value).__name__}, not text."
                " Make it one string."
            )
        return "" if value is None else str(_SURROGATE.sub("\ufffd", str(value))).strip()

    def cell(name: str) -> str:
        return text(name, row.get(name)) if name else ""

    for name in columns.required:
        if name not in row:
            raise InputError(f"{path}, line {number}: no {name!r}. Add it, or remove the row.")
    others = row.get(columns.references) if columns.references else None
    references = [text(columns.references, x) for x in others] if isinstance(others, list) else []
    return Example(
        id=cell("id") or f"{path.name}:{number}",
        article=cell(columns.article),
        abstract=cell(columns.abstract),
        references=tuple(filter(None, references)),
        group=cell(columns.group),
    )
