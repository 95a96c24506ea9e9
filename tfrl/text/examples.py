"""Examples, and how they are made from rows with named columns.

A row is a dictionary, whether it comes from a table, from JSON or from memory. `ColumnDetector`
decides which columns hold the article and the summary, and `to_examples` reads them. Each row
travels with its *place*, such as "line 7", which error messages name.
"""

import collections
import itertools
import json
import logging
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import regex

from tfrl.errors import InputError
from tfrl.files.reading import MAX_COLUMNS, check_record
from tfrl.files.tables import PlacedRow, Row
from tfrl.text.config import CorpusOptions

_log = logging.getLogger(__name__)

SAMPLE_ROWS = 200  # The rows on which column detection measures lengths.
IN_MEMORY = Path("data")  # It stands for the file in the ids and messages of rows in memory.
_CONVENTIONAL_PAIRS = (("article", "abstract"), ("source", "target"), ("src", "tgt"))
_ARTICLE_NAMES = {"article", "source", "document", "ctext", "content", "body", "dialogue", "story"}
_SUMMARY_NAMES = {"abstract", "target", "summary", "summaries", "highlights", "tldr"}
_SUMMARY_NAMES |= {"headline", "headlines", "title", "subject"}
_AMBIGUOUS_NAMES = {"text", "description"}
_METADATA_WORDS = {"id", "url", "link", "date", "len", "length", "labels", "type", "name"}
_REFERENCE_NAMES = ("references", "annotations")
_ALTERNATIVES_NAMES = ("target", "summaries", "tldr", *_REFERENCE_NAMES)
PROMPT = "prompt"  # TRL's name for the articles' column.
_COMPLETION_NAMES = ("completion", "response", "summary", "abstract", "highlights", "tldr")
_OWN_NAMES = ("id", "article", "abstract", *_REFERENCE_NAMES)  # In a prepared dataset's rows.
_CLEARLY_LONGER = 1.5  # The ratio of lengths at which one column is clearly longer than another.
_MAX_NAME_WORDS = 3
_MAX_SHOWN = 30  # The columns that an error lists, and the characters of each name.
# Sentence tags and HTML line breaks. The `<S>` of `Vec<S>` is not a tag. An exported model applies
# this pattern too, so it must be valid in TensorFlow's RE2.
LINE_TAGS = r"\B<[sStP]>|</[sStP]>|</?p>|(?i:</?br ?/?>)"
_LINE_TAG = re.compile(LINE_TAGS, re.ASCII)
# Two words, or some letters of a script that is written without spaces.
_PHRASE = regex.compile(r"\p{L}\S* +\S*\p{L}|[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]{5}")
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


class NoSummaries(InputError):
    """A table has articles, and no column that could hold their summaries."""

    article_field: str


class Required(NamedTuple):
    """The columns that a caller needs besides the articles."""

    abstracts: bool = True
    group_field: str = ""
    other_columns: bool = False


class Columns(NamedTuple):
    """The normalized names of the columns to read. A name is empty if there is no such column."""

    article: str
    abstract: str
    references: tuple[str, ...]
    has_alternatives: bool  # Whether a list holds several summaries, not one summary's sentences.
    id: str
    group: str
    others: dict[str, str]  # The further columns to keep, each with the name to keep it under.

    @property
    def required(self) -> list[str]:
        """The columns that every row must have."""
        return [name for name in (self.article, self.abstract, self.group) if name]


def is_blank(text: str) -> bool:
    """Tells whether the tokenizer would find no token in a text."""
    return not _VISIBLE.search(text)


def clean_text(text: str) -> str:
    """Returns a stripped text with line feeds for `LINE_TAGS`, and U+FFFD for lone surrogates."""
    text = _valid_unicode(text)
    parts = _LINE_TAG.split(text) if "<" in text else [text]
    return "\n".join(filter(None, map(str.strip, parts)))


def _valid_unicode(text: str) -> str:
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def normalize_name(name: str) -> str:
    """Returns a column's name without the case and outer spaces that comparisons ignore."""
    return name.strip().casefold()


