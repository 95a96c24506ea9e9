"""The vocabulary, and the originals' `vocab` file: `word count` lines, most frequent first."""

import dataclasses
import hashlib
import json
import logging
from pathlib import Path
from typing import Self

from tfrl.errors import InputError
from tfrl.files.atomic import write_text
from tfrl.files.reading import read_text
from tfrl.text.special import SPECIAL_WORDS

_log = logging.getLogger(__name__)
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

    def cut(self, size: int) -> "Vocabulary":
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
