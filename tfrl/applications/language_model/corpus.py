"""Plain text as sentences of tokens, its splits and its vocabulary."""

import collections
import itertools
import sys
import unicodedata
from collections.abc import Iterable
from pathlib import Path

import regex

from tfrl.applications.language_model.config import Preparation, RunConfig, Tokens
from tfrl.errors import InputError
from tfrl.files.reading import decode, read_lines, suffix, unzipped
from tfrl.text.scripts import SPACED_CHARACTER, UNSPACED, UNSPACED_CHARACTER
from tfrl.text.sources import SPLITS, format_of, matches, split_of, visible_files
from tfrl.text.vocabulary import Vocabulary

Sentence = list[str]
_PASSAGES = 10  # Of validation. One would take from training whatever only that part is about.
_UNKNOWN = "<unk>"  # Penn Treebank and WikiText mark their rare words so.
_WORD = regex.compile(rf"{_UNKNOWN}|(?:{SPACED_CHARACTER}|')+|{UNSPACED_CHARACTER}|[^\s\p{{Cc}}]")
_NEEDLESS_SPACE = regex.compile(
    rf" (?=[,.;:!?)\]。，、！？])|(?<=[(\[。，、！？]) |(?<=[{UNSPACED}]) (?=[{UNSPACED}])"
)


def split(line: str, config: Tokens) -> Sentence:
    line = line.lower() if config.lowercase else line
    if config.tokenizer == "whitespace":
        return line.split()
    return list(_WORD.findall(unicodedata.normalize("NFC", line).replace("’", "'")))


def join(sentence: Sentence, config: Tokens) -> str:
    line = " ".join(sentence)
    return line if config.tokenizer == "whitespace" else str(_NEEDLESS_SPACE.sub("", line))


def files_by_split(pattern: str) -> dict[str, list[Path]]:
    """Names only count if one says `train`, so a lone `test.txt` is just text."""
    files = [f for one in matches(pattern) for f in (_texts(one) if one.is_dir() else [one])]
    for file in files:
        if format_of(file):
            raise InputError(f"{file}: not plain text. Give a file with a sentence on each line.")
    named = {name: [file for file in files if split_of(file.name) == name] for name in SPLITS}
    return {k: some for k, some in named.items() if some} if named["train"] else {"train": files}


def _texts(folder: Path) -> list[Path]:
    files = visible_files(folder, False)
    if texts := [
        f for f in files if suffix(f) == ".txt" or (split_of(f.name) and not format_of(f))
    ]:
        return texts
    raise InputError(f"{folder}: no .txt file is here. Give a file, or a glob in quotes.")


def _sentences(files: Iterable[Path], config: RunConfig) -> list[Sentence]:
    lines = (line for file in files for line in read_lines(file, config.files.encoding))
    return [sentence for line in lines if (sentence := split(line, config.tokens))]


def lines_to_score(pattern: str, encoding: str) -> list[str]:
    """Of a corpus with named splits, its test files. Without a pattern, standard input."""
    if pattern:
        splits = files_by_split(pattern)
        files = splits.get("test") or [file for some in splits.values() for file in some]
        lines = [line for file in files for line in read_lines(file, encoding)]
    else:
        data = unzipped(sys.stdin.buffer, Path("stdin"), "line")
        lines = decode(data, "stdin", encoding).split("\n")
    if not (lines := [line.strip() for line in lines if line.strip()]):
        raise InputError(f"{pattern or 'Standard input'}: no text. Give a sentence on each line.")
    return lines


def read_splits(config: RunConfig) -> tuple[dict[str, list[Sentence]], list[Sentence]]:
    """The splits, and what a vocabulary may count: the training files' lines but the test's."""
    files, shares = files_by_split(config.data_path), config.preparation
    splits = {name: _sentences(some, config) for name, some in files.items()}
    if "test" not in splits:
        splits["train"], splits["test"] = _hold_out(splits["train"], shares.test_fraction, 1)
    counted = splits["train"]
    if "valid" not in splits:
        splits["train"], splits["valid"] = _hold_out(counted, shares.valid_fraction, _PASSAGES)
    if empty := [name for name in SPLITS if not splits[name]]:
        raise InputError(
            f"{config.data_path}: too few lines, so the {empty[0]} split is empty. Give more text,"
            " with a sentence on each line."
        )
    return {name: splits[name] for name in SPLITS}, counted


def _hold_out(
    sentences: list[Sentence], fraction: float, passages: int
) -> tuple[list[Sentence], list[Sentence]]:
    """The rest, and the ends of that many equal parts. Single lines would flatter the model, since
    their neighbours are like them."""
    count = min(max(round(fraction * len(sentences)), 1), len(sentences))
    passages, held = min(passages, count), set[int]()
    for part in range(passages):
        end = (part + 1) * len(sentences) // passages
        held.update(range(end - (count + part) // passages, end))
    rest = [sentence for n, sentence in enumerate(sentences) if n not in held]
    return rest, [sentences[n] for n in sorted(held)]


def build_vocabulary(sentences: list[Sentence], config: Preparation) -> Vocabulary:
    counts = collections.Counter(itertools.chain.from_iterable(sentences))
    frequent = {word: n for word, n in counts.items() if n >= config.min_count and word != _UNKNOWN}
    if not frequent:
        raise InputError(f"No word occurs {config.min_count} times. Lower --min_count.")
    return Vocabulary.from_counts(frequent)