class ColumnDetector:
    """Chooses a table's columns by the user's flags, else by their names and their texts' lengths.

    Args:
        origin: The table, as error messages name it.
        header: The columns' names as they are written, without the empty ones.
        sample: The first rows, with normalized names as keys.
    """

    def __init__(self, origin: str, header: Sequence[str], sample: Sequence[Row]) -> None:
        self._origin, self._header, self._sample = origin, header, sample
        self._names = [normalize_name(name) for name in header]

    def detect(self, options: CorpusOptions, required: Required) -> Columns:
        """Returns the columns to read. If the choice is unclear, the error lists all columns."""
        if len(self._header) > MAX_COLUMNS:
            raise self._error(f"too many columns; the limit is {MAX_COLUMNS:,}. Drop some")
        article = self._checked_name("article_field", options.article_field)
        abstract = self._checked_name("abstract_field", options.abstract_field)
        for first, second in _CONVENTIONAL_PAIRS:
            has_both = {first, second} <= set(self._names)
            if has_both and article in ("", first) and abstract in ("", second):
                article = self._checked_name("article_field", first)
                abstract = self._checked_name("abstract_field", second)
        article = article or self._find_article(abstract)
        needs_abstract = required.abstracts and not options.prompts_only
        abstract = (abstract or self._find_abstract(article)) if needs_abstract else ""
        is_clear = article == "article" or bool(article and abstract)
        if not is_clear and not options.article_field and self._has_prompts():
            article, completions = PROMPT, (x for x in _COMPLETION_NAMES if x in self._names)
            if needs_abstract and not options.abstract_field:
                abstract = next(completions, "")
        if not article or (needs_abstract and not abstract):
            raise self._unclear(article, lacks_abstract=needs_abstract and not abstract)
        listed = [name for name in _REFERENCE_NAMES if name in self._names and name != abstract]
        references = (*_numbered_after(abstract, self._names), *listed) if abstract else ()
        lists = options.abstract_lists
        alternatives = abstract in _ALTERNATIVES_NAMES if lists == "auto" else lists != "sentences"
        group = self._checked_name("group_field", required.group_field)
        others = self._others(article, abstract, references) if required.other_columns else {}
        return Columns(article, abstract, references, alternatives, self._find_id(), group, others)

    def _has_prompts(self) -> bool:
        """Tells whether `prompt` is clearly longer than any column that is named like articles."""
        rivals = map(self._length, self._candidates(_ARTICLE_NAMES | _AMBIGUOUS_NAMES, [PROMPT]))
        return self._length(PROMPT) > _CLEARLY_LONGER * max(rivals, default=0)

    def _unclear(self, article: str, lacks_abstract: bool) -> InputError:
        """Returns the error for columns that were not found."""
        cause = "cannot tell which columns to read. Give"
        if not article:
            flags = "--article_field and --abstract_field" if lacks_abstract else "--article_field"
            return self._error(f"{cause} {flags}")
        error = self._error(
            f"{cause} --abstract_field. If it has no summaries, give --prompts_only"
        )
        others = [name for name in self._names if name not in (article, "")]
        if article == PROMPT or not any(map(self._may_be_summaries, others)):
            error = NoSummaries(error)
            error.article_field = article
        return error

    def _may_be_summaries(self, name: str) -> bool:
        """Tells whether a column is named like summaries, or mostly has several words to a cell."""
        if (_SUMMARY_NAMES | _AMBIGUOUS_NAMES).intersection(_words(name)):
            return not _METADATA_WORDS.intersection(_words(name))
        cells = [str(row[name]) for row in self._sample if row.get(name)]
        return 2 * sum(bool(_PHRASE.search(cell)) for cell in cells) > len(cells)

    def _others(self, article: str, abstract: str, references: Sequence[str]) -> dict[str, str]:
        """Returns the columns that a reward may ask for, each with the name that it has there."""
        unkept = {"", "id", article, article.partition(".")[0], *references}
        if abstract in _OWN_NAMES:
            unkept.add(abstract)
        return {
            name: f"original_{name}" if name in _OWN_NAMES else written
            for name, written in zip(self._names, self._header, strict=True)
            if name not in unkept
        }

    def _checked_name(self, flag: str, name: str) -> str:
        """Returns a flag's value, normalized. Refuses it unless exactly one column is so named."""
        count = self._names.count(normalize_name(name))
        if name and count != 1:
            cause = "several columns are" if count else "no column is"
            raise self._error(f"{cause} named {name!r} (--{flag})")
        return normalize_name(name)

    def _find_article(self, abstract: str) -> str:
        """Returns the candidate that is clearly the longest, or ""."""
        found = self._candidates(_ARTICLE_NAMES | _AMBIGUOUS_NAMES, [abstract])
        found.sort(key=self._length)
        if len(found) > 1 and self._length(found[-1]) <= _CLEARLY_LONGER * self._length(found[-2]):
            return ""
        return found[-1] if found else ""

    def _find_abstract(self, article: str) -> str:
        """Returns the only candidate that is not clearly longer than the article, or ""."""
        limit = _CLEARLY_LONGER * self._length(article)
        too_long = [name for name in self._names if 0 < limit < self._length(name)]
        found = self._candidates(_SUMMARY_NAMES | _AMBIGUOUS_NAMES, {article, *too_long})
        return found[0] if found and found[1:] == _numbered_after(found[0], found) else ""

    def _find_id(self) -> str:
        """Returns `id`, else a column like `paper_id` whose values are distinct, else ""."""
        if "id" in self._names:
            return "id"
        for name in self._names:
            values = (str(row.get(name)) for row in self._sample)
            is_named_so = _words(name)[-1:] in (["id"], ["guid"], ["fname"])
            if is_named_so and len(set(values)) == len(self._sample):
                return name
        return ""

    def _candidates(self, usual: set[str], excluded: Collection[str]) -> list[str]:
        """Returns the columns that have a usual name or, without any, a name like `review_text`.

        A header of one cell must have a usual name itself, since it may be a title above a table.
        """
        names = [name for name in self._names if name not in excluded]
        exact = [name for name in names if name in usual]
        if exact or len(self._header) <= 1:
            return exact
        return [name for name in names if _mentions(name, usual) and self._length(name)]

    def _length(self, name: str) -> int:
        """Returns the total length of a column's sampled cells that contain letters."""
        texts = (str(row.get(name) or "") for row in self._sample)
        return sum(len(text) for text in texts if any(map(str.isalpha, text)))

    def _error(self, cause: str) -> InputError:
        """Returns an error that lists the columns, and their nested fields, with a sample each."""
        listing = ""
        for column in self._header[:_MAX_SHOWN]:
            first = next(filter(None, (x.get(normalize_name(column)) for x in self._sample)), "")
            cells = {column: first}
            if isinstance(first, dict):
                cells = {f"{column}.{key}": value for key, value in first.items()}
            for name, value in itertools.islice(cells.items(), _MAX_SHOWN):
                listing += f"\n  {name[:_MAX_SHOWN]!r}: {str(value)[: 2 * _MAX_SHOWN]!r}"
        return InputError(f"{self._origin}: {cause}. Its columns, each with a sample:{listing}")


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name)


