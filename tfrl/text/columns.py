"""Decides which columns of a table hold the articles and the summaries."""

import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import regex

from tfrl.errors import InputError
from tfrl.files.reading import MAX_COLUMNS
from tfrl.files.tables import Row
from tfrl.text.config import CorpusOptions

SAMPLE_ROWS = 200  # The rows on which column detection measures lengths.
_CONVENTIONAL_PAIRS = (("article", "abstract"), ("source", "target"), ("src", "tgt"))
_ARTICLE_NAMES = {"article", "source", "document", "ctext", "content", "body", "dialogue", "story"}
SUMMARY_NAMES = {"abstract", "target", "summary", "summaries", "highlights", "tldr"}
SUMMARY_NAMES |= {"headline", "headlines", "title", "subject"}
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
# Two words, or some letters of a script that is written without spaces.
_PHRASE = regex.compile(r"\p{L}\S* +\S*\p{L}|[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]{5}")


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
        named = [name for name in _REFERENCE_NAMES if name in self._names and name != abstract]
        listed = [name for name in named if self._holds_text(name)]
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
        if (SUMMARY_NAMES | _AMBIGUOUS_NAMES).intersection(_words(name)):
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
        found = self._candidates(SUMMARY_NAMES | _AMBIGUOUS_NAMES, {article, *too_long})
        return found[0] if found and found[1:] == _numbered_after(found[0], found) else ""

    def _find_id(self) -> str:
        """Returns `id`, else a column like `paper_id` whose values are distinct, else ""."""
        named = (name for name in self._names if _words(name)[-1:] in (["id"], ["guid"], ["fname"]))
        names = [name for name in named if self._holds_text(name)]
        if "id" in names:
            return "id"
        for name in names:
            values = (str(row.get(name)) for row in self._sample)
            if len(set(values)) == len(self._sample):
                return name
        return ""

    def _holds_text(self, name: str) -> bool:
        """Tells whether a column's sampled cells hold only text, numbers or chat messages."""
        cells = (row.get(name) for row in self._sample)
        items = (x for cell in cells for x in (cell if isinstance(cell, list) else [cell]))
        others = (x for x in items if not (isinstance(x, dict) and "role" in x))
        return not any(isinstance(item, dict | list | bytes) for item in others)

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
