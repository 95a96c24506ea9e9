"""Two files with a text per line, like `train.src` and `train.tgt`.

Files of `tf.Example`s: TFRecord, and the originals' `.bin`, where each follows its length.

CNN/Daily Mail's `.story` files: an article, then each summary sentence after `@highlight`.
"""

import collections
import hashlib
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from tfrl.errors import InputError
from tfrl.files.reading import check_record, read_bytes, read_lines, read_text
from tfrl.text.config import CorpusOptions
from tfrl.text.examples import Example, Wanted
from tfrl.text.patterns import clean_text

_log = logging.getLogger(__name__)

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
            yield Example(f"{articles.name}:{number}", clean_text(pair[0]), clean_text(pair[1]))


_LENGTH_BYTES, _CHECKSUM_BYTES = 8, 4
_NOT_BIN = "cut short, or not a .bin file. Copy or make it again."
_NOT_TFRECORD = "damaged, or not TFRecord. Copy it again; a compressed file's name must end in .gz."


def from_bin(path: Path) -> Iterator[Example]:
    """The text is already tokenized, and is kept so."""
    for number, record in enumerate(_records(path, 0, _NOT_BIN), 1):
        place = f"{path}, record {number}"
        features = _features(record, place)
        if "article" not in features:
            raise InputError(f"{place}: no `article`; its features are {sorted(features)}.")
        article, abstract = (
            " ".join(map(str, features.get(n, ()))) for n in ("article", "abstract")
        )
        sentences = (sentence.strip() for sentence in re.split("</?s>", abstract))
        yield Example(f"{path.name}:{number}", article, "\n".join(filter(None, sentences)))


def tfrecord_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    for _ in _records(path, _CHECKSUM_BYTES, _NOT_TFRECORD):
        pass  # TensorFlow verifies the checksums, but knows no limits.
    import tensorflow as tf

    compression, number = "GZIP" if path.suffix.lower() == ".gz" else "", 0
    try:
        records = tf.data.TFRecordDataset(str(path.absolute()), compression).as_numpy_iterator()
        for number, record in enumerate(records, 1):
            features = _features(record, f"{path}, record {number}").items()
            yield f"record {number}", {k: v[0] if len(v) == 1 else v for k, v in features}
    except tf.errors.OpError:
        raise InputError(f"{path}, record {number + 1}: {_NOT_TFRECORD}") from None


def _records(path: Path, checksum_bytes: int, damage: str) -> Iterator[bytes]:
    """A checksum follows both the length and the record."""
    data = read_bytes(path, "")
    end = number = 0
    while end < len(data):
        number += 1
        start = end + _LENGTH_BYTES + checksum_bytes
        size = int.from_bytes(data[end : end + _LENGTH_BYTES], "little")
        end = start + size + checksum_bytes
        if end > len(data):
            raise InputError(f"{path}, record {number}: {damage}")
        check_record(size, f"{path}, record {number}", "record")
        yield data[start : start + size]


def _features(record: bytes, place: str) -> dict[str, list[Any]]:
    import tensorflow as tf  # Late, so that other formats are read without it.

    try:
        return {
            name: [*map(bytes.decode, feature.bytes_list.value), *feature.int64_list.value]
            for name, feature in tf.train.Example.FromString(record).features.feature.items()
        }
    except (DecodeError, UnicodeDecodeError):
        raise InputError(f"{place}: not a tf.Example of UTF-8 text. Make it again.") from None


_ENDINGS = tuple(".!?'`\"’”)。！？")  # As the originals, a line without one gets a full stop.


def from_stories(
    files: Sequence[Path], options: CorpusOptions, wanted: Wanted
) -> Iterator[Example]:
    if wanted.group_field:
        raise InputError(f"{files[0]} has no columns. Leave --group_field out.")
    for file in files:
        text = clean_text(read_text(file, options.files.encoding, "text"))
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
