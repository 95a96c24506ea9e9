"""Files of `tf.Example`s: TFRecord, and the originals' `.bin`, where each follows its length."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from tfrl.errors import InputError
from tfrl.files.limits import check_record
from tfrl.files.reading import read_bytes
from tfrl.text.examples import Example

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
