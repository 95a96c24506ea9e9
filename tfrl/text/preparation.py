"""From a user's corpus to a dataset folder."""

import collections
import dataclasses
import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfrl.errors import InputError
from tfrl.text.config import PrepareConfig
from tfrl.text.corpus import read_pairs, without_held_out
from tfrl.text.dataset import check_inputs_survive, check_writable, write_dataset
from tfrl.text.lead import best_lead
from tfrl.text.sources import Source, files_read, find_sources, listing, matches
from tfrl.text.split_names import SPLITS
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
    files: dict[str, list[str]]  # Read for each split. One that is held out of training has none.
    vocabulary: int
    # The rest describe the training split, and Lead the validation split.
    article_tokens: dict[str, int]  # Percentiles.
    abstract_tokens: dict[str, int]
    articles_cut: float  # Shares, under the limits.
    abstracts_cut: float
    oov_rate: float
    lead: dict[str, Any]


def prepare(pattern: str, output_dir: Path, config: PrepareConfig, limits: Limits) -> Account:
    """Writes a dataset folder. Named splits are kept, and a missing one is held out of training."""
    check_writable(output_dir)
    sources = find_sources(pattern, config.abstract_file, config.url_lists, config.reading)
    check_inputs_survive(output_dir, matches(pattern), [f for s in sources for f in s.files])
    by_split = _by_split(sources, pattern)
    pairs = {
        split: read_pairs(some, config.reading, config.group_field)
        for split, some in by_split.items()
    }
    if held_out := [x for split in pairs if split != "train" for x in pairs[split].examples]:
        pairs["train"] = without_held_out(pairs["train"], held_out, pattern)
    splits = {split: some.examples for split, some in pairs.items()}
    skipped = sum((some.skipped for some in pairs.values()), collections.Counter[str]())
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
        files={s: list(map(str, files_read(by_split.get(s, [])))) for s in SPLITS},
        vocabulary=len(vocabulary),
        article_tokens=_percentiles(tokens.article_lengths),
        abstract_tokens=_percentiles(tokens.abstract_lengths),
        articles_cut=float(np.mean(tokens.article_lengths > limits.article_tokens)),
        abstracts_cut=float(np.mean(tokens.abstract_lengths > limits.abstract_tokens)),
        oov_rate=1 - known / len(tokens.tokens),
        lead=figures | {"rule": str(lead)},
    )


def _by_split(sources: list[Source], pattern: str) -> dict[str, list[Source]]:
    """Groups sources by split. Files of only one split, even `test`, are a corpus to divide."""
    named = {split: [source for source in sources if source.split == split] for split in SPLITS}
    if len({source.split for source in sources}) == 1:
        return {"train": sources}
    if not named["train"]:
        raise InputError(
            f"{pattern}: {listing(files_read(sources))} are validation and test data, and there is"
            " no training file. Add one with `train` in its name, or give one file to divide."
        )
    if unmarked := [source for source in sources if not source.split]:
        raise InputError(
            f"{listing(files_read(unmarked))}: no split, beside stories that URL lists divide."
            " Move it away, or put `train`, `valid` or `test` in its name."
        )
    return {split: some for split, some in named.items() if some}


def _percentiles(lengths: Integers) -> dict[str, int]:
    return {f"p{p}": round(float(np.percentile(lengths, p))) for p in _PERCENTILES}
