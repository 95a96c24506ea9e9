"""Carrying a model's weights over to another vocabulary."""

import dataclasses
import logging

import numpy as np

from tfrl.run.checkpoints import Checkpoint
from tfrl.summarizer.model.pointer_generator import NAME
from tfrl.text.special import SPECIAL_WORDS, UNK
from tfrl.text.vocabulary import Vocabulary

_log = logging.getLogger(__name__)

_RAREST = 10  # One word in this many.


def carried_over(checkpoint: Checkpoint, old: Vocabulary, new: Vocabulary) -> Checkpoint:
    """A new word starts as the model knew it: read as UNK, and as unlikely as its rarest words."""
    if old.words == new.words:
        return checkpoint
    ids = {word: number for number, word in enumerate(old.words)}
    places = np.array([ids.get(word, -1) for word in new.words])
    arrays, rarest = dict(checkpoint.arrays), slice(-1 - len(old.counts) // _RAREST, None)
    arrays[f"{NAME}/embedding"] = arrays[f"{NAME}/embedding"][np.where(places < 0, UNK, places)]
    for name in (f"{NAME}/projection/kernel", f"{NAME}/projection/bias"):
        usual = arrays[name][..., rarest].mean(-1, keepdims=True)
        arrays[name] = np.where(places < 0, usual, arrays[name][..., places])
    shared = int((places >= 0).sum()) - len(SPECIAL_WORDS)
    _log.info(
        "%s of the new vocabulary's %s words keep their weights. --keep_vocabulary keeps the old.",
        *(f"{count:,}" for count in (shared, len(new.counts))),
    )
    return dataclasses.replace(checkpoint, arrays=arrays)