def _mentions(name: str, usual: set[str]) -> bool:
    """Tells whether a name is like `review_text`, and not like `text_length`."""
    words = _words(name)
    is_metadata = bool(_METADATA_WORDS.intersection(words))
    return len(words) <= _MAX_NAME_WORDS and bool(usual.intersection(words)) and not is_metadata


def _numbered_after(first: str, names: Iterable[str]) -> list[str]:
    """Returns the names that continue a series, as `summary2` and `summary3` follow `summary1`."""
    if not (match := re.fullmatch(r"(.*\D)[01]", first)):
        return []
    return [n for n in names if n != first and re.fullmatch(re.escape(match[1]) + r"\d+", n)]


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
    path: Path, rows: Iterable[PlacedRow], options: CorpusOptions, required: Required
) -> Iterator[Example]:
    """Yields the examples of rows that each name their own columns, as JSON objects do."""
    rows, columns = detect_columns(path, rows, options, required)
    if columns:
        blank = dict.fromkeys(columns.required)  # For a row of another kind, such as totals.
        rows = [(at, row | blank if blank.keys().isdisjoint(row) else row) for at, row in rows]
        yield from to_examples(path, rows, columns)


def detect_columns(
    path: Path, rows: Iterable[PlacedRow], options: CorpusOptions, required: Required
) -> tuple[list[PlacedRow], Columns | None]:
    """Returns the rows with normalized keys, and the columns to read unless there is no row."""
    flags = (options.article_field, options.abstract_field, required.group_field)
    dotted = [normalize_name(name) for name in flags if "." in name]
    names: dict[str, str] = {}  # From every row, so that one that lacks a key changes nothing.
    normalized = []
    for place, row in rows:
        fields = (row | _nested_fields(row, dotted)).items() if dotted else row.items()
        normalized.append((place, {names.setdefault(k, normalize_name(k)): x for k, x in fields}))
    if not normalized:
        return [], None
    # A nested field is missing wherever an object above it is null. Such a row counts as empty.
    if nulls := dict.fromkeys(set(dotted) & set(names.values())):
        normalized = [(place, nulls | row) for place, row in normalized]
    header = [key.strip() for key, name in names.items() if name]
    sample = [row for _, row in normalized[:SAMPLE_ROWS]]
    return normalized, ColumnDetector(str(path), header, sample).detect(options, required)


