"""Which of a file's columns hold the article, the summary and the rest.

Files that have an example in each row, with named columns: tables, JSON, Parquet, TFRecord.
"""

import contextlib
import dataclasses
import functools
import itertools
import logging
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tfrl.errors import InputError
from tfrl.files.reading import MAX_COLUMNS, check_record, read_bytes, suffix
from tfrl.files.tables import (
    WORKBOOK,
    Line,
    json_rows,
    read_sheets,
    several_sheets,
    sheet_rows,
    table_rows,
)
from tfrl.text.config import CorpusOptions
from tfrl.text.patterns import clean_text

_log = logging.getLogger(__name__)

_CONVENTIONAL_PAIRS = (("article", "abstract"), ("source", "target"), ("src", "tgt"))
_EITHER = {"text", "description"}
_ARTICLES = {"article", "source", "document", "ctext", "content", "body", "dialogue", "story"}
_SUMMARIES = {"abstract", "target", "summary", "summaries", "highlights", "tldr"}
_SUMMARIES |= {"headline", "headlines", "title", "subject"}
_ABOUT_A_TEXT = {"id", "url", "link", "date", "len", "length", "labels", "type", "name"}
_REFERENCES = ("references", "annotations")
_LISTS_OF_ALTERNATIVES = ("target", "summaries", "tldr", *_REFERENCES)
_LONGER = 1.5  # Than the next, for the longest of several plausible articles to be plain.
_LONGEST_NAME, _SHOWN = 3, 30  # In words; in columns and in characters.


class Example(NamedTuple):
    id: str
    article: str
    abstract: str = ""
    references: tuple[str, ...] = ()  # Other good summaries.
    group: str = ""


class Wanted(NamedTuple):
    """What a reader needs beside the articles."""

    abstracts: bool = True
    group_field: str = ""


class Columns(NamedTuple):
    """Names as `normalize_name` gives them; empty where there is no such column."""

    article: str
    abstract: str
    references: tuple[str, ...]
    has_alternatives: bool  # Whether a list of summaries is not one summary's sentences.
    id: str
    group: str

    @property
    def required(self) -> list[str]:
        return [name for name in (self.article, self.abstract, self.group) if name]


def normalize_name(name: str) -> str:
    return name.strip().casefold()


@dataclasses.dataclass(frozen=True)
class Sheet:
    place: str
    header: Sequence[str]  # As written, without the unnamed.
    sample: Sequence[Mapping[str, Any]]  # Some rows, by normalised names.

    @functools.cached_property
    def names(self) -> list[str]:
        return [normalize_name(name) for name in self.header]

    def choose(self, options: CorpusOptions, wanted: Wanted) -> Columns:
        if len(self.header) > MAX_COLUMNS:
            raise self._refusal(f"too many columns; the limit is {MAX_COLUMNS:,}. Drop some")
        article = self._named("article_field", options.article_field)
        abstract = self._named("abstract_field", options.abstract_field)
        for first, second in _CONVENTIONAL_PAIRS:
            is_there = {first, second} <= set(self.names)
            if is_there and article in ("", first) and abstract in ("", second):
                article = self._named("article_field", first)
                abstract = self._named("abstract_field", second)
        article = article or self._article(abstract)
        abstract = (abstract or self._abstract(article)) if wanted.abstracts else ""
        missing = ["--article_field"] * (not article)
        missing += ["--abstract_field"] * (wanted.abstracts and not abstract)
        if missing:
            raise self._refusal(f"cannot tell which columns to read. Give {' and '.join(missing)}")
        listed = [name for name in _REFERENCES if name in self.names and name != abstract]
        lists = options.abstract_lists
        return Columns(
            article,
            abstract,
            (*_numbered_after(abstract, self.names), *listed) if abstract else (),
            abstract in _LISTS_OF_ALTERNATIVES if lists == "auto" else lists == "alternatives",
            self._id(),
            self._named("group_field", wanted.group_field),
        )

    def _named(self, flag: str, name: str) -> str:
        count = self.names.count(normalize_name(name))
        if name and count != 1:
            cause = "several columns are" if count else "no column is"
            raise self._refusal(f"{cause} named {name!r} (--{flag})")
        return normalize_name(name)

    def _article(self, taken: str) -> str:
        found = sorted(self._plausible(_ARTICLES | _EITHER, [taken]), key=self._length)
        if len(found) > 1 and self._length(found[-1]) <= _LONGER * self._length(found[-2]):
            return ""
        return found[-1] if found else ""

    def _abstract(self, article: str) -> str:
        longest = _LONGER * self._length(article)
        too_long = [name for name in self.names if 0 < longest < self._length(name)]
        found = self._plausible(_SUMMARIES | _EITHER, {article, *too_long})
        return found[0] if found and found[1:] == _numbered_after(found[0], found) else ""

    def _plausible(self, usual: set[str], taken: Collection[str]) -> list[str]:
        """Usual names, or without any, those like `review_text`. A lone cell may be a title."""
        free = [name for name in self.names if name not in taken]
        if exact := [name for name in free if name in usual]:
            return exact
        return [
            name
            for name in free * (len(self.header) > 1)
            if len(words := _words(name)) <= _LONGEST_NAME
            and usual.intersection(words)
            and _ABOUT_A_TEXT.isdisjoint(words)
            and self._length(name)
        ]

    def _length(self, name: str) -> int:
        """Of the sample's cells that have letters."""
        texts = (str(row.get(name) or "") for row in self.sample)
        return sum(len(text) for text in texts if any(map(str.isalpha, text)))

    def _id(self) -> str:
        def tells_rows_apart(name: str) -> bool:
            return len({str(row.get(name)) for row in self.sample}) == len(self.sample)

        likely = (n for n in self.names if _words(n)[-1:] in (["id"], ["guid"], ["fname"]))
        return "id" if "id" in self.names else next(filter(tells_rows_apart, likely), "")

    def _refusal(self, cause: str) -> InputError:
        def shown(name: str) -> str:
            cells = (row.get(normalize_name(name)) for row in self.sample)
            first = next(filter(None, cells), "")
            if isinstance(first, dict):
                fields = itertools.islice(first.items(), _SHOWN)
                return "".join(line(f"{name}.{key}", value) for key, value in fields)
            return line(name, first)

        def line(name: str, value: Any) -> str:
            return f"\n  {name[:_SHOWN]!r}: {str(value)[: 2 * _SHOWN]!r}"

        listing = "".join(map(shown, self.header[:_SHOWN]))
        return InputError(f"{self.place}: {cause}. Its columns, each with a sample:{listing}")


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name)


