"""A summarizer as a SavedModel from raw strings to summaries, in core TensorFlow ops."""

from pathlib import Path

import tensorflow as tf

from tfrl.errors import InputError
from tfrl.files.documents import DictFormat
from tfrl.files.writing import move_into_place, scratch_beside
from tfrl.summarizer.config import DecodingConfig
from tfrl.summarizer.decoding import beam_search
from tfrl.summarizer.run import SummarizerRun
from tfrl.summarizer.seq2seq import Seq2Seq
from tfrl.text import tokenizer
from tfrl.text.detokenizer import Detokenizer
from tfrl.text.patterns import LINE_TAGS
from tfrl.text.tokenizer import Encoder
from tfrl.text.vocabulary import PAD
from tfrl.training.checkpoints import write_failure

_FORMAT = DictFormat("tfrl summarizer export", 1)
_NOTE = "assets.extra/tfrl.json"


class _Served(tf.Module):
    def __init__(self, run: SummarizerRun, model: Seq2Seq, config: DecodingConfig) -> None:
        super().__init__()
        self.weights = [variable.value for variable in model.variables]
        self.encoder = Encoder(run.vocabulary)
        self.detokenizer = Detokenizer(run.vocabulary, run.orthography)

        # Not XLA-compiled: TensorFlow Serving's usual builds could not run that.
        @tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
        def summarize(articles: tf.Tensor) -> dict[str, tf.Tensor]:
            texts = tf.strings.unicode_transcode(articles, "UTF-8", "UTF-8", errors="replace")
            split = tokenizer.split(tf.strings.regex_replace(texts, LINE_TAGS, "\n"))
            shape = [None, config.lengths.max_enc_steps]
            pieces = split.to_tensor(shape=shape)
            batch = self.encoder(pieces, pieces[:, :0])
            source = tf.ensure_shape(batch.source, shape)
            found = beam_search(model, model.encode(batch._replace(source=source)), config)
            has_text = split.row_lengths() > 0
            summaries = self.detokenizer(pieces, source, found.words).text
            return {
                "summaries": tf.where(has_text, summaries, ""),
                "scores": tf.where(has_text, found.score, 0.0),
                "truncated": split.row_lengths() > config.lengths.max_enc_steps,
                "summary_truncated": has_text & (found.words[:, -1] != PAD),
            }

        self.summarize = summarize


def export(run: SummarizerRun, prefer_best: bool, config: DecodingConfig, folder: Path) -> Path:
    """Writes the next numbered version in `folder`, where it appears whole or not at all."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give a folder as --output_dir.")
    if (note := folder / str(_newest(folder)) / _NOTE).is_file():
        _FORMAT.read(note)  # A server would swap a newer tfrl's model for this one.
    checkpoint = run.choose(prefer_best).checkpoint
    served = _Served(run, run.load_model(checkpoint), config)
    with scratch_beside(folder / "new") as partial:
        try:
            tf.saved_model.save(served, str(partial), served.summarize)
        except tf.errors.OpError as error:
            raise write_failure(error, folder) from None
        settings = {"step": checkpoint.step, "tokenizer": tokenizer.VERSION, **config.flat()}
        _FORMAT.write(partial / _NOTE, settings)
        move_into_place(partial, version := folder / str(_newest(folder) + 1))
    return version


def _newest(folder: Path) -> int:
    return max((int(entry.name) for entry in folder.glob("*") if entry.name.isdecimal()), default=0)