def _nested_fields(row: Row, names: list[str]) -> Row:
    """Returns the values that names like `translation.en` lead to. A key with a dot comes first."""
    found = {}
    for name in set(names) - set(map(normalize_name, row)):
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


class Pairs(NamedTuple):
    """The examples that have an article and a summary, and counts of the others by cause."""

    examples: list[Example]
    skipped: collections.Counter[str]


def pairs_or_prompts(
    read: Callable[[CorpusOptions], Iterable[Example]], options: CorpusOptions
) -> list[Example]:
    """Reads a table's examples, as prompts if the user says so or it clearly has no summaries."""
    if not options.prompts_only:
        try:
            return list(read(options))
        except NoSummaries as error:
            flags = {"prompts_only": True, "article_field": error.article_field}
            options = options.overridden(flags)
    return [x._replace(abstract="", references=(), is_prompt=True) for x in read(options)]


def usable_pairs(examples: Iterable[Example], origin: str) -> Pairs:
    """Drops the examples that lack a text, with a warning. Refuses a corpus with none left."""
    pairs = Pairs([], collections.Counter())
    for example in examples:
        if is_blank(example.article):
            pairs.skipped["no article"] += 1
        elif is_blank(example.abstract) and not example.is_prompt:
            pairs.skipped["no reference summary"] += 1
        else:
            pairs.examples.append(example)
    causes = describe_skipped(pairs.skipped)
    if len({example.is_prompt for example in pairs.examples}) > 1:
        prompt = next(example for example in pairs.examples if example.is_prompt)
        raise InputError(
            f"{origin}: the file of the row {prompt.id} has no summaries, but others have. Give"
            " each file the same columns, or give --prompts_only."
        )
    if not pairs.examples:
        found = f"no usable rows ({causes})" if causes else "empty"
        raise InputError(f"{origin}: {found}. Each row needs an article and its summary.")
    if causes:
        _log.warning("%s: skipped %d rows: %s.", origin, pairs.skipped.total(), causes)
    return pairs


def describe_skipped(skipped: Mapping[str, int]) -> str:
    """Returns counts by cause as a phrase like "2 with no article, 1 with no reference summary"."""
    return ", ".join(f"{count:,} with {cause}" for cause, count in skipped.items())
