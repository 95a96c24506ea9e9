"""A corpus as a run's batches, each with the text behind it."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfrl.summarizer.config import Lengths, TrainingConfig
from tfrl.summarizer.runs import Run
from tfrl.text.batching import Rows, Shuffler, in_order
from tfrl.text.detokenizer import Detokenizer
from tfrl.text.encoder import Batch, Encoder
from tfrl.text.special import PAD, STOP
from tfrl.text.tokenized import Integers, Tokenized

PAGE_SIZE = 32  # Examples that are decoded or scored at once.


class Summary(NamedTuple):
    text: str
    lines: str  # A sentence per line.


class Texts:
    def __init__(self, run: Run, tokens: Tokenized, lengths: Lengths) -> None:
        self.tokens = tokens
        self._run = run
        self._lengths = lengths
        self._widths = tokens.article_lengths.clip(1, lengths.max_enc_steps)
        self._encode = Encoder(run.vocabulary, tokens.pretokenized)

    def __len__(self) -> int:
        return len(self.tokens)

    def page(self, rows: Rows, real: int | None = None, first: int = 0) -> "Page":
        pieces = self.tokens.articles(*rows)
        abstracts = self.tokens.abstracts(rows.indices, self._lengths.max_dec_steps)
        batch = self._encode(pieces, abstracts)
        return Page(self, rows.indices, real or len(rows.indices), pieces, batch, first)

    def in_order(self) -> Iterator["Page"]:
        return (self.page(rows, real) for rows, real in in_order(self._widths, PAGE_SIZE))

    def shuffled(
        self, config: TrainingConfig, worker: int = 0, workers: int = 1
    ) -> Callable[[int], "Page"]:
        """This worker's part of each step's batch."""
        steps = np.minimum(self.tokens.abstract_lengths + 1, self._lengths.max_dec_steps)
        sizes = config.batch_size, config.length_buckets
        shuffler = Shuffler(self._widths, steps, *sizes, config.seed, config.bucketing_cache_size)
        size = config.batch_size // workers
        first = worker * size

        def own(step: int) -> Page:
            indices, width = shuffler[step]
            return self.page(Rows(indices[first : first + size], width), first=first)

        return own

    @functools.cached_property
    def render(self) -> Detokenizer:
        return Detokenizer(self._run.vocabulary, self._run.orthography, self.tokens.pretokenized)


@dataclasses.dataclass(frozen=True)
class Page:
    texts: Texts
    rows: Integers
    real: int  # Later rows only fill the batch.
    pieces: tf.Tensor
    batch: Batch
    first: int  # Its place in a batch that workers share.

    def written(self, words: tf.Tensor) -> list[Summary]:
        """words: [B, T] -> the real rows' summaries. An empty article's is empty."""
        words = tf.where(words == STOP, PAD, words)
        texts, lines = (x.numpy() for x in self.texts.render(self.pieces, self.batch.source, words))
        lengths = self.texts.tokens.article_lengths[self.rows[: self.real]]
        return [
            Summary(text.decode(), line.decode()) if length else Summary("", "")
            for length, text, line in zip(lengths, texts, lines, strict=False)
        ]
