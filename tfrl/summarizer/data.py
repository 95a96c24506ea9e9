"""From a tokenized corpus to a network's batches, and from the ids that it writes to text."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfrl.summarizer.config import Architecture, Lengths, TrainingConfig
from tfrl.summarizer.seq2seq import Tokenizer
from tfrl.text.batching import BatchIndices, BucketSampler, in_order
from tfrl.text.columns import Required
from tfrl.text.config import CorpusOptions
from tfrl.text.detokenizer import Detokenizer, Orthography, Summaries
from tfrl.text.examples import IN_MEMORY, Example, from_rows, rows_in_memory, usable_pairs
from tfrl.text.tokenized import Integers, TokenizedCorpus
from tfrl.text.tokenizer import Batch, Encoder, words
from tfrl.text.vocabulary import PAD, STOP, Vocabulary

EVAL_BATCH_SIZE = 32  # The most examples that are decoded or scored at once.
_SHORT_SUMMARY = 32  # Sorting summaries this short saves little time, and raises the loss.


class WordTokenizer:
    """The `Tokenizer` for a vocabulary of lower-cased words.

    An article's unknown words get ids beyond the vocabulary, so that a network can copy them.
    Case and spacing are restored from the article, or else from the corpus's `orthography`.
    """

    max_batch_tokens = None

    def __init__(self, vocabulary: Vocabulary, orthography: Orthography) -> None:
        self.vocabulary, self.orthography = vocabulary, orthography
        # Lookup tables take long to fill, so those for raw or pretokenized text wait for a use.
        self._encoder = functools.cache(functools.partial(Encoder, vocabulary))
        self._detokenizer = functools.cache(functools.partial(Detokenizer, vocabulary, orthography))

    @classmethod
    def from_pairs(cls, pairs: Iterable[Any], vocab_size: int = Architecture.vocab_size) -> Self:
        """Learns the commonest words and their spelling from (article, summary) pairs.

        `vocab_size` is the most ids, with the four special ones, and 0 sets no limit. A word that
        only one pair has is left to be copied.
        """
        corpus = TokenizedCorpus.from_examples(examples_in_memory(pairs))
        vocabulary = corpus.vocabulary().truncate(vocab_size)
        return cls(vocabulary, Orthography.learn(corpus, vocabulary))

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        """Reads the tokenizer of a run, or one that `save` wrote."""
        vocabulary = Vocabulary.read(Path(folder, "vocab"), "utf-8")
        return cls(vocabulary, Orthography.read(Path(folder, "orthography.json")))

    def save(self, folder: str | Path) -> None:
        """Writes `vocab` and `orthography.json` into the folder."""
        self.vocabulary.write(Path(folder, "vocab"))
        self.orthography.write(Path(folder, "orthography.json"))

    @property
    def vocab_size(self) -> int:
        return len(self.vocabulary)

    def tokenize(self, examples: Sequence[Example], pretokenized: bool = False) -> TokenizedCorpus:
        corpus = TokenizedCorpus.from_examples(examples, pretokenized)
        return dataclasses.replace(corpus, examples=examples)

    def encode(
        self, articles: tf.Tensor, summaries: tf.Tensor, pretokenized: bool = False
    ) -> Batch:
        batch: Batch = self._encoder(pretokenized)(articles, summaries)
        return batch

    def detokenize(
        self, articles: tf.Tensor, source: tf.Tensor, ids: tf.Tensor, pretokenized: bool = False
    ) -> Summaries:
        without_stop = tf.where(ids == STOP, PAD, ids)
        summaries: Summaries = self._detokenizer(pretokenized)(articles, source, without_stop)
        return summaries

    def spell(self, article: tf.Tensor, pretokenized: bool = False) -> list[str]:
        space = " " if pretokenized else ""  # Other pieces carry their own spaces.
        return [space + piece.decode() for piece in article.numpy() if piece]

    def token_names(
        self, article: tf.Tensor, source: tf.Tensor, pretokenized: bool = False
    ) -> dict[int, str]:
        names = map(bytes.decode, words(article, pretokenized).numpy())
        copyable = dict(zip(source.numpy().tolist(), names, strict=True))
        return copyable | dict(enumerate(self.vocabulary.words))

    def match_ids(self, ids: tf.Tensor) -> tf.Tensor:
        """Returns `ids` as they are, since the cases of a word share one id already."""
        return ids

    def public_ids(self, ids: Sequence[int]) -> list[int]:
        return list(ids)


class Summary(NamedTuple):
    """A summary as text."""

    text: str
    lines: str  # The same with a sentence per line, as summary-level ROUGE needs.


@dataclasses.dataclass(frozen=True)
class TextBatch:
    """A batch of ids, with the texts behind it."""

    tensors: Batch  # What the network reads. With a frozen encoder it is an `EncodedBatch`.
    pieces: tf.Tensor  # [B, S] the articles' tokens as they were written.
    tokenizer: Tokenizer
    corpus: TokenizedCorpus
    rows: Integers  # [B] indices into the corpus.
    size: int  # The number of examples. Any later rows are repeats that only fill the batch.
    offset: int  # The first row's index in the global batch, which workers share.

    @property
    def article_lengths(self) -> Integers:
        """The tokens of each example's whole article, [size]."""
        return self.corpus.article_lengths[self.rows[: self.size]]

    @property
    def has_text(self) -> NDArray[np.bool_]:
        """Whether each example's article has any token, [size]."""
        return self.article_lengths > 0

    @property
    def is_truncated(self) -> NDArray[np.bool_]:
        """Whether each example's article is longer than what the network reads, [size]."""
        return self.article_lengths > int(self.pieces.shape[1])

    @property
    def examples(self) -> list[Example]:
        """The examples, whole and as text, [size]."""
        return [self.corpus.example(row) for row in self.rows[: self.size]]

    def token_names(self, row: int) -> dict[int, str]:
        """Returns a label for each id that the row's summary can have."""
        source = self.tensors.source[row]
        return self.tokenizer.token_names(self.pieces[row], source, self.corpus.pretokenized)

    def render(self, ids: tf.Tensor) -> Summaries:
        """Returns the text of `ids` [B, T] as string tensors, for every row."""
        source = self.tensors.source
        return self.tokenizer.detokenize(self.pieces, source, ids, self.corpus.pretokenized)

    def detokenize(self, ids: tf.Tensor) -> list[Summary]:
        """Returns each example's summary, given `ids` [B, T]. An empty article's is empty."""
        rendered = self.render(ids)
        rows = zip(self.has_text, rendered.text.numpy(), rendered.lines.numpy(), strict=False)
        return [
            Summary(text.decode(), lines.decode()) if has_text else Summary("", "")
            for has_text, text, lines in rows
        ]

    def detokenize_all(self, ids: NDArray[np.int32]) -> list[list[Summary]]:
        """Returns each example's N summaries, given `ids` [B, N, T]."""
        columns = [self.detokenize(tf.constant(ids[:, n])) for n in range(ids.shape[1])]
        return [list(summaries) for summaries in zip(*columns, strict=True)]


