"""From a user's corpus to a dataset folder."""

import dataclasses
import logging
from pathlib import Path

import numpy as np

from tfrl.text.config import PrepareConfig
from tfrl.text.corpus import SPLITS, find_files, is_pretokenized, read_pairs, split_of
from tfrl.text.dataset import check_writable, write_dataset
from tfrl.text.examples import Example
from tfrl.text.splitting import hold_out
from tfrl.text.tokenized import Integers, Tokenized

_log = logging.getLogger(__name__)
_PERCENTILES = (5, 50, 95)


@dataclasses.dataclass(frozen=True)
class Account:
    examples: int
    skipped: int
    splits: dict[str, int]
    vocabulary: int
    article_tokens: dict[str, int]  # Percentiles over the training split.
    abstract_tokens: dict[str, int]


def prepare(pattern: str, output_dir: Path, config: PrepareConfig) -> Account:
    """Files named as splits stay so if one of them trains; what is missing is held out of it."""
    check_writable(output_dir)
    files = find_files(pattern)
    has_train = any(split_of(file) == "train" for file in files)
    splits: dict[str, list[Example]] = {}
    skipped = 0
    for split in SPLITS:
        if named := [f for f in files if ((has_train and split_of(f)) or "train") == split]:
            pairs = read_pairs(named, config.reading, config.group_field)
            splits[split] = pairs.examples
            skipped += pairs.skipped.total()
    fractions = {"valid": config.valid_fraction, "test": config.test_fraction}
    if missing := {split: share for split, share in fractions.items() if split not in splits}:
        splits |= hold_out(splits["train"], missing, config.seed)
    for split, share in missing.items():
        if share and not splits[split]:
            _log.warning("Too few distinct articles or groups for a %s split.", split)

    tokens = Tokenized.from_examples(splits["train"], is_pretokenized(files))
    vocabulary = tokens.vocabulary()
    write_dataset(output_dir, splits, tokens, vocabulary)
    return Account(
        examples=sum(map(len, splits.values())),
        skipped=skipped,
        splits={split: len(splits[split]) for split in SPLITS},
        vocabulary=len(vocabulary),
        article_tokens=_percentiles(tokens.article_lengths),
        abstract_tokens=_percentiles(tokens.abstract_lengths),
    )


def _percentiles(lengths: Integers) -> dict[str, int]:
    return {f"p{p}": round(float(np.percentile(lengths, p))) for p in _PERCENTILES}
