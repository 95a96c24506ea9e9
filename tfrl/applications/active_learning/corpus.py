"""Sequences from column files, and a corpus's four shares."""

import collections
import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfrl.applications.active_learning.config import RunConfig
from tfrl.applications.active_learning.sheet import Sentence
from tfrl.errors import InputError
from tfrl.files.reading import expand_glob, read_lines, suffix, visible_files
from tfrl.text.sources import format_of
from tfrl.text.splits import (
    files_by_split,
    hash_position,
    input_files,
    split_by_hash,
    version_1_split_of,
)
from tfrl.training.solo import SPLIT_VERSION

_log = logging.getLogger(__name__)

_SMALLEST_SHARE = 8
_AMPLE_SHARE = 40  # A share that the hash leaves smaller than this borrows from the others.
_WEIGHTS = {"train": 2, "deployment": 2, "valid": 2, "test": 1}  # The shares' relative sizes.


class Shares(NamedTuple):
    """Places in the corpus. Only `train` and `deployment` may hold equal sequences."""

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


def read_corpus(
    config: RunConfig, split_version: int = SPLIT_VERSION
) -> tuple[list[Sentence], Shares]:
    """Returns the sequences of the training, validation and test files in turn, and their shares.

    Files that are named as validation or test data give that share. The other shares are taken
    from the training files, by a hash of the seed and each sequence's tokens.
    """
    if split_version == 1:
        return _version_1_corpus(config)
    sentences, named = list[Sentence](), {}
    for name, files in files_by_split(_files(config.data_path)).items():
        start = len(sentences)
        sentences += _labelled(files, config.files.encoding)
        named[name] = list(range(start, len(sentences)))
    texts, training = [" ".join(sentence.tokens) for sentence in sentences], named.pop("train")
    held_out = {texts[place] for places in named.values() for place in places}
    own = [place for place in training if texts[place] not in held_out]
    if len(own) < len(training):
        _log.warning(
            "Dropped %d training sequences that are also held out.", len(training) - len(own)
        )

    weights = {name: weight for name, weight in _WEIGHTS.items() if name not in named}
    if len(own) < (needed := _SMALLEST_SHARE * sum(weights.values()) // 2):
        raise InputError(
            f"{config.data_path}: only {len(own)} sequences. Give at least {needed}, with a blank"
            " line after each."
        )
    shares = _hashed_shares(own, texts, weights, config.seed)
    shares |= {name: _in_hash_order(some, texts, config.seed) for name, some in named.items()}
    for name, places in shares.items():
        if len(places) < (least := 1 if name == "test" else _SMALLEST_SHARE):
            raise InputError(
                f"{config.data_path}: the {name} share has {len(places)} sequences, and needs"
                f" {least}. Give more that differ from each other."
            )
        del places[config.share_size * _WEIGHTS[name] // 2 :]
    _log.info("Shares: %s.", ", ".join(f"{name} {len(shares[name]):,}" for name in _WEIGHTS))
    return sentences, Shares(**shares)


def _hashed_shares(
    places: Sequence[int], texts: Sequence[str], weights: Mapping[str, int], seed: int
) -> dict[str, list[int]]:
    """Divides places among the shares of `weights`, so that deleting a sequence moves no other.

    Equal sequences are held out together. Otherwise they may fall on both sides of training and
    deployment, since --reweight=frequency counts the one's sequences in the other. In a small
    corpus, a share that chance leaves short borrows sequences that occur only once.
    """
    places, total = _in_hash_order(places, texts, seed), sum(weights.values())
    fractions = {name: weights[name] / total for name in ("valid", "test") if name in weights}
    names = split_by_hash([texts[place] for place in places], fractions, seed)
    shares: dict[str, list[int]] = {name: [] for name in weights}
    counts = collections.Counter[str]()
    for place, name in zip(places, names, strict=True):
        counts[texts[place]] += 1
        side = hash_position(f"side {counts[texts[place]]} {texts[place]}", seed)
        shares["deployment" if name == "train" and side < 0.5 else name].append(place)

    floors = {k: min(len(places) * x // total, _AMPLE_SHARE * x // 2) for k, x in weights.items()}
    for short, donor in itertools.permutations(shares, 2):
        count = min(floors[short] - len(shares[short]), len(shares[donor]) - floors[donor])
        if count > 0:
            moved = [place for place in shares[donor] if counts[texts[place]] == 1][-count:]
            shares[donor] = [place for place in shares[donor] if place not in moved]
            shares[short] += moved
    return shares


def _in_hash_order(places: Iterable[int], texts: Sequence[str], seed: int) -> list[int]:
    """Shuffles places so that no sequence's turn depends on another, and repeats are spread out."""
    counts, positions = collections.Counter[str](), {}
    for place in places:
        counts[texts[place]] += 1
        positions[place] = hash_position(f"order {counts[texts[place]]} {texts[place]}", seed)
    return sorted(positions, key=positions.__getitem__)


def _version_1_corpus(config: RunConfig) -> tuple[list[Sentence], Shares]:
    """Returns the shuffled shares of a run of split version 1."""
    found = expand_glob(config.data_path)
    files = [f for x in found for f in (visible_files(x, False) if x.is_dir() else [x])]
    names, encoding = {f: version_1_split_of(f.name) for f in files}, config.files.encoding
    if "train" in names.values():
        own = _labelled((f for f in files if names[f] in ("train", "valid")), encoding)
        held = _labelled((f for f in files if names[f] == "test"), encoding)
    else:
        own, held = _labelled(files, encoding), []
    size = min(config.share_size, int(len(own) / (3 if held else 3.5)))
    if size < _SMALLEST_SHARE:
        raise InputError(f"{config.data_path}: only {len(own)} sequences. Give the run's own data.")
    random = np.random.default_rng(config.seed)
    order = random.permutation(len(own))
    test = len(own) + random.permutation(len(held)) if held else order[3 * size :]
    shares = *order[: 3 * size].reshape(3, size).tolist(), test[: size // 2].tolist()
    return own + held, Shares(*shares)


def _labelled(files: Iterable[Path], encoding: str) -> list[Sentence]:
    return [sentence for file in files for sentence in read_columns(file, encoding, True)]


def _files(pattern: str) -> list[Path]:
    files = input_files(pattern)
    if not files:
        raise InputError(f"{pattern}: no file is here. Give a file, or a glob in quotes.")
    if other := next((file for file in files if format_of(file) and suffix(file) != ".tsv"), None):
        raise InputError(f"{other}: not columns of text. Save it with a token on each line.")
    return files
