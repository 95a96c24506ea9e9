"""A corpus's usable pairs, or just its articles."""

import collections
import dataclasses
import logging
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from tfrl.errors import InputError
from tfrl.files.reading import Unit, decode, read_bytes, unzipped
from tfrl.text.config import CorpusOptions
from tfrl.text.examples import Example, Wanted, cleaned, is_blank
from tfrl.text.formats.parallel import side_of
from tfrl.text.sources import Source, format_of, listing, single, visible_files
from tfrl.text.splitting import text_key

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Pairs:
    examples: list[Example]
    skipped: collections.Counter[str]  # By cause.


def read_pairs(sources: Sequence[Source], options: CorpusOptions, group_field: str = "") -> Pairs:
    """The examples that have both texts. There is at least one."""
    pairs = Pairs([], collections.Counter())
    for source in sources:
        examples = list(source.read(options, Wanted(group_field=group_field)))
        if not examples and len(sources) > 1:
            _log.warning("%s is empty, and is skipped.", source.path)
        for example in examples:
            if is_blank(example.article):
                pairs.skipped["no article"] += 1
            elif is_blank(example.abstract):
                pairs.skipped["no reference summary"] += 1
            else:
                pairs.examples.append(example)
    place = f"{sources[0].path}" + f" and {len(sources) - 1} more files" * (len(sources) > 1)
    causes = described(pairs.skipped)
    if not pairs.examples:
        found = f"no usable rows ({causes})" if causes else "empty"
        raise InputError(f"{place}: {found}. Each row needs an article and its summary.")
    if causes:
        _log.warning("%s: skipped %d rows: %s.", place, pairs.skipped.total(), causes)
    return pairs


def without_held_out(training: Pairs, held_out: Iterable[Example], place: str) -> Pairs:
    """Drops and counts the training examples whose article is also in a held-out split."""
    held = {text_key(example.article) for example in held_out}
    kept = [example for example in training.examples if text_key(example.article) not in held]
    if not kept:
        raise InputError(
            f"{place}: every training article is also in the valid or test split. Give each split"
            " its own rows, or give `tfrl prepare` one file to divide."
        )
    if dropped := len(training.examples) - len(kept):
        _log.warning("%s: dropped %d training rows that are also held out.", place, dropped)
    return Pairs(kept, training.skipped + collections.Counter({"a held-out article": dropped}))


def described(skipped: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} with {cause}" for cause, count in skipped.items())


def article_files(path: Path) -> list[Path]:
    """A folder stands for all its files, except those of summaries."""
    if not path.is_dir():
        return [path]
    files = visible_files(path, True)
    if summaries := [file for file in files if not format_of(file) and side_of(file) == "tgt"]:
        _log.warning("Files of summaries are not read: %s.", listing(summaries))
    return [file for file in files if file not in summaries]


def read_articles(file: Path, options: CorpusOptions, lines: bool | None) -> list[Example]:
    """Every row, the empty too. Plain text is one article, unless `lines` or its name say so."""
    if format_of(file):
        return list(single(file).read(options, Wanted(abstracts=False)))
    if lines is None and (lines := side_of(file) == "src"):
        _log.info("%s: reading an article from each line. --nolines changes that.", file)
    unit: Unit = "line" if lines else "text"
    if file == Path("-"):
        name, data = "stdin", unzipped(sys.stdin.buffer, Path("stdin"), unit)
    else:
        name, data = str(file), read_bytes(file, unit)
    text = decode(data, name, options.files.encoding)
    if not lines:
        return [Example(name, cleaned(text))]
    rows = enumerate(text.removesuffix("\n").split("\n"), 1)
    return [Example(f"{name}:{number}", cleaned(line)) for number, line in rows]
