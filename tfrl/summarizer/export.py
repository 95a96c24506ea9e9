"""Exports a summarizer: as a SavedModel from raw strings to summaries, or for `transformers`."""

import importlib
import importlib.util
from pathlib import Path
from typing import Any, Protocol

import tensorflow as tf

from tfrl.errors import InputError
from tfrl.files.documents import Format
from tfrl.files.reading import read_bytes
from tfrl.files.writing import scratch_beside
from tfrl.interop import huggingface
from tfrl.summarizer import networks
from tfrl.summarizer.data import WordTokenizer
from tfrl.summarizer.decoding import beam_search
from tfrl.summarizer.loading import LoadedModel
from tfrl.summarizer.pretrained import write_for_transformers
from tfrl.summarizer.seq2seq import FIRST_TOKEN
from tfrl.summarizer.subwords import STRAY_SPACE, SubwordTokenizer
from tfrl.text import tokenizer
from tfrl.text.detokenizer import Detokenizer
from tfrl.text.examples import LINE_TAGS
from tfrl.text.tokenizer import Batch
from tfrl.text.vocabulary import PAD
from tfrl.training.exports import latest_version, other_format, publish, write_saved_model

# It holds the step, the tokenizer's version, and whichever decoding settings there are.
_METADATA = Format("tfrl summarizer export", 1, dict[str, Any])


def export_saved_model(model: LoadedModel, folder: Path) -> Path:
    """Writes a SavedModel whose signature takes `articles`, and returns its path."""
    module = _ServingModule(model)
    metadata = {"step": model.step, "tokenizer": tokenizer.VERSION, **model.decoding.flat()}
    return write_saved_model(module, module.summarize, folder, _METADATA, metadata)


def export_for_transformers(model: LoadedModel, folder: Path) -> Path:
    """Writes a pretrained model in Hugging Face's layout, and returns its path."""
    if not isinstance(model.network, networks.PretrainedModel):
        raise InputError(
            "`transformers` has no pointer-generator, so only a pretrained model can take"
            " --format=huggingface. Leave that out."
        )
    assert isinstance(model.tokenizer, SubwordTokenizer)
    if ((previous := latest_version(folder)) / "saved_model.pb").is_file():
        raise other_format(previous)
    with scratch_beside(folder / "new") as scratch:
        write_for_transformers(model.network, model.tokenizer, model.decoding, scratch)
        return publish(scratch, folder)


class _TextOps(Protocol):
    """A tokenizer as TensorFlow ops. In shapes, B is the batch, and S the articles' width."""

    def encode(self, texts: tf.Tensor, width: int) -> tuple[Batch, tf.Tensor, Any]:
        """Returns the batch, each whole article's tokens [B], and what `decode` needs of them."""

    def decode(self, articles: Any, ids: tf.Tensor) -> tf.Tensor:
        """Returns the text [B] of the summaries' ids."""


class _ServingModule(tf.Module):
    """Tokenizing, beam search and detokenizing, as the one function `summarize`."""

    def __init__(self, model: LoadedModel) -> None:
        super().__init__()
        network, config = model.network, model.decoding
        # A SavedModel holds only the variables and lookup tables that its attributes reach.
        self.weights = [variable.value for variable in network.variables]
        self.text_ops: _TextOps
        if isinstance(model.tokenizer, SubwordTokenizer):
            self.text_ops = _SentencePieceOps(model.tokenizer)
        else:
            assert isinstance(model.tokenizer, WordTokenizer)
            self.text_ops = _WordOps(model.tokenizer)

        # It is not compiled with XLA, which TensorFlow Serving's usual builds could not run.
        @tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
        def summarize(articles: tf.Tensor) -> dict[str, tf.Tensor]:
            texts = tf.strings.unicode_transcode(articles, "UTF-8", "UTF-8", errors="replace")
            texts = tf.strings.regex_replace(texts, LINE_TAGS, "\n")
            batch, lengths, context = self.text_ops.encode(texts, config.lengths.max_enc_steps)
            ids, scores = beam_search(network, network.encode(batch), config)
            has_text = lengths > 0
            return {
                "summaries": tf.where(has_text, self.text_ops.decode(context, ids), ""),
                "scores": tf.where(has_text, scores, 0.0),
                "truncated": lengths > config.lengths.max_enc_steps,
                "summary_truncated": has_text & (ids[:, -1] != PAD),
            }

        self.summarize = summarize


class _WordOps(tf.Module):
    """The pointer-generator's tokenizer, in core ops."""

    def __init__(self, words: WordTokenizer) -> None:
        super().__init__()
        self.encoder = tokenizer.Encoder(words.vocabulary)
        self.detokenizer = Detokenizer(words.vocabulary, words.orthography)

    def encode(self, texts: tf.Tensor, width: int) -> tuple[Batch, tf.Tensor, Any]:
        ragged = tokenizer.split(texts)
        pieces = ragged.to_tensor(shape=[None, width])
        batch = self.encoder(pieces, pieces[:, :0])
        source = tf.ensure_shape(batch.source, [None, width])
        return batch._replace(source=source), ragged.row_lengths(), (pieces, source)

    def decode(self, articles: Any, ids: tf.Tensor) -> tf.Tensor:
        return self.detokenizer(*articles, ids).text


class _SentencePieceOps(tf.Module):
    """T5's tokenizer, in the ops of tensorflow-text, which TensorFlow Serving has built in."""

    def __init__(self, subwords: SubwordTokenizer) -> None:
        super().__init__()
        folder = subwords.folder
        file = folder.path / huggingface.SENTENCEPIECE
        if folder.config["model_type"] != "t5" or not file.is_file():
            raise InputError(
                f"Of the pretrained models, only a T5 that came with {file.name} can be a"
                " SavedModel. Give --format=huggingface."
            )
        if not importlib.util.find_spec("tensorflow_text"):
            raise InputError(
                "T5's SavedModel needs tensorflow-text. Install that, or give --format=huggingface."
            )
        text = importlib.import_module("tensorflow_text")
        try:
            self.pieces = text.SentencepieceTokenizer(read_bytes(file, ""))
        except tf.errors.OpError:
            raise InputError(f"{file}: damaged. Download or copy it again.") from None
        self._special_tokens = tuple(subwords.special_tokens)
        self._removes_stray_spaces = subwords.removes_stray_spaces

    def encode(self, texts: tf.Tensor, width: int) -> tuple[Batch, tf.Tensor, Any]:
        tokens = self.pieces.tokenize(texts)
        source = (FIRST_TOKEN + tokens[:, :width]).to_tensor(PAD)
        source = tf.pad(source, [[0, 0], [0, 1]], constant_values=PAD)  # So that it is not empty.
        return Batch(source, source[:, :0], source[:, :0]), tokens.row_lengths(), None

    def decode(self, articles: Any, ids: tf.Tensor) -> tf.Tensor:
        tokens = ids - FIRST_TOKEN
        is_special = tf.reduce_any(tokens[..., None] == self._special_tokens, -1)
        is_text = (tokens >= 0) & (tokens < self.pieces.vocab_size()) & ~is_special
        texts = tf.strings.strip(self.pieces.detokenize(tf.ragged.boolean_mask(tokens, is_text)))
        if self._removes_stray_spaces:
            return tf.strings.regex_replace(texts, STRAY_SPACE, r"\1\2")
        return texts
