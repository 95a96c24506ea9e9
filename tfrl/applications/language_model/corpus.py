"""Plain text as sentences of tokens, its splits and its vocabulary."""

import collections
import itertools
import logging
import sys
import unicodedata
from collections.abc import Iterable
from pathlib import Path

import regex

from tfrl.applications.language_model.config import Preparation, RunConfig, Tokens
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
from tfrl.text.patterns import SPACED_CHARACTER, UNSPACED, UNSPACED_CHARACTER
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
from tfrl.text.vocabulary import Vocabulary
from tfrl.training.solo import SPLIT_VERSION

_log = logging.getLogger(__name__)

Sentence = list[str]
_LONG_LINE = 10  # Tokens. A shorter line, like "Thank you.", may recur without being a copy.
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
    return {k: some for k, some in named.items() if some} if named["train"] else {"train": files}


def _sentences(files: Iterable[Path], config: RunConfig) -> list[Sentence]:
    lines = (line for file in files for line in read_lines(file, config.files.encoding))
    return [sentence for line in lines if (sentence := split(line, config.tokens))]


def lines_to_score(pattern: str, encoding: str) -> list[str]:
    """Of a corpus with named splits, its test files. Without a pattern, standard input."""
    if pattern:
        marks = marked_splits(files := _text_files(pattern))
        marks = marks if "test" in marks.values() else with_eval_resolved(marks)
        files = [file for file in files if marks[file] == "test"] or files
        _log.info("Scoring %s.", format_paths(files))
        lines = [line for file in files for line in read_lines(file, encoding)]
    else:
        data = read_stream(sys.stdin.buffer, Path("stdin"), "line")
        lines = decode(data, "stdin", encoding).split("\n")
    if not (lines := [line.strip() for line in lines if line.strip()]):
        raise InputError(f"{pattern or 'Standard input'}: no text. Give a sentence on each line.")
    return lines


def read_splits(
    config: RunConfig, split_version: int = SPLIT_VERSION
) -> tuple[dict[str, list[Sentence]], list[Sentence]]:
    """Returns the splits, and the lines from which a new vocabulary is counted."""
    pattern, shares = config.data_path, config.preparation
    files = files_by_split(_text_files(pattern)) if split_version > 1 else _version_1_files(pattern)
    splits = {name: _sentences(some, config) for name, some in files.items()}
    if "test" not in splits:
        splits["train"], splits["test"] = _hold_out(splits["train"], shares.test_fraction, 1)
    counted = splits["train"]
    if split_version > 1:
        splits["train"] = _without_copies(splits, "test", is_named="test" in files)
    if "valid" not in splits:
        splits["train"], splits["valid"] = _hold_out(
            splits["train"], shares.valid_fraction, _PASSAGES
        )
    if split_version > 1:
        splits["train"] = _without_copies(splits, "valid", is_named="valid" in files)
    if empty := [name for name in SPLITS if not splits[name]]:
        raise InputError(
            f"{config.data_path}: too few lines that differ, so the {empty[0]} split is empty."
            " Give more text, with a sentence on each line."
        )
    return {name: splits[name] for name in SPLITS}, counted


def _without_copies(splits: dict[str, list[Sentence]], held: str, is_named: bool) -> list[Sentence]:
    """Returns the training lines that are no copies of lines in the split `held`.

    An equal line that is long is always a copy. A short one is taken for a copy only if the split
    came from named files, and the line is no stock phrase: training has it just once.
    """
    counts = collections.Counter(map(tuple, splits["train"]))
    lines = map(tuple, splits[held])
    copies = {x for x in lines if len(x) >= _LONG_LINE or (is_named and counts[x] == 1)}
    kept = [sentence for sentence in splits["train"] if tuple(sentence) not in copies]
    if dropped := len(splits["train"]) - len(kept):
        _log.warning("Dropped %d training lines that are also in the %s split.", dropped, held)
    return kept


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
