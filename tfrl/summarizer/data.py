"""A corpus as a run's batches, each with the text behind it."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfrl.summarizer.config import Lengths, TrainingConfig
from tfrl.summarizer.run import SummarizerRun
from tfrl.text import tokenizer
from tfrl.text.batching import BatchIndices, BucketSampler, in_order
from tfrl.text.detokenizer import Detokenizer
from tfrl.text.tokenized import Integers, TokenizedCorpus
from tfrl.text.tokenizer import Batch, Encoder
from tfrl.text.vocabulary import PAD, STOP

PAGE_SIZE = 32  # Examples that are decoded or scored at once.
_SHORT_SUMMARY = 32  # Sorting summaries this short saves little time, and raises the loss.


class Summary(NamedTuple):
    text: str
    lines: str  # A sentence per line.


def sorting_lengths(tokens: TokenizedCorpus, most_steps: int) -> Integers:
    """The summaries' steps, or all zero if batches are not to be sorted by them."""
    return np.minimum(tokens.abstract_lengths + 1, most_steps * (most_steps > _SHORT_SUMMARY))


class DataLoader:
    def __init__(self, run: SummarizerRun, tokens: TokenizedCorpus, lengths: Lengths) -> None:
        self.tokens = tokens
        self.run = run
        self.lengths = lengths
        self._widths = tokens.article_lengths.clip(1, lengths.max_enc_steps)
        self._encode = Encoder(run.vocabulary, tokens.pretokenized)

    def __len__(self) -> int:
        return len(self.tokens)

    def page(self, rows: BatchIndices, real: int | None = None, first: int = 0) -> "TextBatch":
        pieces = self.tokens.articles(*rows)
        abstracts = self.tokens.abstracts(rows.indices, self.lengths.max_dec_steps)
        batch = self._encode(pieces, abstracts)
        return TextBatch(self, rows.indices, real or len(rows.indices), pieces, batch, first)

    def in_order(self, first: int = 0) -> Iterator["TextBatch"]:
        batches = in_order(self._widths, PAGE_SIZE)
        return (self.page(rows, real) for rows, real in batches if rows.indices[0] >= first)

    def shuffled(
        self, config: TrainingConfig, worker: int = 0, workers: int = 1
    ) -> Callable[[int], "TextBatch"]:
        """This worker's part of each step's batch."""
        steps = sorting_lengths(self.tokens, self.lengths.max_dec_steps)
        sizes = config.batch_size, config.length_buckets
        shuffler = BucketSampler(
            self._widths, steps, *sizes, config.seed, config.bucketing_cache_size
        )
        size = config.batch_size // workers
        first = worker * size

        def own(step: int) -> TextBatch:
            indices, width = shuffler[step]
            return self.page(BatchIndices(indices[first : first + size], width), first=first)

        return own

    @functools.cached_property
    def render(self) -> Detokenizer:
        return Detokenizer(self.run.vocabulary, self.run.orthography, self.tokens.pretokenized)


@dataclasses.dataclass(frozen=True)
class TextBatch:
    texts: DataLoader
    rows: Integers
    real: int  # Later rows only fill the batch.
    pieces: tf.Tensor
    batch: Batch
    first: int  # Its place in a batch that workers share.

    @property
    def has_text(self) -> Any:
        """bool [real]"""
        return self.texts.tokens.article_lengths[self.rows[: self.real]] > 0

    @property
    def is_truncated(self) -> Any:
        """Whether each real row's article is longer than what the model reads. bool [real]"""
        lengths = self.texts.tokens.article_lengths[self.rows[: self.real]]
        return lengths > self.texts.lengths.max_enc_steps

    def names(self, row: int) -> dict[int, str]:
        """The word of each extended id that a row's summary can have."""
        words = tokenizer.words(self.pieces[row], self.texts.tokens.pretokenized).numpy()
        copyable = zip(
            self.batch.source[row].numpy().tolist(), map(bytes.decode, words), strict=True
        )
        return dict(copyable) | dict(enumerate(self.texts.run.vocabulary.words))

    def written(self, words: tf.Tensor) -> list[Summary]:
        """words: [B, T] -> the real rows' summaries. An empty article's is empty."""
        words = tf.where(words == STOP, PAD, words)
        rendered = self.texts.render(self.pieces, self.batch.source, words)
        rows = zip(self.has_text, rendered.text.numpy(), rendered.lines.numpy(), strict=False)
        return [
            Summary(t.decode(), lines.decode()) if has else Summary("", "")
            for has, t, lines in rows
        ]
