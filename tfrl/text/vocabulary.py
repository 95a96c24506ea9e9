"""The special tokens, with the ids that the originals give them.

The vocabulary, and the originals' `vocab` file: `word count` lines, most frequent first.

Pretrained word vectors in the text formats of GloVe, word2vec and fastText.
"""

import dataclasses
import hashlib
import json
import logging
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tfrl.errors import InputError
from tfrl.files.reading import read_text, suffix
from tfrl.files.writing import write_text

_log = logging.getLogger(__name__)

UNK, PAD, START, STOP = range(4)
SPECIAL_WORDS = ("[UNK]", "[PAD]", "[START]", "[STOP]")


_RESERVED = frozenset((*SPECIAL_WORDS, "<s>", "</s>"))
_MOST_DIGITS = 100  # Python refuses to convert thousands.


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    counts: dict[str, int]  # In the order of their ids, without the special words.

    @property
    def words(self) -> list[str]:
        return [*SPECIAL_WORDS, *self.counts]

    def __len__(self) -> int:
        return len(SPECIAL_WORDS) + len(self.counts)

    def difference(self, other: "Vocabulary") -> str:
        """The first way in which its words are not `other`'s, or nothing."""
        for number, (own, theirs) in enumerate(zip(self.words, other.words, strict=False)):
            if own != theirs:
                return f"word {number} is {own!r}, not {theirs!r}"
        return f"size is {len(self):,}, not {len(other):,}" * (len(self) != len(other))

    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(self.words).encode()).hexdigest()

    def truncate(self, size: int) -> "Vocabulary":
        """The first `size` words, the special ones included; 0 keeps all."""
        if 0 < size <= len(SPECIAL_WORDS):
            raise InputError(f"--vocab_size={size} leaves no word beside the special ones.")
        kept = list(self.counts.items())[: size - len(SPECIAL_WORDS) if size else None]
        return Vocabulary(dict(kept))

    @classmethod
    def from_counts(cls, counts: dict[str, int]) -> Self:
        ranked = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
        return cls({word: count for word, count in ranked if word not in _RESERVED})

    @classmethod
    def read(cls, path: Path, encoding: str = "") -> Self:
        counts: dict[str, int] = {}
        skipped: dict[str, list[int]] = {}
        for number, line in enumerate(read_text(path, encoding).split("\n"), 1):
            # Only the ASCII space separates: real vocabularies have words with no-break spaces.
            fields = [field for field in line.split(" ") if field]
            if not fields:
                continue
            if len(fields) != 2 or not fields[1].isdecimal() or len(fields[1]) > _MOST_DIGITS:
                skipped.setdefault("are not `word count`", []).append(number)
            elif fields[0] in _RESERVED:
                skipped.setdefault("hold a special token", []).append(number)
            elif fields[0] in counts:
                skipped.setdefault("repeat a word", []).append(number)
            else:
                counts[fields[0]] = int(fields[1])
        if not counts:
            raise InputError(f"{path}: no words. Each line must be a word, a space and a count.")
        for cause, lines in skipped.items():
            _log.warning(
                "%s: skipped %d lines that %s, from line %d.", path, len(lines), cause, lines[0]
            )
        return cls(counts)

    def write(self, path: Path) -> None:
        write_text(path, "".join(f"{word} {count}\n" for word, count in self.counts.items()))


def read_embeddings(
    path: Path, vocabulary: Vocabulary, width: int, encoding: str = ""
) -> NDArray[np.float32]:
    """[V, width]. A word that the file lacks takes another case of itself, or else zeros."""
    if suffix(path) == ".bin":
        raise InputError(f"{path}: binary vectors are not read. Give the text (.vec or .txt) file.")
    wanted = {word.lower() for word in vocabulary.words}
    exact: dict[str, NDArray[np.float32]] = {}
    folded: dict[str, NDArray[np.float32]] = {}
    lines = enumerate(read_text(path, encoding).replace("\t", " ").split("\n"), 1)
    rows = ((number, line.strip(" ")) for number, line in lines if line.strip())
    is_first = True
    for number, line in rows:
        place, fields = f"{path}, line {number}", line.split(" ", 1)
        if is_first and all(field.isdecimal() for field in fields) and width > 1:
            continue  # word2vec's header: words and width.
        if is_first or fields[0].lower() in wanted:
            word, vector = _row(line, width, place, is_first)
            exact.setdefault(word, vector)
            folded.setdefault(word.lower(), vector)
        is_first = False
    found = [exact.get(word, folded.get(word.lower())) for word in vocabulary.words]
    count = sum(vector is not None for vector in found)
    if not count:
        raise InputError(f"{path}: holds none of the vocabulary's words. Check the file.")
    _log.info("%s has vectors for %d of %d words.", path, count, len(vocabulary.counts))
    return np.stack([np.zeros(width, np.float32) if v is None else v for v in found])


def _row(line: str, width: int, place: str, is_first: bool) -> tuple[str, NDArray[np.float32]]:
    """Later words may hold spaces, as some of GloVe's do. The first row shows the width."""
    fields = [field for field in line.split(" ") if field]
    if len(fields) <= width or (is_first and len(fields) > width + 1):
        remedy = f"Give --emb_dim={len(fields) - 1}" if is_first and fields[2:] else "Mend the line"
        raise InputError(
            f"{place}: {len(fields) - 1} numbers after the word, not {width}. {remedy}."
        )
    try:
        return " ".join(fields[:-width]), np.asarray_chkfinite(fields[-width:], np.float32)
    except ValueError as error:
        raise InputError(f"{place}: not a word and finite numbers ({error}). Mend it.") from None
