"""The networks that implement `Seq2Seq`, and the functions that choose and build them.

The rest of the summarizer uses only what this file defines.
"""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tfrl.summarizer.config import ModelConfig
from tfrl.summarizer.networks.bart import Bart
from tfrl.summarizer.networks.llama import Llama
from tfrl.summarizer.networks.pointer_generator import NAME, PointerGenerator
from tfrl.summarizer.networks.pretrained import PretrainedModel as PretrainedModel
from tfrl.summarizer.networks.pretrained import Unsupported as Unsupported
from tfrl.summarizer.networks.t5 import T5
from tfrl.summarizer.seq2seq import Seq2Seq
from tfrl.text.vocabulary import SPECIAL_WORDS, UNK, Vocabulary
from tfrl.training.checkpoints import Checkpoint, by_path

_log = logging.getLogger(__name__)

# By the `model_type` in a config.json.
_FAMILIES: dict[str, type[PretrainedModel]] = {
    "t5": T5,
    "bart": Bart,
    "llama": Llama,
    "qwen2": Llama,
}
# The paths of a network's variables in a checkpoint start with these.
WEIGHTS = tuple(f"{name}/" for name in (NAME, T5.NAME, Bart.NAME, Llama.NAME))
_RAREST = 10  # One word in this many counts as rare.


def build_model(
    config: ModelConfig,
    vocab_size: int,
    precision: str = "float32",
    embeddings: ArrayLike | None = None,
) -> Seq2Seq:
    """Returns a new pointer-generator, with weights drawn from Keras's global seed.

    `vocab_size` is the tokenizer's, which may be below the one that `config` asks for.
    `embeddings` [vocab_size, emb_dim] are word vectors to start from.
    """
    options = config.overridden({"vocab_size": vocab_size}).flat()
    model = PointerGenerator(**options, precision=precision)
    if embeddings is not None:
        model.embedding.assign(embeddings)
    return model


def family_of(config: Mapping[str, Any]) -> type[PretrainedModel]:
    """Returns the class of the model that a Hugging Face config.json describes."""
    if (kind := config.get("model_type")) not in _FAMILIES:
        raise Unsupported(f"its architecture is {kind}")
    family = _FAMILIES[kind]
    if others := [x for x in config.get("architectures") or () if x not in family.ARCHITECTURES]:
        raise Unsupported(f"its architecture is {others[0]}")
    if config.get("quantization_config"):
        raise Unsupported("its weights are quantized")
    if config.get("auto_map"):
        raise Unsupported("it brings code of its own, which tfrl never runs")
    return family


def checkpointed(model: Seq2Seq) -> dict[str, Any]:
    """Returns the variables that a checkpoint holds, by path. A run stores frozen ones once."""
    is_pretrained = isinstance(model, PretrainedModel)
    return by_path(model.trainable_variables if is_pretrained else model.variables)


def remap_vocabulary(checkpoint: Checkpoint, old: Vocabulary, new: Vocabulary) -> Checkpoint:
    """Returns the checkpoint with its weights rearranged for another vocabulary.

    A new word starts as the model knew it: it is read as UNK, and is as unlikely as a rare word.
    """
    if old.words == new.words:
        return checkpoint
    ids = {word: number for number, word in enumerate(old.words)}
    old_ids = np.array([ids.get(word, -1) for word in new.words])
    is_new, rarest = old_ids < 0, slice(-1 - len(old.counts) // _RAREST, None)
    arrays = dict(checkpoint.arrays)
    arrays[f"{NAME}/embedding"] = arrays[f"{NAME}/embedding"][np.where(is_new, UNK, old_ids)]
    for name in (f"{NAME}/projection/kernel", f"{NAME}/projection/bias"):
        of_rare_words = arrays[name][..., rarest].mean(-1, keepdims=True)
        arrays[name] = np.where(is_new, of_rare_words, arrays[name][..., old_ids])
    _log.info(
        "%s of the new vocabulary's %s words keep their weights. --keep_vocabulary keeps the old.",
        f"{np.count_nonzero(~is_new) - len(SPECIAL_WORDS):,}",
        f"{len(new.counts):,}",
    )
    return dataclasses.replace(checkpoint, arrays=arrays)