class DataLoader:
    """Makes batches of a corpus, with its texts truncated to `lengths`."""

    def __init__(self, tokenizer: Tokenizer, corpus: TokenizedCorpus, lengths: Lengths) -> None:
        self.tokenizer, self.corpus, self.lengths = tokenizer, corpus, lengths
        self._widths = corpus.article_lengths.clip(1, lengths.max_enc_steps)

    def __len__(self) -> int:
        return len(self.corpus)

    @property
    def eval_batch_size(self) -> int:
        """The number of examples in each batch of `in_order`."""
        size = min(EVAL_BATCH_SIZE, len(self))
        if most := self.tokenizer.max_batch_tokens:
            tokens = int(self._widths.max()) + self.lengths.max_dec_steps
            size = min(size, max(1, most // tokens))
        return size

    def batch(self, rows: BatchIndices, size: int | None = None, offset: int = 0) -> TextBatch:
        """Returns the batch of these rows. `TextBatch` describes `size` and `offset`."""
        corpus, indices = self.corpus, rows.indices
        pieces = corpus.articles(indices, rows.width)
        summaries = corpus.abstracts(indices, self.lengths.max_dec_steps)
        tensors = self.tokenizer.encode(pieces, summaries, corpus.pretokenized)
        size = size or len(indices)
        return TextBatch(tensors, pieces, self.tokenizer, corpus, indices, size, offset)

    def in_order(self, start: int = 0) -> Iterator[TextBatch]:
        """Yields the corpus in batches of one shape, without those that begin before `start`."""
        for rows, size in in_order(self._widths, self.eval_batch_size):
            if rows.indices[0] >= start:
                yield self.batch(rows, size)

    def shuffled(
        self, config: TrainingConfig, worker: int = 0, workers: int = 1
    ) -> Callable[[int], TextBatch]:
        """Returns a function from a training step to this worker's part of that step's batch."""
        sampler = BucketSampler(
            self._widths,
            sorting_lengths(self.corpus, self.lengths.max_dec_steps),
            config.batch_size,
            config.length_buckets,
            config.seed,
            config.bucketing_cache_size,
        )
        size = config.batch_size // workers
        offset = worker * size

        def batch_at(step: int) -> TextBatch:
            indices, width = sampler[step]
            return self.batch(BatchIndices(indices[offset : offset + size], width), offset=offset)

        return batch_at


def examples_in_memory(pairs: Iterable[Any]) -> list[Example]:
    """Returns the usable examples among (article, summary) pairs, dicts or a DataFrame's rows."""
    rows = list(rows_in_memory(pairs))
    examples = from_rows(IN_MEMORY, lambda: rows, CorpusOptions(), Required())
    return list(usable_pairs(examples, str(IN_MEMORY)))


def sorting_lengths(corpus: TokenizedCorpus, max_dec_steps: int) -> Integers:
    """Returns each summary's decoder steps, or zeros if batches are not to be sorted by them."""
    longest = max_dec_steps if max_dec_steps > _SHORT_SUMMARY else 0
    return np.minimum(corpus.abstract_lengths + 1, longest)
