"""Sequences from column files, and a corpus's four shares."""

import collections
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfrl.applications.active_learning.config import RunConfig
from tfrl.applications.active_learning.sheet import Sentence
from tfrl.errors import InputError
from tfrl.files.reading import read_lines, suffix
from tfrl.text.sources import format_of, matches, split_of, visible_files

_log = logging.getLogger(__name__)

_SMALLEST_SHARE = 8


class Shares(NamedTuple):
    """Places in the corpus. No sequence is in two."""

    train: list[int]
    deployment: list[int]
    valid: list[int]
    test: list[int]


def read_columns(path: Path, encoding: str, is_labelled: bool) -> list[Sentence]:
    """The token comes first on a line and its label last. Blank lines end sequences."""
    rows = [line.split() for line in read_lines(path, encoding)]
    rows = [[] if row[:1] == ["-DOCSTART-"] else row for row in rows]
    widths = collections.Counter(len(row) for row in rows if row)
    usual = max(widths, key=widths.__getitem__, default=2)
    if is_labelled and usual == 1:
        raise InputError(
            f"{path}: no labels. Put a token and its label on each line, with a space."
        )
    blocks: list[list[list[str]]] = [[]]
    for number, row in enumerate(rows, 1):
        if row and len(row) != usual:
            other = "" if is_labelled else ", or give --pool_format=lines for a sequence per line"
            raise InputError(
                f"{path}, line {number}: {len(row)} columns, where most lines have {usual}. Mend or"
                f" remove it{other}."
            )
        blocks[-1].append(row) if row else blocks.append([])
    columns = (list(zip(*block, strict=True)) for block in blocks if block)
    return [Sentence(some[0], some[-1] if is_labelled else ()) for some in columns]


def read_unlabelled(pattern: str, config: RunConfig) -> list[Sentence]:
    files, encoding = _files(pattern), config.files.encoding
    if config.pool_format == "lines":
        lines = (line for file in files for line in read_lines(file, encoding))
        found = [Sentence(tuple(line.split())) for line in lines if line.strip()]
    else:
        found = [one for file in files for one in read_columns(file, encoding, False)]
    if len(found) < 2:
        raise InputError(
            f"{pattern}: fewer than two sequences. Put a blank line after each, or give"
            " --pool_format=lines for a sequence per line."
        )
    return found


def read_labelled(pattern: str, encoding: str) -> list[Sentence]:
    return _labelled(_files(pattern), encoding)


def read_corpus(config: RunConfig) -> tuple[list[Sentence], Shares]:
    """Beside a file named `train`, those named `test` give the test share, and come last."""
    files, encoding = _files(config.data_path), config.files.encoding
    if any(split_of(file.name) == "train" for file in files):
        own = _labelled((f for f in files if split_of(f.name) in ("train", "valid")), encoding)
        held = _labelled((f for f in files if split_of(f.name) == "test"), encoding)
    else:
        own, held = _labelled(files, encoding), []
    size = min(config.share_size, int(len(own) / (3 if held else 3.5)))
    if size < _SMALLEST_SHARE:
        raise InputError(
            f"{config.data_path}: only {len(own)} sequences. Give at least"
            f" {int(3.5 * _SMALLEST_SHARE)}, with a blank line after each."
        )
    if size < config.share_size:
        _log.warning("There are only %d sequences, so each share has %d.", len(own), size)
    random = np.random.default_rng(config.seed)
    order = random.permutation(len(own))
    test = len(own) + random.permutation(len(held)) if held else order[3 * size :]
    shares = *order[: 3 * size].reshape(3, size).tolist(), test[: size // 2].tolist()
    return own + held, Shares(*shares)


def _labelled(files: Iterable[Path], encoding: str) -> list[Sentence]:
    return [sentence for file in files for sentence in read_columns(file, encoding, True)]


def _files(pattern: str) -> list[Path]:
    files = [f for x in matches(pattern) for f in (visible_files(x, False) if x.is_dir() else [x])]
    if other := next((file for file in files if format_of(file) and suffix(file) != ".tsv"), None):
        raise InputError(f"{other}: not columns of text. Save it with a token on each line.")
    return files
