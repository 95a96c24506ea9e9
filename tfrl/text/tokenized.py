"""A tokenized corpus: articles and summaries as indices into a list of their distinct pieces.

This form depends on no vocabulary and no length limit, so one stored copy serves every run. Its
hashes let a run recognize the data that it was trained on.
"""

import concurrent.futures
import dataclasses
import functools
import hashlib
import io
import mmap
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Self

import msgspec
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfrl.files.documents import NPY_ERRORS, Damaged, Format
from tfrl.files.writing import replacing
from tfrl.text import tokenizer
from tfrl.text.examples import Example
from tfrl.text.vocabulary import Vocabulary

Integers = NDArray[np.integer]
Hashes = NDArray[np.uint64]
_CHUNK = 1000  # The examples that are handled at once.
_THREADS = 3  # Each holds a chunk's pieces, which take about 60 MiB for news articles.
_MIN_EXAMPLES = 2  # A word enters the vocabulary if this many examples have it.


class _PieceList(msgspec.Struct):
    pretokenized: bool
    pieces: list[str]


_PIECES = Format("tfrl piece list", 1, _PieceList)


@dataclasses.dataclass(frozen=True, eq=False)
class TokenizedCorpus:
    """N examples as 2N texts: the first article, its summary, the second article, and so on.

    Attributes:
        pieces: The distinct pieces, as `tokenizer` defines them. The first is "", which pads.
        tokens: The indices into `pieces` of all the texts, one text after another.
        offsets: Where each text starts in `tokens`, and where the last one ends, [2N + 1].
        pretokenized: Whether the texts came split into tokens, so that pieces have no spaces.
        examples: The examples themselves, if they are at hand. They are not stored with the tokens.
    """

    pieces: list[str]
    tokens: Integers
    offsets: Integers
    pretokenized: bool
    examples: Sequence[Example] = ()

    @classmethod
    def from_examples(
        cls,
        examples: Sequence[Example],
        pretokenized: bool = False,
        scratch: IO[bytes] | None = None,
    ) -> Self:
        """Tokenizes examples, or splits them at white space if they are `pretokenized`.

        The tokens are kept in `scratch`, which is an empty file, or in memory if there is none.
        """

        def split(start: int) -> list[NDArray[Any]]:
            chunk = examples[start : start + _CHUNK]
            texts = tf.constant([text for x in chunk for text in (x.article, x.abstract)])
            return [x.numpy() for x in splitter(texts)]

        splitter, index = _splitter(pretokenized), {b"": 0}
        in_memory, lengths = io.BytesIO(), [np.zeros(1, np.int64)]
        with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
            for distinct, inverse, sizes in pool.map(split, range(0, len(examples), _CHUNK)):
                indices = [index.setdefault(piece, len(index)) for piece in distinct.tolist()]
                (scratch or in_memory).write(np.array(indices, np.int32)[inverse].tobytes())
                lengths.append(sizes)
        offsets = np.cumsum(np.concatenate(lengths))
        tokens = np.frombuffer(in_memory.getbuffer(), np.int32)
        if scratch and offsets[-1]:
            scratch.flush()
            tokens = np.memmap(scratch, np.int32, "r")
        return cls([piece.decode() for piece in index], tokens, offsets, pretokenized)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Opens a stored corpus. Its tokens stay on disk until a batch needs them."""
        stored = _PIECES.read(folder / "pieces.json")
        try:
            tokens = np.load(folder / "tokens.npy", mmap_mode="r")
            offsets = np.load(folder / "offsets.npy")
        except (OSError, *NPY_ERRORS) as error:
            raise Damaged(f"{folder}: damaged ({error}).") from None
        arrays = (tokens, offsets)
        if not (
            all(isinstance(x, np.ndarray) and x.ndim == 1 and x.dtype.kind == "i" for x in arrays)
            and len(offsets) > 1
            and len(offsets) % 2 == 1
            and (offsets[0], offsets[-1]) == (0, len(tokens))
            and (offsets[1:] >= offsets[:-1]).all()  # `np.diff` could overflow.
        ):
            raise Damaged(f"{folder}: damaged (its offsets do not fit its tokens).")
        return cls(stored.pieces, tokens, offsets, stored.pretokenized)

    def write(self, folder: Path) -> None:
        """Stores the corpus as three files in `folder`."""
        with replacing(folder / "tokens.npy") as file:
            header = np.lib.format.header_data_from_array_1_0(self.tokens)
            np.lib.format.write_array_header_1_0(file, header)
            file.writelines(tokens.tobytes() for tokens, _ in self.chunks())
        with replacing(folder / "offsets.npy") as file:
            np.save(file, self.offsets)
        _PIECES.write(folder / "pieces.json", _PieceList(self.pretokenized, self.pieces))

    def __len__(self) -> int:
        return len(self.offsets) // 2

    def first(self, count: int) -> Self:
        """Returns the first `count` examples, with the same list of pieces."""
        if count >= len(self):
            return self
        offsets = self.offsets[: 2 * count + 1]
        return dataclasses.replace(self, tokens=self.tokens[: offsets[-1]], offsets=offsets)

    def take(self, rows: Integers) -> Self:
        """Returns the examples at these distinct, ascending rows, with the same list of pieces."""
        is_taken = np.repeat(np.isin(np.arange(len(self)), rows), 2)
        lengths = np.diff(self.offsets)
        tokens = self.tokens[np.repeat(is_taken, lengths)]
        offsets = np.cumsum([0, *lengths[is_taken]])
        examples = [self.examples[row] for row in rows] if self.examples else ()
        return dataclasses.replace(self, tokens=tokens, offsets=offsets, examples=examples)

    @functools.cached_property
    def article_lengths(self) -> Integers:
        """The number of tokens in each article, [N]."""
        return np.diff(self.offsets)[0::2]

    @property
    def abstract_lengths(self) -> Integers:
        """The number of tokens in each summary, [N]."""
        return np.diff(self.offsets)[1::2]

    def articles(self, rows: Integers, width: int) -> tf.Tensor:
        """Returns these examples' articles as pieces [len(rows), width], truncated or padded."""
        return self._padded(2 * rows, width)

    def abstracts(self, rows: Integers, width: int) -> tf.Tensor:
        """Returns these examples' summaries as pieces [len(rows), width], truncated or padded."""
        return self._padded(2 * rows + 1, width)

    def example(self, row: int) -> Example:
        """Returns an example. Without `examples`, it has only the texts that its tokens spell."""
        if self.examples:
            return self.examples[row]
        return Example("", self._text(2 * row), self._text(2 * row + 1))

    def pair(self, row: int) -> tuple[str, str]:
        """Returns an example's whole article and summary as text."""
        example = self.example(row)
        return example.article, example.abstract

    def _text(self, index: int) -> str:
        tokens = self._gather(slice(self.offsets[index], self.offsets[index + 1])).tolist()
        return (" " if self.pretokenized else "").join([self.pieces[t] for t in tokens]).strip()

    def _padded(self, texts: Integers, width: int) -> tf.Tensor:
        positions = self.offsets[texts, None] + np.arange(width)
        mask = positions < self.offsets[texts + 1, None]
        indices = np.zeros(positions.shape, np.int32)
        indices[mask] = self._gather(positions[mask])
        return tf.gather(self._piece_tensor, indices)

    def _gather(self, positions: slice | Integers) -> Integers:
        """Returns some tokens, checked here because checking in `read` would load them all."""
        tokens = self.tokens[positions]
        if not 0 <= tokens.min(initial=0) <= tokens.max(initial=0) < len(self.pieces):
            raise Damaged("The dataset's tokens/ is damaged. Remove that folder, or prepare again.")
        return tokens

    @functools.cached_property
    def _piece_tensor(self) -> tf.Tensor:
        return tf.constant(self.pieces)

    @functools.cached_property
    def words(self) -> list[str]:
        """The word of each piece, with accents composed."""
        words = tokenizer.words(self._piece_tensor, self.pretokenized).numpy()
        return [unicodedata.normalize("NFC", word.decode()) for word in words]

    def chunks(self) -> Iterator[tuple[Integers, Integers]]:
        """Yields the tokens of many whole examples at a time, and the index of each one's text."""
        for start in range(0, len(self.offsets) - 1, 2 * _CHUNK):
            offsets = self.offsets[start : start + 2 * _CHUNK + 1]
            texts = start + np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
            yield self._gather(slice(offsets[0], offsets[-1])), texts
            # Pages that have been read would otherwise stay in memory, until all the file is there.
            if isinstance(self.tokens.base, mmap.mmap):
                self.tokens.base.madvise(mmap.MADV_DONTNEED)

    def vocabulary(self) -> Vocabulary:
        """Returns the words that several examples have. A rarer word can only be copied."""
        index: dict[str, int] = {}
        word_of_piece = np.array([index.setdefault(word, len(index)) for word in self.words])
        counts, example_counts = np.zeros((2, len(index)), np.int64)
        for tokens, texts in self.chunks():
            words = word_of_piece[tokens]
            counts += np.bincount(words, minlength=len(index))
            pairs = np.sort(texts // 2 * len(index) + words)  # Ten times as fast as `np.unique`.
            distinct = pairs[np.diff(pairs, prepend=-1) != 0] % len(index)
            example_counts += np.bincount(distinct, minlength=len(index))
        is_kept = example_counts >= min(_MIN_EXAMPLES, example_counts.max())
        return Vocabulary.from_counts({w: int(counts[i]) for w, i in index.items() if is_kept[i]})

    @functools.cached_property
    def text_hashes(self) -> Hashes:
        """A hash of each text's words in order, [2N]. Letter case and spacing do not count.

        Run folders store these values, so they must never change.
        """
        digests = (hashlib.blake2b(w.lower().encode(), digest_size=8).digest() for w in self.words)
        word_hashes = np.frombuffer(b"".join(digests), "<u8")
        hashes, start = np.zeros(len(self.offsets) - 1, np.uint64), 0
        for tokens, texts in self.chunks():
            positions = start + np.arange(len(tokens)) - self.offsets[texts]
            np.add.at(hashes, texts, _mix_bits(word_hashes[tokens] + positions.astype(np.uint64)))
            start += len(tokens)
        return hashes


@functools.cache
def _splitter(pretokenized: bool) -> Any:
    """Returns a graph from texts to their distinct pieces, each token's index, and their lengths.

    Run one by one, the ops of a ragged tensor take far longer than splitting a few articles.
    """

    def split(texts: tf.Tensor) -> tuple[tf.Tensor, ...]:
        pieces = tf.strings.split(texts) if pretokenized else tokenizer.split(texts)
        return (*tf.unique(pieces.flat_values), pieces.row_lengths())

    graph = tf.function(split, autograph=False)
    return graph.get_concrete_function(tf.TensorSpec([None], tf.string))


def article_hashes(corpus: TokenizedCorpus) -> Hashes:
    """Returns a hash of each article, [N]. It shares one cached pass with `corpus_digest`."""
    return corpus.text_hashes[0::2].copy()


def corpus_digest(corpus: TokenizedCorpus) -> str:
    """Returns one digest of all the articles and summaries, in order."""
    return hashlib.sha256(corpus.text_hashes.tobytes()).hexdigest()


def _mix_bits(values: Hashes) -> Hashes:
    """Scrambles the bits, so that the sum over a text depends on each word's position."""
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # SplitMix64's constants.
        values = (values ^ (values >> np.uint64(31))) * np.uint64(multiplier)
    return values ^ (values >> np.uint64(31))
