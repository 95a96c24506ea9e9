"""Files of triples, as columns of names."""

import itertools
import logging
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pyoxigraph

from tfrl.errors import InputError
from tfrl.files.limits import MAX_NESTING, too_deep
from tfrl.files.reading import decode, suffix
from tfrl.rules.config import TripleOptions
from tfrl.rules.data import columns
from tfrl.rules.data.names import clean

_log = logging.getLogger(__name__)

SUFFIXES = (".txt", ".tsv", ".csv", ".nt", ".ntriples")
_OTHER_FORMATS = (".ttl", ".rdf", ".owl", ".xml", ".json", ".jsonl", ".xlsx", ".xls", ".parquet")
_NESTED = "<<("  # Opens a triple within a triple.
_XSD_STRING = "http://www.w3.org/2001/XMLSchema#string"


class Triples(NamedTuple):
    heads: list[str]
    relations: list[str]
    tails: list[str]


def read_triples(files: Mapping[Path, bytes], options: TripleOptions) -> dict[Path, Triples]:
    """Reads them together, since all of them tell whether a first row is a header."""
    result, doubtful = {}, []
    for path, data in files.items():
        if suffix(path) in _OTHER_FORMATS:
            raise InputError(f"{path}: this format is not read. Save it as TSV, CSV or N-Triples.")
        if suffix(path) in (".nt", ".ntriples"):
            names = _n_triples(path, decode(data, str(path), options.files.encoding))
        else:
            rows = columns.rows(path, data, options.files)
            top = list(itertools.islice(rows, columns.HEADER_SEARCH_ROWS))
            layout = columns.layout(path, top, options)
            names = _table(path, itertools.chain(top[layout.skipped :], rows), layout)
            doubtful += [path] * (options.header == "auto" and not layout.header)
        flat = [sys.intern(name) for name in names]
        if not flat:
            raise InputError(f"{path}: no triples. Check the file.")
        result[path] = Triples(flat[0::3], flat[1::3], flat[2::3])
    for path in [path for path in doubtful if _starts_with_header(result[path], result)]:
        header = [column.pop(0) for column in result[path]]
        _log.info("%s: %s is taken for a header. If it is a fact, give --header=no.", path, header)
    return result


def _starts_with_header(triples: Triples, files: Mapping[Path, Triples]) -> bool:
    """Whether the first row's names occur in no later row, though some relation recurs."""
    names = {column[0] for column in triples}
    later = (itertools.islice(column, 1, None) for other in files.values() for column in other)
    return all(map(names.isdisjoint, later)) and len(set(triples.relations)) < len(triples.heads)


def _table(path: Path, rows: Iterator[columns.Row], layout: columns.Layout) -> Iterator[str]:
    for number, cells in rows:
        if cells == layout.header:  # Files were joined.
            continue
        if len(cells) > layout.width:
            raise InputError(
                f"{path}, line {number}: {len(cells)} columns, but the first row has"
                f" {layout.width}. Put a name that holds the separator in quotes."
            )
        for role, column in zip(columns.ROLES, layout.columns, strict=True):
            if column >= len(cells) or not cells[column]:
                raise InputError(
                    f"{path}, line {number}: no {role} in column {column + 1}. Complete the row,"
                    " or remove it."
                )
            yield cells[column]


def _n_triples(path: Path, text: str) -> Iterator[str]:
    if text.count(_NESTED) > MAX_NESTING:  # Thousands would overflow the parser's stack.
        for number, line in enumerate(text.split("\n"), 1):
            if line.count(_NESTED) > MAX_NESTING:
                raise too_deep(f"{path}, line {number}")
    try:
        for quad in pyoxigraph.parse(text, pyoxigraph.RdfFormat.N_TRIPLES, lenient=True):
            yield from map(_term_name, (quad.subject, quad.predicate, quad.object))
    except SyntaxError as error:
        cause = str(error.msg).partition(": ")[2] or error.msg
        raise InputError(
            f"{path}, line {error.lineno}: not N-Triples ({cause}). A line is like `<a> <r> <b> .`"
        ) from None


def _term_name(term: Any) -> str:
    """An IRI or a plain string is its own name. Anything else keeps its N-Triples spelling."""
    plain = isinstance(term, pyoxigraph.Literal) and term.datatype.value == _XSD_STRING
    bare = clean(term.value) if plain or isinstance(term, pyoxigraph.NamedNode) else ""
    return bare or clean(str(term))
