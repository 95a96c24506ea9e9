"""Examples, and how they are made from rows with named columns.

A row is a dictionary, whether it comes from a table, from JSON or from memory. `columns.py`
decides which columns hold the article and the summary, and `to_examples` reads them. Each row
travels with its *place*, such as "line 7", which error messages name.
"""

import collections
import json
import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import regex

from tfrl.errors import InputError
from tfrl.files.reading import check_record
from tfrl.files.tables import PlacedRow, Row
from tfrl.text.columns import (
    PROMPT,
    SAMPLE_ROWS,
    ColumnDetector,
    Columns,
    NoSummaries,
    Required,
    normalize_name,
)
from tfrl.text.config import CorpusOptions

_log = logging.getLogger(__name__)

IN_MEMORY = Path("data")  # It stands for the file in the ids and messages of rows in memory.
# Sentence tags and HTML line breaks. The `<S>` of `Vec<S>` is not a tag. An exported model applies
# this pattern too, so it must be valid in TensorFlow's RE2.
LINE_TAGS = r"\B<[sStP]>|</[sStP]>|</?p>|(?i:</?br ?/?>)"
_LINE_TAG = re.compile(LINE_TAGS, re.ASCII)
_VISIBLE = regex.compile(r"[^\p{Cc}\p{Z}\u200b\ufeff]")


class Example(NamedTuple):
    """An article with its reference summary, which the originals call the abstract."""

    id: str
    article: str
    abstract: str = ""
    references: tuple[str, ...] = ()  # Further reference summaries.
    group: str = ""  # Examples of one group stay in one split.
    # The row's other cells, for rewards. As JSON text they take little memory, and cannot change.
    other_cells: str = ""
    is_prompt: bool = False  # Whether its corpus has no references at all.

    @property
    def columns(self) -> Row:
        """The row's other cells, by their columns' names."""
        return dict(json.loads(self.other_cells or "{}"))


def is_blank(text: str) -> bool:
    """Tells whether the tokenizer would find no token in a text."""
    return not _VISIBLE.search(text)


def clean_text(text: str) -> str:
    """Returns a stripped text with line feeds for `LINE_TAGS`, and U+FFFD for lone surrogates."""
    text = _valid_unicode(text)
    parts = _LINE_TAG.split(text) if "<" in text else [text]
    return "\n".join(filter(None, map(str.strip, parts)))


def _valid_unicode(text: str) -> str:
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def to_examples(path: Path, rows: Iterable[PlacedRow], columns: Columns) -> Iterator[Example]:
    """Yields an example for each row, whose keys are normalized. Its texts may be empty."""
    for index, (place, row) in enumerate(rows):
        if index == 0:
            _log_columns(path, columns, isinstance(row.get(columns.abstract), list))
        try:
            example = _to_example(row, columns, f"{path.name}:{place.split()[-1]}")
        except InputError as error:
            raise InputError(f"{path}, {place}: {error}") from None
        check_record(len(example.article) + len(example.abstract), f"{path}, {place}", "row")
        yield example


def _log_columns(path: Path, columns: Columns, has_lists: bool) -> None:
    read = f"articles from {columns.article!r}"
    if columns.abstract:
        read += f", summaries from {columns.abstract!r}"
    if columns.references:
        read += f", more references from {', '.join(map(repr, columns.references))}"
    if columns.article != "article" or columns.abstract not in ("abstract", ""):
        _log.info("%s: reading %s.", path, read)
    if has_lists:
        kind = "alternative summaries" if columns.has_alternatives else "one summary's sentences"
        _log.info("%s: lists are read as %s. --abstract_lists changes that.", path, kind)


