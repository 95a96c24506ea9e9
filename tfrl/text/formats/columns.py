"""Which of a file's columns hold the article, the summary and the rest."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tfrl.errors import InputError
from tfrl.files.limits import MAX_COLUMNS
from tfrl.text.config import CorpusOptions
from tfrl.text.examples import Wanted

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


class Columns(NamedTuple):
    """Names as `normalise` gives them; empty where there is no such column."""

    article: str
    abstract: str
    references: tuple[str, ...]
    has_alternatives: bool  # Whether a list of summaries is not one summary's sentences.
    id: str
    group: str

    @property
    def required(self) -> list[str]:
        return [name for name in (self.article, self.abstract, self.group) if name]


def normalise(name: str) -> str:
    return name.strip().casefold()


@dataclasses.dataclass(frozen=True)
class Sheet:
    place: str
    header: Sequence[str]  # As written, without the unnamed.
    sample: Sequence[Mapping[str, Any]]  # Some rows, by normalised names.

    @functools.cached_property
    def names(self) -> list[str]:
        return [normalise(name) for name in self.header]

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
        count = self.names.count(normalise(name))
        if name and count != 1:
            cause = "several columns are" if count else "no column is"
            raise self._refusal(f"{cause} named {name!r} (--{flag})")
        return normalise(name)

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
            cells = (row.get(normalise(name)) for row in self.sample)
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