def _numbered_after(first: str, names: Iterable[str]) -> list[str]:
    """`summary2` and `summary3`, after `summary1`."""
    if not (match := re.fullmatch(r"(.*\D)[01]", first)):
        return []
    return [n for n in names if n != first and re.fullmatch(re.escape(match[1]) + r"\d+", n)]


Row = dict[str, Any]
_ROWS_ABOVE_HEADER, _SAMPLE = 8, 200
_LISTS_OF_ROWS = ("data", "rows", "records", "items", "examples", "articles", "documents")
_ABOUT_A_CORPUS = ("description", "source")


def from_json(path: Path, options: CorpusOptions, wanted: Wanted) -> Iterator[Example]:
    """Reads an array of rows, JSON Lines, one row, or an object that wraps an array of rows."""
    objects = list(json_rows(path, options.files, may_be_array=True))
    if len(objects) == 1:
        objects = _unwrapped(path, objects[0][1], options, wanted) or objects
    return from_objects(path, objects, options, wanted)


def _unwrapped(
    path: Path, whole: Row, options: CorpusOptions, wanted: Wanted
) -> list[tuple[str, Row]]:
    """Returns the rows that a lone object wraps, or none if the object is itself a row.

    A row may hold a list of objects, such as its authors, and a wrapper may have a title and a
    description. So it depends on which of the two has an article.
    """

    def columns_of(objects: list[tuple[str, Row]]) -> Columns | None:
        with contextlib.suppress(InputError):
            return _normalised(path, objects, options, wanted)[1]
        return None

    keys = [k for k, x in whole.items() if isinstance(x, list) and x and isinstance(x[0], dict)]
    if len(keys) != 1:
        return []
    items = [(f"item {number}", item) for number, item in enumerate(whole[keys[0]], 1)]
    outer = columns_of([("item 1", {k: x for k, x in whole.items() if k != keys[0]})])
    if outer:
        is_about_corpus = outer.article in _ABOUT_A_CORPUS and "target" not in map(
            normalize_name, whole
        )
        may_wrap = is_about_corpus or normalize_name(keys[0]) in _LISTS_OF_ROWS
        sample = [item for item in items[:_SAMPLE] if isinstance(item[1], dict)]
        if not (may_wrap and columns_of(sample)):
            return []
    for place, item in items:
        if not isinstance(item, dict):
            raise InputError(f"{path}, {place}: not an object. Each row must be one JSON object.")
    return items


def from_objects(
    path: Path, objects: Iterable[tuple[str, Row]], options: CorpusOptions, wanted: Wanted
) -> Iterator[Example]:
    """Reads objects, each of which comes with its place, like "line 7"."""
    rows, columns = _normalised(path, objects, options, wanted)
    if columns:
        blank = dict.fromkeys(columns.required)  # For a row of another kind, such as totals.
        rows = [
            (place, row | blank if blank.keys().isdisjoint(row) else row) for place, row in rows
        ]
        yield from _examples(path, rows, columns)


