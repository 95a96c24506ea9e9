"""A corpus: which files it has, which split each belongs to, and their usable pairs."""

import collections
import dataclasses
import glob
import logging
import re
from pathlib import Path

from tfrl.errors import InputError
from tfrl.files.reading import suffix
from tfrl.text.columns import Wanted
from tfrl.text.config import CorpusOptions
from tfrl.text.examples import RECORDS, SUFFIXES, Example, is_blank, read_examples

_log = logging.getLogger(__name__)

SPLITS = ("train", "valid", "test")
_SPLIT_OF_NAME = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclasses.dataclass(frozen=True)
class Pairs:
    examples: list[Example]
    skipped: collections.Counter[str]  # By cause.


def find_files(pattern: str) -> list[Path]:
    """The corpus files of a path, a folder or a glob."""
    path = Path(pattern)
    if path.is_dir():
        files = [file for file in path.iterdir() if suffix(file) in SUFFIXES]
        files = [file for file in files if not file.name.startswith(".")]
        if not files:
            raise InputError(f"{path}: no file here ends in {', '.join(SUFFIXES)}. Check the path.")
    else:
        files = [path] if path.exists() else [Path(name) for name in glob.glob(pattern)]  # noqa: PTH207
        if not files:
            raise InputError(f"{pattern}: no such file or folder. Check the path.")
    return sorted(files)


def split_of(path: Path) -> str:
    """The split that a whole word of the file's name gives, the last if several do, or ""."""
    named = [_SPLIT_OF_NAME.get(word) for word in re.findall("[a-z]+", path.name.lower())]
    return next(filter(None, reversed(named)), "")


def is_pretokenized(files: list[Path]) -> bool:
    return all(suffix(file) == RECORDS for file in files)


def read_pairs(files: list[Path], options: CorpusOptions, group_field: str = "") -> Pairs:
    """The examples that have both texts. There is at least one."""
    pairs = Pairs([], collections.Counter())
    for file in files:
        examples = list(read_examples(file, options, Wanted(group_field=group_field)))
        if not examples and len(files) > 1:
            _log.warning("%s is empty.", file)
        for example in examples:
            if is_blank(example.article):
                pairs.skipped["no article"] += 1
            elif is_blank(example.abstract):
                pairs.skipped["no reference summary"] += 1
            else:
                pairs.examples.append(example)
    place = f"{files[0]}" + (f" and {len(files) - 1} more files" if len(files) > 1 else "")
    causes = ", ".join(f"{count} with {cause}" for cause, count in pairs.skipped.items())
    if not pairs.examples:
        found = f"no usable rows ({causes})" if causes else "empty"
        raise InputError(f"{place}: {found}. Each row needs an article and its summary.")
    if causes:
        _log.warning("%s: skipped %d rows: %s.", place, pairs.skipped.total(), causes)
    return pairs
