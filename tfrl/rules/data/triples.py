"""Files of triples, as columns of names."""

import functools
import itertools
import logging
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from tfrl.errors import InputError
from tfrl.files.reading import decode, suffix
from tfrl.files.tables import WORKBOOK
from tfrl.rules.config import TripleOptions
from tfrl.rules.data import columns, rdf
from tfrl.rules.data.column_checks import check_columns

_log = logging.getLogger(__name__)

SUFFIXES = (".txt", ".tsv", ".csv", WORKBOOK, *rdf.FORMATS)
OTHER_FORMATS = (".rdf", ".owl", ".xml", ".json", ".jsonl", ".xls", ".ods", ".parquet")
_ID_SPACE = re.compile(r".*:(?:START|END)_ID\((.+)\)")


class Triples(NamedTuple):
    heads: list[str]
    relations: list[str]
    tails: list[str]


def read_triples(
    files: Mapping[Path, bytes], options: TripleOptions, questions: Collection[Path] = ()
) -> dict[Path, Triples]:
    """Read the files together, since all of them tell what a first row or a column is.

    The middle column of the files in `questions` holds questions in words, and not relations.
    """
    for path in files:
        if suffix(path) in OTHER_FORMATS:
            raise InputError(
                f"{path}: this format is not read. Save it as TSV, CSV, .xlsx, Turtle or N-Triples."
            )
    tables = [path for path in files if suffix(path) not in rdf.FORMATS]

    def every_row() -> Iterator[list[str]]:
        for path in tables:
            yield from (cells for _, cells in columns.rows(path, files[path], options.files))

    recurring = functools.cache(lambda: _recurring_middles(every_row()))

    def is_fact(row: list[str]) -> bool:
        """Tell whether other rows use this row's relation, or an end of a `head ... tail`."""
        if len(row) > 2 and row[1] in recurring():
            return True
        if len(row) != 3 or columns.usual_columns(row) != [0, None, 2]:
            return False
        ends = set(row[::2])
        return any(cells != row and not ends.isdisjoint(cells[::2]) for cells in every_row())

    result, layouts = {}, {}
    for path, data in files.items():
        if path in tables:
            rows = columns.rows(path, data, options.files)
            top = list(itertools.islice(rows, columns.HEADER_SEARCH_ROWS))
            layouts[path] = layout = columns.layout(path, top, options, is_fact)
            names = _table(path, itertools.chain(top[layout.skipped :], rows), layout)
        else:
            names = rdf.read_names(path, decode(data, str(path), options.files.encoding))
        flat = [sys.intern(name) for name in names]
        if not flat:
            raise InputError(f"{path}: no triples. Check the file.")
        result[path] = Triples(flat[0::3], flat[1::3], flat[2::3])

    doubtful = [path for path in tables if options.header == "auto" and not layouts[path].header]
    for path in [path for path in doubtful if _starts_with_header(result[path], result)]:
        header = [column.pop(0) for column in result[path]]
        _log.warning(columns.TAKEN_FOR_HEADER, path, header)
    unchecked = [] if options.relation_field else [p for p in tables if p not in questions]
    if unchecked:  # The largest file shows it best, and all are read alike.
        largest = max(unchecked, key=lambda path: len(result[path].heads))
        check_columns(largest, result[largest], layouts[largest])
    for path, layout in layouts.items():
        result[path] = _in_id_spaces(result[path], layout)
    return result


def _recurring_middles(rows: Iterable[list[str]]) -> set[str]:
    """Return the names that stand second in two different rows, as a relation's name does."""
    first_rows: dict[str, list[str]] = {}
    recurring = set()
    for cells in rows:
        if len(cells) > 2 and first_rows.setdefault(cells[1], cells) != cells:
            recurring.add(cells[1])
    return recurring


def _starts_with_header(triples: Triples, files: Mapping[Path, Triples]) -> bool:
    """Tell whether the first row's names occur in no later row, though some relation recurs."""
    first = [column[0] for column in triples]
    later = (itertools.islice(column, 1, None) for other in files.values() for column in other)
    return (
        not columns.is_everyday_fact(first)
        and all(map(set(first).isdisjoint, later))
        and len(set(triples.relations)) < len(triples.heads)
    )


def _in_id_spaces(triples: Triples, layout: columns.Layout) -> Triples:
    """Keep apart the ids of Neo4j's `:START_ID(Person)` and `:END_ID(Movie)`, if any are equal."""
    ends = [layout.header[column] for column in layout.columns[::2] if layout.header]
    spaces = [match[1] for match in map(_ID_SPACE.fullmatch, ends) if match]
    if len(set(spaces)) < 2 or set(triples.heads).isdisjoint(triples.tails):
        return triples
    heads = [f"{spaces[0]}:{name}" for name in triples.heads]
    return Triples(heads, triples.relations, [f"{spaces[1]}:{name}" for name in triples.tails])


def _table(path: Path, rows: Iterator[columns.Row], layout: columns.Layout) -> Iterator[str]:
    nodes = 0
    for number, cells in rows:
        if cells == layout.header:  # Files were joined.
            continue
        if len(cells) > layout.width:
            raise InputError(
                f"{path}, line {number}: {len(cells)} columns, but the first row has"
                f" {layout.width}. Put a name that holds the separator in quotes."
            )
        names = [cells[column] if column < len(cells) else "" for column in layout.columns]
        if all(names):
            yield from names
        elif layout.header and not any(names):  # Neo4j exports nodes and edges as one table.
            nodes += 1
        else:
            missing = names.index("")
            raise InputError(
                f"{path}, line {number}: no {columns.ROLES[missing]} in column"
                f" {layout.columns[missing] + 1}. Complete the row, or remove it."
            )
    if nodes:
        _log.info("%s: %d node rows, with no head, relation or tail, are skipped.", path, nodes)
