"""A table of triples: its rows, its header, and which columns are head, relation and tail."""

import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tfrl.errors import InputError
from tfrl.files.config import FileOptions
from tfrl.files.reading import decode, suffix
from tfrl.files.tables import csv_rows, separator
from tfrl.rules.config import TripleOptions
from tfrl.rules.data.names import clean

_log = logging.getLogger(__name__)

Row = tuple[int, list[str]]  # A line number, and cells without padding at the end.
ROLES = ("head", "relation", "tail")
HEADER_SEARCH_ROWS = 20
_USUAL_NAMES = (
    {"head", "subject", "source", "from", "src", "start", "entity1", "node1", "headentity"},
    {"relation", "predicate", "relationship", "rel", "edge", "type", "label", "property"},
    {"tail", "object", "target", "to", "dst", "end", "entity2", "node2", "tailentity"},
)
_INITIALS = (["h", "r", "t"], ["s", "p", "o"])
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')


class Layout(NamedTuple):
    columns: list[int]  # Of head, relation and tail.
    width: int
    header: list[str]  # Empty if none was recognised.
    skipped: int  # Rows before the first triple.


def rows(path: Path, data: bytes, options: FileOptions) -> Iterator[Row]:
    text = decode(data, str(path), options.encoding)
    tabbed = suffix(path) != ".csv" and "\t" in text and not options.delimiter
    delimiter = "\t" if tabbed else separator(text, path, options)
    for number, cells in _tab_rows(text) if delimiter == "\t" else csv_rows(text, delimiter, path):
        cells = [clean(cell) for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield number, cells


def _tab_rows(text: str) -> Iterator[Row]:
    """Graphs leave quotes bare, as in `"Weird Al" Yankovic`. Spreadsheets quote whole cells."""
    for number, line in enumerate(text.split("\n"), 1):
        cells = line.split("\t")
        if '"' in line:
            cells = [m[1].replace('""', '"') if (m := _QUOTED.fullmatch(c)) else c for c in cells]
        yield number, cells


def usual_columns(cells: Sequence[str]) -> list[int | None]:
    """For each role, the only column that has one of its usual names."""
    names = [re.sub(r"[\s_:-]", "", cell.casefold()) for cell in cells]
    if names in _INITIALS:
        return [0, 1, 2]
    found = [[i for i, name in enumerate(names) if name == role] for role in ROLES]
    found = [
        exact or [i for i, name in enumerate(names) if name in usual]
        for exact, usual in zip(found, _USUAL_NAMES, strict=True)
    ]
    return [columns[0] if len(columns) == 1 else None for columns in found]


def filled(cells: Sequence[str]) -> list[int]:
    return [column for column, cell in enumerate(cells) if cell]


def layout(path: Path, top: Sequence[Row], options: TripleOptions) -> Layout:
    """From a table's first rows. Leading rows of one cell are titles."""
    fields = [options.head_field, options.relation_field, options.tail_field]
    wide = [index for index, (_, cells) in enumerate(top) if len(filled(cells)) > 1]
    if not wide:
        cause = f", line {top[0][0]}: one column, not three" if top else ": no triples"
        raise InputError(
            f"{path}{cause}. Each row must hold a head, a relation and a tail, separated by tabs,"
            " commas, semicolons or --delimiter."
        )
    headers = [index for index in wide if _is_header(top[index][1], fields, index == wide[0])]
    if options.header != "auto":
        headers = (headers or wide) if options.header == "yes" else []
    first = (headers or wide)[0]
    (number, cells), place = top[first], f"{path}, line {top[first][0]}"
    if first:
        _log.info("%s: what stands above line %d is taken for a title.", path, number)

    listing = ", ".join(repr(cell[:40]) for cell in cells[:30])
    usual = usual_columns(cells) if headers else [None] * 3
    given = [_column(field, cells) for field in fields]
    for role, field, column in zip(ROLES, fields, given, strict=True):
        if field and column is None:
            raise InputError(f"{place}: --{role}_field={field} is none of its columns: {listing}.")
    chosen = [g if g is not None or u in given else u for g, u in zip(given, usual, strict=True)]
    spare = [column for column in filled(cells) if column not in chosen]
    open_roles = [role for role, column in zip(ROLES, chosen, strict=True) if column is None]
    if len(spare) < len(open_roles):
        raise InputError(f"{place}: needs a head, a relation and a tail, but holds {listing}.")
    if open_roles and len(spare) > len(open_roles):
        flags = ", ".join(f"--{role}_field" for role in open_roles)
        raise InputError(
            f"{place}: cannot tell which of {len(cells)} columns to read. Give {flags}, each a"
            f" name or a number from 1. The row holds {listing}."
        )
    columns = [spare.pop(0) if column is None else column for column in chosen]
    if len(set(columns)) < 3:
        raise InputError("--head_field, --relation_field and --tail_field must all differ.")
    return Layout(columns, len(cells), cells if headers else [], first + bool(headers))


def _is_header(cells: list[str], fields: list[str], is_first: bool) -> bool:
    if named := [field for field in fields if field and not field.isdecimal()]:
        return all(_column(field, cells) is not None for field in named)
    head, _, tail = usual_columns(cells)
    telling = {"relation", "predicate"} & {cell.casefold() for cell in cells}
    return (head is not None and tail is not None) or (is_first and bool(telling))


def _column(field: str, cells: list[str]) -> int | None:
    if field.isdecimal():
        return int(field) - 1 if 0 < int(field) <= len(cells) else None
    found = [i for i, cell in enumerate(cells) if cell.casefold() == clean(field).casefold()]
    return found[0] if field and len(found) == 1 else None
