"""The language model's data: tokenizing plain text, splitting it, and encoding it as ids."""

import collections
import itertools
import logging
import math
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import regex
from numpy.typing import NDArray

from tfrl.applications.language_model.config import (
    CorpusConfig,
    LanguageModelConfig,
    TokenizerConfig,
)
from tfrl.errors import InputError
from tfrl.files.reading import (
    decode,
    expand_glob,
    format_paths,
    read_lines,
    read_stream,
    suffix,
    visible_files,
)
from tfrl.text.sources import format_of
from tfrl.text.splits import (
    SPLITS,
    files_by_split,
    input_files,
    marked_splits,
    split_of,
    version_1_split_of,
    with_eval_resolved,
)
from tfrl.text.vocabulary import (
    PAD,
    SPACED_CHARACTER,
    SPECIAL_WORDS,
    STOP,
    UNK,
    UNSPACED,
    UNSPACED_CHARACTER,
    Vocabulary,
)
from tfrl.training.run_dir import SPLIT_VERSION

_log = logging.getLogger(__name__)

Sentence = list[str]
_LONG_LINE = 10  # Tokens. A shorter line, like "Thank you.", may recur without being a copy.
# A single validation passage would take from training whatever only that part is about.
_VALID_PASSAGES = 10
UNKNOWN = "<unk>"  # Penn Treebank and WikiText mark their rare words so.
_WORD = regex.compile(rf"{UNKNOWN}|(?:{SPACED_CHARACTER}|')+|{UNSPACED_CHARACTER}|[^\s\p{{Cc}}]")
_NEEDLESS_SPACE = regex.compile(
    rf" (?=[,.;:!?)\]。，、！？])|(?<=[(\[。，、！？]) |(?<=[{UNSPACED}]) (?=[{UNSPACED}])"
)


def tokenize(line: str, config: TokenizerConfig) -> Sentence:
    """Splits a line into words and punctuation, or only at white space."""
    line = line.lower() if config.lowercase else line
    if config.tokenizer == "whitespace":
        return line.split()
    return list(_WORD.findall(unicodedata.normalize("NFC", line).replace("’", "'")))


def detokenize(sentence: Sentence, config: TokenizerConfig) -> str:
    """Joins tokens into a line, without the spaces that `tokenize` would have added."""
    line = " ".join(sentence)
    return line if config.tokenizer == "whitespace" else str(_NEEDLESS_SPACE.sub("", line))


def _text_files(pattern: str) -> list[Path]:
    files = input_files(pattern, _is_text)
    if not files:
        raise InputError(f"{pattern}: no .txt file is here. Give a file, or a glob in quotes.")
    for file in files:
        if format_of(file):
            raise InputError(f"{file}: not plain text. Give a file with a sentence on each line.")
    return files


def _is_text(file: Path) -> bool:
    return suffix(file) == ".txt" or bool(split_of(file.name) and not format_of(file))


def _version_1_files(pattern: str) -> dict[str, list[Path]]:
    """Returns the files of a run of split version 1, where names only count beside `train`."""
    files = []
    for match in expand_glob(pattern):
        inside = visible_files(match, False) if match.is_dir() else [match]
        for file in inside:
            is_named = version_1_split_of(file.name) and not format_of(file)
            if file == match or suffix(file) == ".txt" or is_named:
                files.append(file)
    named = {name: [f for f in files if version_1_split_of(f.name) == name] for name in SPLITS}
    return {k: part for k, part in named.items() if part} if named["train"] else {"train": files}


def _sentences(files: Iterable[Path], config: LanguageModelConfig) -> list[Sentence]:
    lines = (line for file in files for line in read_lines(file, config.files.encoding))
    return [sentence for line in lines if (sentence := tokenize(line, config.tokens))]


def lines_to_score(pattern: str, encoding: str) -> list[str]:
    """Returns the lines of the files that match, or without a pattern those of standard input.

    Of a corpus with named splits, it reads only the test files. Blank lines are kept.
    """
    if pattern:
        files = _text_files(pattern)
        marks = marked_splits(files)
        marks = marks if "test" in marks.values() else with_eval_resolved(marks)
        files = [file for file in files if marks[file] == "test"] or files
        _log.info("Scoring %s.", format_paths(files))
        lines = [line for file in files for line in read_lines(file, encoding)]
    else:
        data = read_stream(sys.stdin.buffer, Path("stdin"), "line")
        lines = decode(data, "stdin", encoding).removesuffix("\n").split("\n")
    lines = [line.strip() for line in lines]
    if not any(lines):
        raise InputError(f"{pattern or 'Standard input'}: no text. Give a sentence on each line.")
    return lines


