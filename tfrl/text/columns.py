"""Which of a file's columns hold the article, the summary and the rest."""

from collections.abc import Iterable
from typing import NamedTuple

from tfrl.errors import InputError
from tfrl.text.config import CorpusOptions

_CONVENTIONAL_PAIRS = (("article", "abstract"), ("source", "target"))
_ARTICLE_NAMES = ("article", "source", "document", "text", "ctext", "content", "body", "dialogue")
_SUMMARY_NAMES = (
    "abstract",
    "target",
    "summary",
    "highlights",
    "headline",
    "headlines",
    "title",
    "text",
)
_REFERENCES_NAMES = ("references", "annotations")


class Wanted(NamedTuple):
    """What a reader needs beside the articles."""

    abstracts: bool = True
    group_field: str = ""


class Columns(NamedTuple):
    """Names as `normalise` gives them; empty where there is no such column."""

    article: str
    abstract: str
    references: str
    group: str

    @property
    def required(self) -> list[str]:
        return [name for name in (self.article, self.abstract, self.group) if name]


def normalise(name: str) -> str:
    return name.strip().casefold()


def choose(header: Iterable[str], options: CorpusOptions, wanted: Wanted, place: str) -> Columns:
    shown = [name.strip() for name in header if name.strip()]
    names = [normalise(name) for name in shown]
    listing = "Its columns are: " + ", ".join(repr(name[:40]) for name in shown[:30])

    def named(flag: str, name: str) -> str:
        count = names.count(normalise(name))
        if name and count != 1:
            cause = "several columns are" if count else "no column is"
            raise InputError(f"{place}: {cause} named {name!r} (--{flag}). {listing}.")
        return normalise(name)

    def only(plausible: Iterable[str], taken: str) -> str:
        found = [name for name in names if name in plausible and name != taken]
        return found[0] if len(found) == 1 else ""

    article = named("article_field", options.article_field)
    abstract = named("abstract_field", options.abstract_field)
    for pair in _CONVENTIONAL_PAIRS:
        if article in ("", pair[0]) and abstract in ("", pair[1]) and set(pair) <= set(names):
            article, abstract = named("article_field", pair[0]), named("abstract_field", pair[1])
    if not wanted.abstracts:
        article = article or only(["article"], "")
    article = article or only(_ARTICLE_NAMES, abstract)
    abstract = (abstract or only(_SUMMARY_NAMES, article)) if wanted.abstracts else ""
    missing = {
        "--article_field": not article,
        "--abstract_field": wanted.abstracts and not abstract,
    }
    if flags := [flag for flag, is_missing in missing.items() if is_missing]:
        raise InputError(
            f"{place}: cannot tell which columns to read. Give {' and '.join(flags)}. {listing}."
        )
    references = only(_REFERENCES_NAMES, abstract) if wanted.abstracts else ""
    return Columns(article, abstract, references, named("group_field", wanted.group_field))