def _to_example(row: Row, columns: Columns, default_id: str) -> Example:
    def texts(name: str) -> list[str]:
        value = row.get(name) if name else None
        items: list[Any] = value if isinstance(value, list) else [value]
        if is_conversation(items):
            items = ["\n\n".join(message["content"] for message in items)]
        return list(filter(None, (clean_text(_cell_text(name, item)) for item in items)))

    def joined(name: str) -> str:
        """A list holds sentences, unless none of its items has a space. Then it holds tokens."""
        if isinstance(value := row.get(name, "") if name else "", str):
            return clean_text(value)
        parts = texts(name)
        return ("\n" if any(" " in part for part in parts) else " ").join(parts)

    for name in columns.required:
        if name not in row:
            raise InputError(f"no {name!r}. Add it, or remove the row.")
    summaries = texts(columns.abstract) if columns.has_alternatives else [joined(columns.abstract)]
    abstract, *references = summaries or [""]
    references += [text for name in columns.references for text in texts(name)]
    name, article = joined(columns.id) or default_id, joined(columns.article)
    cells = {kept: row[name] for name, kept in columns.others.items() if name in row}
    if is_conversation(row[columns.article]):
        cells[PROMPT] = row[columns.article]
    group = joined(columns.group)
    return Example(name, article, abstract, tuple(references), group, _as_json(cells))


def is_conversation(value: object) -> bool:
    """Tells whether a cell holds chat messages, each with a `role` and a text as its `content`."""
    if not isinstance(value, list) or not value:
        return False
    return all(
        isinstance(x, dict) and "role" in x and isinstance(x.get("content"), str) for x in value
    )