def _normalised(
    path: Path, objects: Iterable[tuple[str, Row]], options: CorpusOptions, wanted: Wanted
) -> tuple[list[tuple[str, Row]], Columns | None]:
    """Returns the objects with normalised keys and, unless there is none, the columns to read."""
    flags = (options.article_field, options.abstract_field, wanted.group_field)
    dotted = [normalize_name(name) for name in flags if "." in name]
    names: dict[str, str] = {}  # Of every row, so that one that lacks a key changes nothing.
    rows = []
    for place, row in objects:
        fields = (row | _nested_fields(row, dotted)).items() if dotted else row.items()
        rows.append((place, {names.setdefault(k, normalize_name(k)): value for k, value in fields}))
    if not rows:
        return rows, None
    # A nested field is lacking wherever an object above it is null. Such a row is empty.
    if nulls := dict.fromkeys(set(dotted) & set(names.values())):
        rows = [(place, nulls | row) for place, row in rows]
    header = [key.strip() for key, name in names.items() if name]
    return rows, Sheet(str(path), header, [row for _, row in rows[:_SAMPLE]]).choose(
        options, wanted
    )


def _nested_fields(row: Row, names: list[str]) -> Row:
    """Returns the values that names like `translation.en` lead to. A key with a dot comes first."""
    found = {}
    for name in set(names) - set(map(normalize_name, row)):
        value: Any = row
        for part in name.split("."):
            fields = (
                {normalize_name(k): x for k, x in value.items()} if isinstance(value, dict) else {}
            )
            if part not in fields:
                break
            value = fields[part]
        else:
            found[name] = value
    return found


def from_table(path: Path, options: CorpusOptions, wanted: Wanted) -> Iterator[Example]:
    """Reads CSV or TSV. Articles that are read without summaries keep their empty rows."""
    lines = table_rows(path, options.files, keep_empty=not wanted.abstracts)
    return _from_lines(path, lines, options, wanted)


def from_workbook(path: Path, options: CorpusOptions, wanted: Wanted) -> Iterator[Example]:
    """Reads the one sheet that has the columns. Others may hold notes or totals."""
    sheets = read_sheets(read_bytes(path, ""), path)
    usable, refusals = {}, []
    for name, filled in sheets.items():
        try:
            usable[name] = _from_lines(
                path, sheet_rows(filled, not wanted.abstracts), options, wanted
            )
        except InputError as refusal:
            refusals.append((len(filled), refusal))
    if len(usable) > 1:
        raise several_sheets(path, usable)
    if refusals and not usable:
        raise max(refusals, key=lambda item: item[0])[1]
    if refusals:
        others = ", ".join(repr(name) for name in sheets if name not in usable)
        _log.warning("%s: no examples are read from the sheets %s.", path, others)
    return next(iter(usable.values()), iter(()))


def _from_lines(
    path: Path, lines: Iterator[Line], options: CorpusOptions, wanted: Wanted
) -> Iterator[Example]:
    """Finds the header at once, and returns the examples below it."""
    first = list(itertools.islice(lines, _SAMPLE))
    filled = [index for index, (_, cells) in enumerate(first) if "".join(cells).strip()]
    refusals = []
    # The header is the first row that names the columns; what stands above it is a title.
    for index in filled[:_ROWS_ABOVE_HEADER]:
        (number, cells), body = first[index], first[index + 1 :]
        names = [normalize_name(name) for name in cells]
        header = [name.strip() for name in cells if name.strip()]
        sample = [dict(zip(names, row, strict=False)) for _, row in body if row]
        try:
            columns = Sheet(f"{path}, line {number}", header, sample).choose(options, wanted)
        except InputError as refusal:
            refusals.append((len(header), _mixed(path, number, header, body) or refusal))
            continue
        rows = (_named(path, names, *line) for line in itertools.chain(body, lines))
        return _examples(path, rows, columns)
    if refusals:
        raise max(refusals, key=lambda item: item[0])[1]
    return iter(())


def _mixed(path: Path, number: int, header: list[str], body: list[Line]) -> InputError | None:
    if len(header) > 1 or not body or not re.fullmatch(r"\w+([,;\t]\w+)+", "".join(header)):
        return None
    return InputError(
        f"{path}, line {number}: the header {header[0]!r} is one cell, so the rows are broken from"
        f" line {body[0][0]} on. The file mixes two separators, as when a spreadsheet has saved it"
        " again. Take the original, or name the right one with --delimiter."
    )


def _named(path: Path, names: list[str], number: int, cells: list[str]) -> tuple[str, Row]:
    is_workbook = suffix(path) == WORKBOOK  # Its rows end at their last filled cell.
    if not is_workbook and any(cell.strip() for cell in cells[len(names) :]):
        raise InputError(
            f"{path}, line {number}: {len(cells)} cells, but the header has {len(names)}."
            " Put cells that hold the separator in quotes, or name another with --delimiter."
        )
    blank = dict.fromkeys(names, "") if is_workbook or not cells else {}
    return f"line {number}", blank | dict(zip(names, cells, strict=False))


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
        parts = [part for part in map(clean_text, texts(name)) if part]
        return ("\n" if any(" " in part for part in parts) else " ").join(parts)  # Or tokens.

    def each(name: str) -> list[str]:
        return [text for text in map(clean_text, texts(name)) if text]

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
        field = f", or name a field in it, like {name}.FIELD" * isinstance(value, dict)
        raise InputError(
            f"{name!r} holds a {type(value).__name__}, not text. Give a string or strings{field}."
        )
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else str(value)
