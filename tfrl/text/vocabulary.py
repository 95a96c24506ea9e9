"""Words: the characters that make them up, the vocabulary, and pretrained vectors for it.

The special tokens have the ids that the originals give them. A `vocab` file is theirs too: it has a
line `word count` for each word, with the most frequent first.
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

# Patterns on which the tokenizer, the detokenizer and the metrics must agree. They are strings in
# the syntax that `regex` and TensorFlow's RE2 have in common.
SENTENCE_END = "[.!?。！？]"
# Scripts that are written without spaces, and so are split into characters. It goes inside [].
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}ー"
UNSPACED_CHARACTER = rf"[{UNSPACED}]\p{{M}}*"
# A letter of any other script, a digit, or a combining mark.
SPACED_CHARACTER = rf"(?:[^\P{{L}}{UNSPACED}]|[\p{{N}}\p{{M}}])"

UNK, PAD, START, STOP = range(4)
SPECIAL_WORDS = ("[UNK]", "[PAD]", "[START]", "[STOP]")
_RESERVED = frozenset((*SPECIAL_WORDS, "<s>", "</s>"))
_MAX_DIGITS = 100  # Python refuses to convert a number of thousands of digits.


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """The words that a model can generate, with their counts in the training data."""

    counts: dict[str, int]  # In the order of their ids, without the special words.

    @property
    def words(self) -> list[str]:
        """Every word in the order of the ids, beginning with the special ones."""
        return [*SPECIAL_WORDS, *self.counts]

    def __len__(self) -> int:
        return len(SPECIAL_WORDS) + len(self.counts)

    def difference(self, other: "Vocabulary") -> str:
        """Describes the first difference between two lists of words, or returns "" if equal."""
        for number, (word, other_word) in enumerate(zip(self.words, other.words, strict=False)):
            if word != other_word:
                return f"word {number} is {word!r}, not {other_word!r}"
        return f"size is {len(self):,}, not {len(other):,}" if len(self) != len(other) else ""

    def fingerprint(self) -> str:
        """Returns a digest of the words and their ids, which ignores the counts."""
        return hashlib.sha256(json.dumps(self.words).encode()).hexdigest()

    def truncate(self, size: int) -> "Vocabulary":
        """Returns the first `size` words, the special ones included. A size of 0 keeps all."""
        if 0 < size <= len(SPECIAL_WORDS):
            raise InputError(f"--vocab_size={size} leaves no word beside the special ones.")
        kept = list(self.counts.items())[: size - len(SPECIAL_WORDS) if size else None]
        return Vocabulary(dict(kept))

    @classmethod
    def from_counts(cls, counts: dict[str, int]) -> Self:
        """Orders words by falling count, then alphabetically. Special tokens are left out."""
        ranked = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
        return cls({word: count for word, count in ranked if word not in _RESERVED})

    @classmethod
    def read(cls, path: Path, encoding: str = "") -> Self:
        """Reads a `vocab` file. Bad lines, repeats and special tokens are skipped and logged."""
        counts: dict[str, int] = {}
        skipped: dict[str, list[int]] = {}
        for number, line in enumerate(read_text(path, encoding).split("\n"), 1):
            # Only the ASCII space separates: real vocabularies have words with no-break spaces.
            fields = [field for field in line.split(" ") if field]
            if not fields:
                continue
            if len(fields) != 2 or not fields[1].isdecimal() or len(fields[1]) > _MAX_DIGITS:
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
            message = "%s: skipped %d lines that %s, from line %d."
            _log.warning(message, path, len(lines), cause, lines[0])
        return cls(counts)

    def write(self, path: Path) -> None:
        """Writes a `vocab` file atomically."""
        write_text(path, "".join(f"{word} {count}\n" for word, count in self.counts.items()))


def read_embeddings(
    path: Path, vocabulary: Vocabulary, width: int, encoding: str = ""
) -> NDArray[np.float32]:
    """Returns word vectors [V, width] from a text file of GloVe, word2vec or fastText.

    A word that the file lacks takes the vector of the same word in another case, or else zeros.
    """
    if suffix(path) == ".bin":
        raise InputError(f"{path}: binary vectors are not read. Give the text (.vec or .txt) file.")
    needed = {word.lower() for word in vocabulary.words}
    exact: dict[str, NDArray[np.float32]] = {}
    folded: dict[str, NDArray[np.float32]] = {}
    lines = enumerate(read_text(path, encoding).replace("\t", " ").split("\n"), 1)
    rows = ((number, line.strip(" ")) for number, line in lines if line.strip())
    is_first = True
    for number, line in rows:
        place, fields = f"{path}, line {number}", line.split(" ", 1)
        if is_first and all(field.isdecimal() for field in fields) and width > 1:
            continue  # word2vec's header gives the number of words and their width.
        if is_first or fields[0].lower() in needed:
            word, vector = _parse_vector(line, width, place, is_first)
            exact.setdefault(word, vector)
            folded.setdefault(word.lower(), vector)
        is_first = False
    found = [exact.get(word, folded.get(word.lower())) for word in vocabulary.words]
    count = len([vector for vector in found if vector is not None])
    if not count:
        raise InputError(f"{path}: holds none of the vocabulary's words. Check the file.")
    _log.info("%s has vectors for %d of %d words.", path, count, len(vocabulary.counts))
    return np.stack([np.zeros(width, np.float32) if v is None else v for v in found])


def _parse_vector(
    line: str, width: int, place: str, is_first: bool
) -> tuple[str, NDArray[np.float32]]:
    """Returns a line's word and vector.

    The first line must have exactly `width` numbers. Later words may hold spaces, as GloVe's do.
    """
    fields = [field for field in line.split(" ") if field]
    if len(fields) <= width or (is_first and len(fields) > width + 1):
        count = len(fields) - 1
        remedy = f"Give --emb_dim={count}" if is_first and count > 1 else "Mend the line"
        raise InputError(f"{place}: {count} numbers after the word, not {width}. {remedy}.")
    try:
        return " ".join(fields[:-width]), np.asarray_chkfinite(fields[-width:], np.float32)
    except ValueError as error:
        raise InputError(
            f"{place}: not a word and finite numbers ({error}). Fix that line."
        ) from None