def read_splits(
    config: LanguageModelConfig, split_version: int = SPLIT_VERSION
) -> tuple[dict[str, list[Sentence]], list[Sentence]]:
    """Returns the splits train, valid and test, and the lines to count a new vocabulary from.

    A split that has no files of its own is held out of the training text.
    """
    pattern, corpus = config.data_path, config.corpus
    files = files_by_split(_text_files(pattern)) if split_version > 1 else _version_1_files(pattern)
    splits = {name: _sentences(part, config) for name, part in files.items()}
    if "test" not in splits:
        splits["train"], splits["test"] = _hold_out(splits["train"], corpus.test_fraction, 1)
    vocab_sentences = splits["train"]
    if split_version > 1:
        splits["train"] = _without_copies(splits, "test", is_named="test" in files)
    if "valid" not in splits:
        splits["train"], splits["valid"] = _hold_out(
            splits["train"], corpus.valid_fraction, _VALID_PASSAGES
        )
    if split_version > 1:
        splits["train"] = _without_copies(splits, "valid", is_named="valid" in files)
    if empty := [name for name in SPLITS if not splits[name]]:
        raise InputError(
            f"{config.data_path}: too few lines that differ, so the {empty[0]} split is empty."
            " Give more text, with a sentence on each line."
        )
    return {name: splits[name] for name in SPLITS}, vocab_sentences


def _without_copies(
    splits: dict[str, list[Sentence]], held_out: str, is_named: bool
) -> list[Sentence]:
    """Returns the training lines that are no copies of lines in the split `held_out`.

    An equal line that is long is always a copy. A short one is taken for a copy only if the split
    came from named files, and the line is no stock phrase: training has it just once.
    """
    counts = collections.Counter(map(tuple, splits["train"]))
    lines = map(tuple, splits[held_out])
    copies = {x for x in lines if len(x) >= _LONG_LINE or (is_named and counts[x] == 1)}
    kept = [sentence for sentence in splits["train"] if tuple(sentence) not in copies]
    if dropped := len(splits["train"]) - len(kept):
        _log.warning("Dropped %d training lines that are also in the %s split.", dropped, held_out)
    return kept


def _hold_out(
    sentences: list[Sentence], fraction: float, passages: int
) -> tuple[list[Sentence], list[Sentence]]:
    """Returns the sentences that are left, and the `fraction` of them that is held out.

    Those are the ends of `passages` equal parts of the text. Scattered single lines would flatter
    the model, since their neighbours are like them.
    """
    count = min(max(round(fraction * len(sentences)), 1), len(sentences))
    passages, held_out = min(passages, count), set[int]()
    for part in range(passages):
        end = (part + 1) * len(sentences) // passages
        held_out.update(range(end - (count + part) // passages, end))
    rest = [sentence for n, sentence in enumerate(sentences) if n not in held_out]
    return rest, [sentences[n] for n in sorted(held_out)]


def build_vocabulary(sentences: list[Sentence], config: CorpusConfig) -> Vocabulary:
    """Returns the most frequent words, within --vocab_size and --min_count."""
    counts = collections.Counter(itertools.chain.from_iterable(sentences))
    frequent = {word: n for word, n in counts.items() if n >= config.min_count and word != UNKNOWN}
    if not frequent:
        raise InputError(f"No word occurs {config.min_count} times. Lower --min_count.")
    return Vocabulary.from_counts(frequent).truncate(config.vocab_size)


class EncodedSentences:
    """Each sentence's targets, which are its words' ids and STOP, in rows of at most `max_length`.

    A longer sentence is truncated or, with `keep_all`, divided into passages of similar length.
    Each passage is then a row, and only the last ends in STOP.
    """

    def __init__(
        self,
        sentences: Sequence[Sequence[str]],
        vocabulary: Vocabulary,
        max_length: int,
        keep_all: bool = False,
    ) -> None:
        ids = {word: i for i, word in enumerate(vocabulary.counts, len(SPECIAL_WORDS))}
        whole = [[*(ids.get(word, UNK) for word in words), STOP] for words in sentences]
        divided = [_passages(row, max_length) if keep_all else [row[:max_length]] for row in whole]
        rows = list(itertools.chain.from_iterable(divided))
        self.passages = [len(passages) for passages in divided]  # How many rows each sentence has.
        self.lengths = np.array([len(row) for row in rows])
        self._ids = np.fromiter(itertools.chain.from_iterable(rows), np.int32)
        self._starts = np.cumsum(self.lengths) - self.lengths
        self.truncated = 0 if keep_all else sum(len(row) > max_length for row in whole)
        self.unknown_rate = float((self._ids == UNK).sum() / max((self._ids != STOP).sum(), 1))

    def __len__(self) -> int:
        return len(self.lengths)

    def padded(self, indices: NDArray[np.integer], width: int) -> NDArray[np.int32]:
        """Returns the rows `indices` [B] as [B, width], filled with PAD."""
        mask = np.arange(width) < self.lengths[indices, None]
        positions = np.where(mask, self._starts[indices, None] + np.arange(width), 0)
        return np.where(mask, self._ids[positions], PAD).astype(np.int32)


def _passages(row: list[int], max_length: int) -> list[list[int]]:
    count = math.ceil(len(row) / max_length)
    return [row[n * len(row) // count : (n + 1) * len(row) // count] for n in range(count)]
