"""Two files with a text per line, like `train.src` and `train.tgt`."""

import collections
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from tfrl.errors import InputError
from tfrl.files.reading import read_lines
from tfrl.text.config import CorpusOptions
from tfrl.text.examples import Example, Wanted, cleaned

_SIDES = {
    **dict.fromkeys(("src", "source", "article", "articles", "document", "input"), 0),
    **dict.fromkeys(
        ("tgt", "trg", "target", "title", "abstract", "summary", "summaries", "ref"), 1
    ),
}


def pair_up(files: Sequence[Path], neighbours: Sequence[Path]) -> list[tuple[Path, Path]]:
    """The pairs that hold any of `files`. Their names differ in one word, which tells the side."""
    sides: dict[tuple[object, ...], tuple[list[Path], ...]] = collections.defaultdict(
        lambda: ([], [])
    )
    for file in sorted({*files, *neighbours}):
        words = re.findall(
            r"[^\W\d_]+|\d+", file.name.lower().removesuffix(".gz").removesuffix(".tagged")
        )
        for index, word in enumerate(words):
            if word in _SIDES:
                sides[file.parent, *words[:index], None, *words[index + 1 :]][_SIDES[word]].append(
                    file
                )
    pairs, asked = [], set(files)
    for articles, summaries in sides.values():
        if articles and summaries and asked.intersection(articles + summaries):
            chosen = [[f for f in side if f in asked] or side for side in (articles, summaries)]
            if len(chosen[0] + chosen[1]) > 2:
                raise InputError(
                    f"{', '.join(map(str, chosen[0] + chosen[1]))}: cannot tell which two belong"
                    " together. Give one as --input and the other as --abstract_file."
                )
            pairs.append((chosen[0][0], chosen[1][0]))
    return pairs


def side_of(file: Path) -> str:
    """ "src" or "tgt", if the name leaves no doubt that it is half of a pair."""
    match = re.search(r"(?<![a-z])(src|tgt)(?![a-z])|\.(source|target)(\.gz)?$", file.name.lower())
    return "" if not match else "src" if (match[1] or match[2]) in ("src", "source") else "tgt"


def from_parallel(
    articles: Path, summaries: Path, options: CorpusOptions, wanted: Wanted
) -> Iterator[Example]:
    if wanted.group_field:
        raise InputError(f"{articles} has no columns. Leave --group_field out.")
    texts = [read_lines(file, options.files.encoding) for file in (articles, summaries)]
    longer, shorter = sorted(texts, key=len, reverse=True)
    while len(longer) > len(shorter) and not longer[-1].strip():
        longer.pop()
    if len(longer) != len(shorter):
        raise InputError(
            f"{articles} has {len(texts[0]):,} lines and {summaries} has {len(texts[1]):,}. They"
            " must pair up line by line."
        )
    for number, pair in enumerate(zip(*texts, strict=True), 1):
        if "".join(pair).strip():
            yield Example(f"{articles.name}:{number}", cleaned(pair[0]), cleaned(pair[1]))
