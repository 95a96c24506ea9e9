"""A trained model, from articles to summaries."""

from collections.abc import Iterator
from typing import NamedTuple

import tensorflow as tf

from tfrl.run.progress import StepTimer, progress_bar
from tfrl.summarizer.config import DecodingConfig, Lengths
from tfrl.summarizer.model import PointerGenerator
from tfrl.summarizer.runs import Run
from tfrl.summarizer.search import Found, beam_search
from tfrl.text.batching import in_order
from tfrl.text.detokenizer import Detokenizer
from tfrl.text.encoder import Batch, Encoder
from tfrl.text.tokenized import Integers, Tokenized

_BATCH_SIZE = 32


class Summary(NamedTuple):
    text: str
    lines: str  # A sentence per line.


class Page(NamedTuple):
    """A batch with the text behind it. Only its first `len(rows)` examples are real."""

    rows: Integers
    pieces: tf.Tensor
    batch: Batch


class Texts:
    """Fixed examples as a run's batches, and what is written for them as text."""

    def __init__(self, run: Run, tokens: Tokenized, lengths: Lengths) -> None:
        self._tokens = tokens
        self._lengths = lengths
        self._encode = Encoder(run.vocabulary, tokens.pretokenized)
        self._render = Detokenizer(run.vocabulary, run.orthography, tokens.pretokenized)

    def __len__(self) -> int:
        return len(self._tokens)

    def pages(self) -> Iterator[Page]:
        tokens, lengths = self._tokens, self._lengths
        cut = tokens.article_lengths.clip(1, lengths.max_enc_steps)
        for (rows, width), real in in_order(cut, _BATCH_SIZE):
            pieces = tokens.articles(rows, width)
            batch = self._encode(pieces, tokens.abstracts(rows, lengths.max_dec_steps))
            yield Page(rows[:real], pieces, batch)

    def written(self, page: Page, words: tf.Tensor) -> list[Summary]:
        """words: [B, T] without STOP. An empty article's summary is empty."""
        texts, lines = (x.numpy() for x in self._render(page.pieces, page.batch.source, words))
        return [
            Summary(text.decode(), line.decode()) if length else Summary("", "")
            for length, text, line in zip(
                self._tokens.article_lengths[page.rows], texts, lines, strict=False
            )
        ]


class Decoded(NamedTuple):
    summaries: list[Summary]
    seconds_per_article: float


def summarize(model: PointerGenerator, texts: Texts, config: DecodingConfig) -> Decoded:
    @tf.function(jit_compile=True, autograph=False)
    def search(source: tf.Tensor) -> Found:
        return beam_search(model, model.encode(source), config)

    summaries: list[Summary] = []
    timer = StepTimer()
    with progress_bar("decode", len(texts), "article") as bar:
        for page in texts.pages():
            summaries += texts.written(page, search(page.batch.source).words)
            timer.lap()
            bar.update(len(page.rows))
    return Decoded(summaries, timer.median() / min(_BATCH_SIZE, len(texts)))
