"""CNN/Daily Mail's `.story` files: an article, then each summary sentence after `@highlight`."""

import hashlib
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tfrl.errors import InputError
from tfrl.files.reading import read_lines, read_text
from tfrl.text.config import CorpusOptions
from tfrl.text.examples import Example, Wanted, cleaned

_log = logging.getLogger(__name__)

_ENDINGS = tuple(".!?'`\"’”)。！？")  # As the originals, a line without one gets a full stop.


def from_stories(
    files: Sequence[Path], options: CorpusOptions, wanted: Wanted
) -> Iterator[Example]:
    if wanted.group_field:
        raise InputError(f"{files[0]} has no columns. Leave --group_field out.")
    for file in files:
        text = cleaned(read_text(file, options.files.encoding, "text"))
        article, *highlights = re.split(r"(?m)^ *@highlight *$", text)
        yield Example(_name(file), _sentences(article), _sentences("\n".join(highlights)))


def by_split(
    files: Sequence[Path], lists: Mapping[Path, str], encoding: str = ""
) -> dict[str, list[Path]]:
    """A story is named by the SHA-1 of its URL, and each list of URLs belongs to a split."""
    splits = {
        hashlib.sha1(url.strip().encode(), usedforsecurity=False).hexdigest(): split
        for path, split in lists.items()
        for url in read_lines(path, encoding)
        if url.strip()
    }
    found: dict[str, list[Path]] = {}
    for file in files:
        found.setdefault(splits.get(_name(file), ""), []).append(file)
    folder, unlisted = next(iter(lists)).parent, found.pop("", [])
    if not found:
        raise InputError(f"{folder}: these lists name none of the stories. Check --url_lists.")
    if unlisted:
        _log.warning("%d stories are left out: no list in %s has them.", len(unlisted), folder)
    if missing := len(splits) - len(files) + len(unlisted):
        _log.warning("%d URLs in %s have no story.", missing, folder)
    return found


def _name(file: Path) -> str:
    return Path(file.name.removesuffix(".gz")).stem


def _sentences(text: str) -> str:
    lines = filter(None, map(str.strip, text.split("\n")))
    return "\n".join(line if line.endswith(_ENDINGS) else f"{line}." for line in lines)
