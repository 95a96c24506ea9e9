"""Exports a summarizer as a SavedModel from raw strings to summaries, in core TensorFlow ops."""

from pathlib import Path
from typing import Any

import tensorflow as tf

from tfrl.errors import InputError
from tfrl.files.documents import Format
from tfrl.files.writing import move_into_place, scratch_beside
from tfrl.summarizer.config import DecodingConfig
from tfrl.summarizer.decoding import beam_search
from tfrl.summarizer.run import SummarizerRun
from tfrl.summarizer.seq2seq import Seq2Seq
from tfrl.text import tokenizer
from tfrl.text.detokenizer import Detokenizer
from tfrl.text.examples import LINE_TAGS
from tfrl.text.vocabulary import PAD
from tfrl.training.checkpoints import Checkpoint, write_failure

# It holds the step, the tokenizer's version, and whichever decoding settings there are.
_METADATA = Format("tfrl summarizer export", 1, dict[str, Any])
_METADATA_FILE = "assets.extra/tfrl.json"


class _ServingModule(tf.Module):
    """Tokenizing, beam search and detokenizing, as the one function `summarize`."""

    def __init__(self, run: SummarizerRun, model: Seq2Seq, config: DecodingConfig) -> None:
        super().__init__()
        # A SavedModel holds only the variables and lookup tables that its attributes reach.
        self.weights = [variable.value for variable in model.variables]
        self.encoder = tokenizer.Encoder(run.vocabulary)
        self.detokenizer = Detokenizer(run.vocabulary, run.orthography)

        # It is not compiled with XLA, which TensorFlow Serving's usual builds could not run.
        @tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
        def summarize(articles: tf.Tensor) -> dict[str, tf.Tensor]:
            texts = tf.strings.unicode_transcode(articles, "UTF-8", "UTF-8", errors="replace")
            ragged = tokenizer.split(tf.strings.regex_replace(texts, LINE_TAGS, "\n"))
            shape = [None, config.lengths.max_enc_steps]
            pieces = ragged.to_tensor(shape=shape)
            batch = self.encoder(pieces, pieces[:, :0])
            source = tf.ensure_shape(batch.source, shape)
            ids, scores = beam_search(model, model.encode(batch._replace(source=source)), config)
            has_text = ragged.row_lengths() > 0
            return {
                "summaries": tf.where(has_text, self.detokenizer(pieces, source, ids).text, ""),
                "scores": tf.where(has_text, scores, 0.0),
                "truncated": ragged.row_lengths() > config.lengths.max_enc_steps,
                "summary_truncated": has_text & (ids[:, -1] != PAD),
            }

        self.summarize = summarize


def export(
    run: SummarizerRun, checkpoint: Checkpoint, config: DecodingConfig, folder: Path
) -> Path:
    """Writes and returns the next numbered version in `folder`. It appears whole or not at all."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give a folder as --output_dir.")
    previous = folder / str(_latest_version(folder)) / _METADATA_FILE
    if previous.is_file():
        # This refuses a newer tfrl's model, which a server would replace with the older format.
        _METADATA.read(previous)
    module = _ServingModule(run, run.load_model(checkpoint), config)
    with scratch_beside(folder / "new") as scratch:
        try:
            tf.saved_model.save(module, str(scratch), module.summarize)
        except tf.errors.OpError as error:
            raise write_failure(error, folder) from None
        metadata = {"step": checkpoint.step, "tokenizer": tokenizer.VERSION, **config.flat()}
        _METADATA.write(scratch / _METADATA_FILE, metadata)
        version = folder / str(_latest_version(folder) + 1)
        move_into_place(scratch, version)
    return version


def _latest_version(folder: Path) -> int:
    return max((int(entry.name) for entry in folder.glob("*") if entry.name.isdecimal()), default=0)
