"""From a user's corpus to a dataset folder."""

import collections
import dataclasses
import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfrl.text.config import PrepareConfig
from tfrl.text.corpus import read_pairs
from tfrl.text.dataset import check_writable, write_dataset
from tfrl.text.examples import Example
from tfrl.text.lead import best_lead
from tfrl.text.sources import SPLITS, find_sources
from tfrl.text.splitting import hold_out
from tfrl.text.tokenized import Integers, Tokenized

_log = logging.getLogger(__name__)
_PERCENTILES = (5, 50, 95)


class Limits(NamedTuple):
    """What a model would take in."""

    article_tokens: int
    abstract_tokens: int
    words: int


@dataclasses.dataclass(frozen=True)
class Account:
    examples: int
    skipped: int
    skipped_by_cause: dict[str, int]
    splits: dict[str, int]
    vocabulary: int
    # The rest describe the training split, and Lead the validation split.
    article_tokens: dict[str, int]  # Percentiles.
    abstract_tokens: dict[str, int]
    articles_cut: float  # Shares, under the limits.
    abstracts_cut: float
    oov_rate: float
    lead: dict[str, Any]


def prepare(pattern: str, output_dir: Path, config: PrepareConfig, limits: Limits) -> Account:
    """Files named as splits stay so if one of them trains; what is missing is held out of it."""
    check_writable(output_dir)
    sources = find_sources(pattern, config.abstract_file, config.url_lists)
    has_train = any(source.split == "train" for source in sources)
    splits: dict[str, list[Example]] = {}
    skipped: collections.Counter[str] = collections.Counter()
    for split in SPLITS:
        if named := [s for s in sources if ((has_train and s.split) or "train") == split]:
            pairs = read_pairs(named, config.reading, config.group_field)
            splits[split] = pairs.examples
            skipped += pairs.skipped
    fractions = {"valid": config.valid_fraction, "test": config.test_fraction}
    if missing := {split: share for split, share in fractions.items() if split not in splits}:
        splits |= hold_out(splits["train"], missing, config.seed)
    for split, share in missing.items():
        if share and not splits[split]:
            _log.warning("Too few distinct articles or groups for a %s split.", split)

    tokens = Tokenized.from_examples(splits["train"], all(s.is_tokenized for s in sources))
    vocabulary = tokens.vocabulary()
    known = sum(vocabulary.cut(limits.words).counts.values())
    write_dataset(output_dir, splits, tokens, vocabulary)
    lead, figures = best_lead(splits["valid"] or splits["train"])
    return Account(
        examples=sum(map(len, splits.values())),
        skipped=skipped.total(),
        skipped_by_cause=dict(skipped),
        splits={split: len(splits[split]) for split in SPLITS},
        vocabulary=len(vocabulary),
        article_tokens=_percentiles(tokens.article_lengths),
        abstract_tokens=_percentiles(tokens.abstract_lengths),
        articles_cut=float(np.mean(tokens.article_lengths > limits.article_tokens)),
        abstracts_cut=float(np.mean(tokens.abstract_lengths > limits.abstract_tokens)),
        oov_rate=1 - known / len(tokens.tokens),
        lead=figures | {"rule": str(lead)},
    )


def _percentiles(lengths: Integers) -> dict[str, int]:
    return {f"p{p}": round(float(np.percentile(lengths, p))) for p in _PERCENTILES}
