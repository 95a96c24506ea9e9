"""The originals' `.bin` files: an 8-byte length, then a `tf.Example`, again and again."""

import re
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.message import DecodeError

from tfrl.errors import InputError
from tfrl.files.reading import read_bytes

_LENGTH_BYTES = 8


def read_records(path: Path) -> Iterator[tuple[str, str]]:
    """Each record's article and abstract, the latter with a sentence per line."""
    import tensorflow as tf  # Late, so that other formats are read without it.

    data = read_bytes(path)
    end = number = 0
    while end < len(data):
        number += 1
        start = end + _LENGTH_BYTES
        end = start + int.from_bytes(data[end:start], "little")
        place = f"{path}, record {number}"
        if end > len(data):
            raise InputError(f"{place}: cut short, or not a .bin file. Copy or make it again.")
        try:
            features = tf.train.Example.FromString(data[start:end]).features.feature
            if "article" not in features:
                raise InputError(f"{place}: no `article`; its features are {sorted(features)}.")
            article, abstract = (
                b" ".join(features[name].bytes_list.value).decode()
                for name in ("article", "abstract")
            )
        except (DecodeError, UnicodeDecodeError):
            raise InputError(f"{place}: not a tf.Example of UTF-8 text. Make it again.") from None
        sentences = (sentence.strip() for sentence in re.split("</?s>", abstract))
        yield article, "\n".join(filter(None, sentences))
