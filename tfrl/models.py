"""tfrl's Keras models, and what a program needs to train a summarizer by itself.

    tokenizer = WordTokenizer.from_pairs(pairs)
    model = PointerGenerator(tokenizer.vocab_size)
    model.compile("adam", loss=negative_log_likelihood)
    model.fit(make_dataset(pairs, tokenizer).shuffle(10_000).batch(32), epochs=5)
    summaries = summarize(model, tokenizer, articles)

Importing this module selects Keras's TensorFlow backend, and lets `keras.saving.load_model` find
these classes. docs/how-to/keras_models.md is the guide.
"""

# ruff: noqa: E402
from tfrl.training.devices import import_keras

import_keras()  # The imports below would take the backend that keras.json names.

import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from tfrl.critic.config import NetworkConfig
from tfrl.critic.learner import build_critic
from tfrl.critic.local_server import critic_folder
from tfrl.critic.networks import Critic
from tfrl.critic.types import schema_from_text
from tfrl.errors import InputError
from tfrl.interop import huggingface
from tfrl.rules.model import NeuralLP, load_model
from tfrl.summarizer.config import DecodingConfig, Lengths
from tfrl.summarizer.data import DataLoader, WordTokenizer, examples_in_memory
from tfrl.summarizer.inference import (
    compile_beam_search,
    count_truncated,
    decode_batch,
    truncation_notice,
)
from tfrl.summarizer.loading import load_model as load_summarizer
from tfrl.summarizer.networks.bart import Bart
from tfrl.summarizer.networks.llama import Llama
from tfrl.summarizer.networks.pointer_generator import PointerGenerator
from tfrl.summarizer.networks.pretrained import PretrainedModel
from tfrl.summarizer.networks.t5 import T5
from tfrl.summarizer.pretrained import Pretrained
from tfrl.summarizer.run import SummarizerRun
from tfrl.summarizer.seq2seq import Seq2Seq, Tokenizer, mean_over_tokens
from tfrl.text.examples import Example, clean_text
from tfrl.text.vocabulary import PAD
from tfrl.training.checkpoints import CheckpointManager, by_path

__all__ = [
    "T5",
    "Bart",
    "Critic",
    "Llama",
    "NeuralLP",
    "PointerGenerator",
    "PretrainedModel",
    "WordTokenizer",
    "load",
    "load_tokenizer",
    "make_dataset",
    "negative_log_likelihood",
    "summarize",
]


def load(run: str | Path, *, critic: bool = False) -> keras.Model:
    """Returns the model of a `tfrl train` or `tfrl neural-lp` run, with its best weights.

    A summarizer that was never evaluated gets its latest weights. With `critic=True`, it returns
    the run's `Critic` as its server last saved it. `run` may also be a pretrained model, as
    `hf://OWNER/NAME` or as a folder.
    """
    path = Path(run)
    if critic:
        return _load_critic(path)
    if (path / "ckpt").is_dir():
        return load_model(path)
    return load_summarizer(str(run), {}).network


def load_tokenizer(run: str | Path) -> Tokenizer:
    """Returns the tokenizer of the summarizer that `load` returns for the same name."""
    if huggingface.is_model(str(run)):
        return Pretrained(huggingface.open_model(str(run))).tokenizer("")
    return SummarizerRun(Path(run)).tokenizer


def _load_critic(run: Path) -> Critic:
    checkpoint = CheckpointManager(critic_folder(run) / "train").latest(only=["online/"])
    if checkpoint is None:
        raise InputError(f"The run {run} has no saved critic. Train it with --ac_training.")
    schema = schema_from_text(checkpoint.metadata["schema"])
    model = build_critic(schema, NetworkConfig.from_flat(checkpoint.metadata["settings"]))
    checkpoint.restore(by_path(model.variables, "online/"))
    return model


def make_dataset(
    pairs: Iterable[Any],
    tokenizer: Tokenizer,
    *,
    max_enc_steps: int = Lengths.max_enc_steps,
    max_dec_steps: int = Lengths.max_dec_steps,
) -> tf.data.Dataset:
    """Returns an unbatched dataset of `(inputs, target)`, in order and all of one shape.

    `inputs` is what the model is called on: a named tuple of the article's ids `source` [S], the
    summary's ids `target` [T], and the article's `spellings`.

    Args:
        pairs: (article, summary) pairs of texts, dicts, or a DataFrame, as for `tfrl.train`.
        tokenizer: The model's tokenizer.
        max_enc_steps: Articles are truncated to this many tokens.
        max_dec_steps: Summaries are truncated to this many tokens.
    """
    corpus = tokenizer.tokenize(examples_in_memory(pairs))
    loader = DataLoader(tokenizer, corpus, Lengths(max_enc_steps, max_dec_steps))
    batches = [batch.tensors for batch in loader.in_order()]
    inputs = tf.nest.map_structure(lambda *parts: tf.concat(parts, 0)[: len(corpus)], *batches)
    return tf.data.Dataset.from_tensor_slices((inputs, inputs.target))


@keras.saving.register_keras_serializable("tfrl")
def negative_log_likelihood(target: tf.Tensor, log_probs: tf.Tensor) -> tf.Tensor:
    """Returns each example's loss per target token, [B], given the model's output [B, T]."""
    return -mean_over_tokens(log_probs, target != PAD)


def summarize(
    model: Seq2Seq, tokenizer: Tokenizer, articles: Iterable[str], **options: Any
) -> list[str]:
    """Returns a summary of each article, found by beam search. Every call compiles anew.

    `options` are the decoding flags, with the same defaults: `max_enc_steps`, `max_dec_steps`,
    `min_dec_steps`, `beam_size`, `length_penalty`, `avoid_trigrams`, `avoid_repeats` and
    `patient_search`. A `UserWarning` says how many articles or summaries were truncated.
    """
    config = DecodingConfig.from_flat(options)
    if unknown := sorted(options.keys() - config.flat().keys()):
        raise InputError(f"{unknown[0]} is no decoding option. Use: {', '.join(config.flat())}.")
    if model.vocab_size != tokenizer.vocab_size:
        raise InputError(
            f"The model has {model.vocab_size:,} words and the tokenizer {tokenizer.vocab_size:,}."
            " Give the tokenizer that the model was trained with."
        )
    texts = list(articles)
    if isinstance(articles, str) or not all(isinstance(text, str) for text in texts):
        raise InputError("Give the articles as a list of strings.")
    if not texts:
        return []
    corpus = tokenizer.tokenize([Example("", clean_text(text)) for text in texts])
    search = compile_beam_search(model, config)
    loader = DataLoader(tokenizer, corpus, config.lengths)
    results = [x for batch in loader.in_order() for x in decode_batch(search, batch).results]
    if notice := truncation_notice(count_truncated(results), len(results), config.lengths):
        warnings.warn(notice, stacklevel=2)
    return [result.summary for result in results]