def _as_json(cells: Row) -> str:
    """Returns cells as a JSON object. Dates and the like become text, and NaN and bytes null."""

    def plain(value: object) -> object:
        if isinstance(value, dict):
            return {plain(str(key)): plain(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        if isinstance(value, bytes) or (isinstance(value, float) and not math.isfinite(value)):
            return None
        return value if isinstance(value, int | float | None) else _valid_unicode(str(value))

    try:
        return json.dumps(plain(cells), ensure_ascii=False) if cells else ""
    except RecursionError:
        raise InputError("a cell is nested too deeply. Remove that column.") from None


def _cell_text(name: str, value: object) -> str:
    """Returns a scalar as text, which is empty for a missing value. Refuses a container."""
    if isinstance(value, Iterable) and not isinstance(value, str | tuple):
        hint = f", or name a field in it, like {name}.FIELD" if isinstance(value, dict) else ""
        kind = type(value).__name__
        raise InputError(f"{name!r} holds a {kind}, not text. Give a string or strings{hint}.")
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else str(value)


def from_rows(
    path: Path, read: Callable[[], Iterable[PlacedRow]], options: CorpusOptions, required: Required
) -> Iterator[Example]:
    """Yields the examples of rows that each name their own columns, as JSON objects do.

    `read` is called twice: first to learn the columns, and then for the examples.
    """
    if not (columns := detect_columns(path, read(), options, required)):
        return
    dotted = _dotted_names(options, required)
    # A nested field is missing wherever an object above it is null. Such a row counts as empty.
    nulls = dict.fromkeys(dotted)
    blank = dict.fromkeys(columns.required)  # For a row of another kind, such as totals.

    def completed(row: Row) -> Row:
        row = nulls | _normalized(row | _nested_fields(row, dotted))
        return row | blank if blank.keys().isdisjoint(row) else row

    yield from to_examples(path, ((place, completed(row)) for place, row in read()), columns)


def detect_columns(
    path: Path, rows: Iterable[PlacedRow], options: CorpusOptions, required: Required
) -> Columns | None:
    """Returns the columns to read, unless there is no row."""
    dotted = _dotted_names(options, required)
    fields: Row = {}  # From every row, so that one that lacks a key changes nothing.
    sample: list[Row] = []
    for _, row in rows:
        fields |= (whole := row | _nested_fields(row, dotted))
        if len(sample) < SAMPLE_ROWS:
            sample.append(_normalized(whole))
    if not sample:
        return None
    header = [key.strip() for key in fields if key.strip()]
    return ColumnDetector(str(path), header, sample).detect(options, required)


def _normalized(row: Row) -> Row:
    return {normalize_name(key): value for key, value in row.items()}


def _dotted_names(options: CorpusOptions, required: Required) -> list[str]:
    flags = (options.article_field, options.abstract_field, required.group_field)
    return [normalize_name(name) for name in flags if "." in name]


def _nested_fields(row: Row, names: list[str]) -> Row:
    """Returns the values that names like `translation.en` lead to. A key with a dot comes first."""
    found = {}
    for name in set(names) - set(map(normalize_name, row)) if names else ():
        value: object = row
        for part in name.split("."):
            fields = value.items() if isinstance(value, dict) else ()
            normalized = {normalize_name(str(key)): inner for key, inner in fields}
            if part not in normalized:
                break
            value = normalized[part]
        else:
            found[name] = value
    return found


def rows_in_memory(rows: Any) -> Iterator[PlacedRow]:
    """Yields the rows of a DataFrame, or of an iterable of dicts or (article, summary) pairs.

    The rows are numbered from 1, as a file's are, and the iterable is read once.
    """
    remedy = "Give a DataFrame, or a list of dicts or of (article, summary) pairs."
    if hasattr(rows, "itertuples"):  # A DataFrame. pandas is no dependency, so it is not imported.
        if not rows.columns.is_unique:
            name = rows.columns[rows.columns.duplicated()][0]
            raise InputError(
                f"{IN_MEMORY}: several columns are named {name!r}. Rename or drop one."
            )
        rows = rows.to_dict("records")
    if isinstance(rows, Mapping | str | bytes) or not isinstance(rows, Iterable):
        raise InputError(f"{IN_MEMORY}: a {type(rows).__name__}, not a list of rows. {remedy}")
    for number, item in enumerate(rows, 1):
        row = item._asdict() if hasattr(item, "_asdict") else item
        # `keys` tells a pair of texts from the (index, row) pairs of `enumerate` and `iterrows`.
        if isinstance(row, list | tuple) and len(row) == 2 and not hasattr(row[1], "keys"):
            row = {"article": row[0], "abstract": row[1]}
        if not isinstance(row, Mapping):
            cause = f"a {type(row).__name__} that is neither a dict nor a pair of texts"
            raise InputError(f"{IN_MEMORY}, row {number}: {cause}. {remedy}")
        yield f"row {number}", {str(name): _to_builtin(value) for name, value in row.items()}


def _to_builtin(value: object) -> object:
    """Returns a cell as JSON would hold it: arrays and tuples as lists, and pandas' NA as None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_to_builtin(item) for item in value]
    return None if type(value).__name__ in ("NAType", "NaTType") else value


def pairs_or_prompts(
    read: Callable[[CorpusOptions], Iterable[Example]], options: CorpusOptions
) -> Iterator[Example]:
    """Reads a table's examples, as prompts if the user says so or it clearly has no summaries."""
    if not options.prompts_only:
        try:
            yield from read(options)
            return
        except NoSummaries as error:  # It comes before the first example.
            flags = {"prompts_only": True, "article_field": error.article_field}
            options = options.overridden(flags)
    yield from (x._replace(abstract="", references=(), is_prompt=True) for x in read(options))


def usable_pairs(
    examples: Iterable[Example], origin: str, skipped: collections.Counter[str] | None = None
) -> Iterator[Example]:
    """Drops the examples that lack a text, with a warning. Refuses a corpus with none left.

    At the end, the dropped examples are counted by cause in `skipped`, if that is given.
    """
    dropped = collections.Counter[str]()
    first_of_kind: dict[bool, Example] = {}
    for example in examples:
        if is_blank(example.article):
            dropped["no article"] += 1
        elif is_blank(example.abstract) and not example.is_prompt:
            dropped["no reference summary"] += 1
        else:
            first_of_kind.setdefault(example.is_prompt, example)
            yield example
    causes = describe_skipped(dropped)
    if len(first_of_kind) > 1:
        raise InputError(
            f"{origin}: the file of the row {first_of_kind[True].id} has no summaries, but others"
            " have. Give each file the same columns, or give --prompts_only."
        )
    if not first_of_kind:
        found = f"no usable rows ({causes})" if causes else "empty"
        raise InputError(f"{origin}: {found}. Each row needs an article and its summary.")
    if causes:
        _log.warning("%s: skipped %d rows: %s.", origin, dropped.total(), causes)
    if skipped is not None:
        skipped += dropped


def describe_skipped(skipped: Mapping[str, int]) -> str:
    """Returns counts by cause as a phrase like "2 with no article, 1 with no reference summary"."""
    return ", ".join(f"{count:,} with {cause}" for cause, count in skipped.items())
