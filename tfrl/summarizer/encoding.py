"""Runs a pretrained model over articles one at a time, before a compiled step takes their batch.

A compiled step pads every article to one of a few widths, and in a Transformer a padded position
costs as much as a word. Where no gradient is needed, each article is therefore encoded alone and at
its own length, by a graph that takes any length. Its states then also do not depend on its batch.
"""

import contextlib
import logging
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfrl.summarizer.seq2seq import EncodedBatch, EncodesAhead, Seq2Seq
from tfrl.text.tokenizer import Batch
from tfrl.text.vocabulary import PAD
from tfrl.training.compiling import Function

_log = logging.getLogger(__name__)

Ids = NDArray[np.int32]
States = NDArray[np.float32]
_MAX_SHARE_OF_DISK = 0.25  # Of the space that is free when training starts.


class ArticleEncoder:
    """Turns a `Batch` into an `EncodedBatch`, with the model's weights as they are at the time."""

    def __init__(self, model: EncodesAhead) -> None:
        signature = [tf.TensorSpec([1, None], tf.int32)]
        self._encode = tf.function(
            lambda source: model.article_states(source), signature, autograph=False
        )

    def __call__(self, batch: Batch) -> EncodedBatch:
        source = batch.source.numpy()
        # An empty article keeps one PAD. The rows that only fill a batch are all the same.
        articles = [row[: max(np.count_nonzero(row != PAD), 1)] for row in source]
        distinct = {article.tobytes(): article for article in articles}
        states_of = {key: self.states(article) for key, article in distinct.items()}
        padded = [
            np.pad(states_of[article.tobytes()], [(0, source.shape[1] - len(article)), (0, 0)])
            for article in articles
        ]
        return EncodedBatch(batch.source, batch.target, tf.constant(np.stack(padded)))

    def states(self, article: Ids) -> States:
        """Returns the states [L, W] of one article [S] within the prompt."""
        return np.asarray(self._encode(article[None])[0])


class CachingEncoder(ArticleEncoder):
    """Encodes each article only once, for a model whose encoder is frozen.

    The states are kept in a nameless file in `folder`, which disappears with the process.
    """

    def __init__(self, model: EncodesAhead, folder: Path) -> None:
        super().__init__(model)
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._bytes_left = _MAX_SHARE_OF_DISK * shutil.disk_usage(folder).free
        self._offsets: dict[bytes, int] = {}

    def states(self, article: Ids) -> States:
        if (offset := self._offsets.get(article.tobytes())) is not None:
            self._file.seek(offset)
            return np.asarray(np.load(self._file))
        states = super().states(article)
        if self._bytes_left > 0:
            self._offsets[article.tobytes()] = self._file.seek(0, 2)
            np.save(self._file, states)
            self._bytes_left -= states.nbytes
            if self._bytes_left <= 0:
                _log.warning(
                    "The encoder's states have taken a quarter of the free disk space. Any further"
                    " articles are encoded again in each epoch."
                )
        return states

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Nothing that is still unwritten will be read.
            self._file.close()


def encoding_ahead(model: Seq2Seq, function: Function) -> Function:
    """Wraps a function that passes its first argument to `model.encode`, and takes no gradient.

    A network that cannot encode ahead leaves the function as it is.
    """
    if not isinstance(model, EncodesAhead):
        return function
    encoder = ArticleEncoder(model)
    return lambda batch, *others: function(encoder(batch), *others)


def repeated(model: Seq2Seq, batch: Any, count: int) -> Any:
    """Returns a batch that has each row `count` times. If it can, it encodes each article first."""
    if count > 1 and isinstance(model, EncodesAhead) and not isinstance(batch, EncodedBatch):
        batch = EncodedBatch(batch.source, batch.target, model.article_states(batch.source))
    return tf.nest.map_structure(lambda x: tf.repeat(x, count, 0), batch)
