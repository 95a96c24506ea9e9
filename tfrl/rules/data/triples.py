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
from tfrl.files.workbooks import WORKBOOK
from tfrl.rules.config import TripleOptions
from tfrl.rules.data import columns, rdf

_log = logging.getLogger(__name__)

SUFFIXES = (".txt", ".tsv", ".csv", WORKBOOK, *rdf.FORMATS)
OTHER_FORMATS = (".rdf", ".owl", ".xml", ".json", ".jsonl", ".xls", ".ods", ".parquet")
_INTEGER = re.compile(r"[-+]?[0-9]+")
_NUMBER = re.compile(r"[-+]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][-+]?[0-9]+)?%?")
_ID_SPACE = re.compile(r".*:(?:START|END)_ID\((.+)\)")
_MANY_TIMES = 3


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

    @functools.cache
    def recurring() -> set[str]:
        rows = (columns.rows(path, files[path], options.files) for path in tables)
        return _recurring_middles(itertools.chain.from_iterable(rows))

    result, layouts = {}, {}
    for path, data in files.items():
        if path in tables:
            rows = columns.rows(path, data, options.files)
            top = list(itertools.islice(rows, columns.HEADER_SEARCH_ROWS))
            layouts[path] = layout = columns.layout(path, top, options, recurring)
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
        _log.info("%s: %s is taken for a header. If it is a fact, give --header=no.", path, header)
    guessed = [path for path in tables if layouts[path].is_guessed and path not in questions]
    if guessed:  # The largest file shows it best, and all are read alike.
        largest = max(guessed, key=lambda path: len(result[path].heads))
        _check_relation_column(largest, result[largest], layouts[largest])
    for path, layout in layouts.items():
        result[path] = _in_id_spaces(result[path], layout)
    return result


def _recurring_middles(rows: Iterable[columns.Row]) -> set[str]:
    """Return the names that stand second in two different rows, as a relation's name does."""
    first_rows: dict[str, list[str]] = {}
    recurring = set()
    for _, cells in rows:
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


def _check_relation_column(path: Path, triples: Triples, layout: columns.Layout) -> None:
    """Refuse a column that was taken for the relation by its place, but plainly holds none."""
    heads, middles, tails = map(set, triples)
    head, middle, tail = (column + 1 for column in layout.columns)
    shown = ", ".join(map(repr, itertools.islice(dict.fromkeys(triples.relations), 3)))
    confirm = f"If column {middle} does hold the relations, give --relation_field={middle}."

    outer = (tail, tails, head, heads), (head, heads, tail, tails)
    for number, names, other, others in sorted(outer, key=lambda column: len(column[1])):
        if _is_likelier_relation(names, middles, others):
            if _are_weights(names, middles | others):
                raise InputError(
                    f"{path}: no column holds relations. Column {middle} has entities ({shown}),"
                    f" and column {number} has numbers. Add a column that names each row's"
                    f" relation. {confirm}"
                )
            first, last = sorted((middle, other))
            raise InputError(
                f"{path}: the columns do not look like head, relation and tail. Column {middle} has"
                f" {len(middles):,} names ({shown}), and column {number} has {len(names):,}. For"
                f" that order give --head_field={first} --relation_field={number}"
                f" --tail_field={last}. {confirm}"
            )
    if _are_weights(middles, heads | tails) or (layout.header and _all(_NUMBER, middles)):
        raise InputError(
            f"{path}: column {middle} holds numbers ({shown}), which look like weights and not like"
            f" relations. Add a column that names each row's relation. {confirm}"
        )


def _is_likelier_relation(names: set[str], middles: set[str], others: set[str]) -> bool:
    """Tell whether an outer column's names look more like relations than the middle column's.

    Relations are usually fewer than entities, and the same entities are usually heads and tails.
    """
    shared = len(middles & others)
    if 2 * shared >= len(middles | others) and names.isdisjoint(middles | others):
        return True
    if 2 * shared >= len(middles):
        return len(names) < len(middles)
    are_ends_alike = 2 * len(names & others) >= len(names | others)
    return _MANY_TIMES * len(names) < len(middles) and not are_ends_alike


def _are_weights(names: set[str], entities: set[str]) -> bool:
    """Tell whether names are numbers, other than the ids of a graph that has nothing but ids."""
    return _all(_NUMBER, names) and not (_all(_INTEGER, names) and _all(_INTEGER, entities))


def _all(pattern: re.Pattern[str], names: Iterable[str]) -> bool:
    return all(map(pattern.fullmatch, names))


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
