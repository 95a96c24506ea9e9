"""Pairs of texts as indices into a list of their distinct pieces.

This form depends on no vocabulary and no length limit, so one copy serves every run.

Hashes of tokenized texts, by which a run recognizes the articles that it was trained on.
"""

import concurrent.futures
import dataclasses
import functools
import hashlib
import itertools
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfrl.files.documents import NPY_DAMAGE, Damaged, DictFormat
from tfrl.files.writing import replacing
from tfrl.text import tokenizer
from tfrl.text.examples import Example
from tfrl.text.vocabulary import Vocabulary

Integers = NDArray[np.integer]
_PIECES = DictFormat("tfrl piece list", 1, {"pretokenized": bool, "pieces": list[str]})
_CHUNK = 1000  # Examples handled at once.
_THREADS = 4  # Beyond that, Python's share of the work is the limit.
_FEWEST_DOCUMENTS = 2


@dataclasses.dataclass(frozen=True, eq=False)
class TokenizedCorpus:
    pieces: list[str]  # The first is "", which pads.
    tokens: Integers  # Indices into `pieces`: an article, its abstract, the next article, ...
    offsets: Integers  # [2 * examples + 1] where each text starts.
    pretokenized: bool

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
        return dataclasses.replace(self, tokens=tokens, offsets=np.cumsum([0, *lengths[is_taken]]))

    @functools.cached_property
    def article_lengths(self) -> Integers:
        return np.diff(self.offsets)[0::2]

    @property
    def abstract_lengths(self) -> Integers:
        return np.diff(self.offsets)[1::2]

    def articles(self, rows: Integers, width: int) -> tf.Tensor:
        """Pieces [len(rows), width], cut or padded."""
        return self._texts(2 * rows, width)

    def abstracts(self, rows: Integers, width: int) -> tf.Tensor:
        return self._texts(2 * rows + 1, width)

    def pair(self, row: int) -> tuple[str, str]:
        """A whole article and its abstract, as text again."""
        article, abstract = (
            (" " if self.pretokenized else "").join(
                [self.pieces[t] for t in self._at(slice(a, b)).tolist()]
            )
            for a, b in itertools.pairwise(self.offsets[2 * row : 2 * row + 3])
        )
        return article.strip(), abstract.strip()

    def _texts(self, texts: Integers, width: int) -> tf.Tensor:
        places = self.offsets[texts, None] + np.arange(width)
        real = places < self.offsets[texts + 1, None]
        indices = np.zeros(places.shape, np.int32)
        indices[real] = self._at(places[real])
        return tf.gather(self._piece_tensor, indices)

    def _at(self, places: slice | Integers) -> Integers:
        """Checked here, because checking on opening would read the whole file."""
        tokens = self.tokens[places]
        if not 0 <= tokens.min(initial=0) <= tokens.max(initial=0) < len(self.pieces):
            raise Damaged("The dataset's tokens/ is damaged. Remove that folder, or prepare again.")
        return tokens

    @functools.cached_property
    def _piece_tensor(self) -> tf.Tensor:
        return tf.constant(self.pieces)

    @functools.cached_property
    def words(self) -> list[str]:
        """Each piece's word, with accents composed."""
        words = tokenizer.words(self._piece_tensor, self.pretokenized).numpy()
        return [unicodedata.normalize("NFC", word.decode()) for word in words]

    def chunks(self) -> Iterator[tuple[Integers, Integers]]:
        """Runs of whole examples' tokens, and for each token the number of its text."""
        for first in range(0, len(self.offsets) - 1, 2 * _CHUNK):
            offsets = self.offsets[first : first + 2 * _CHUNK + 1]
            texts = first + np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
            yield self._at(slice(offsets[0], offsets[-1])), texts

    def vocabulary(self) -> Vocabulary:
        """Words that several examples have: a name that only one has is copied, never learnt."""
        index: dict[str, int] = {}
        word_of_piece = np.array([index.setdefault(word, len(index)) for word in self.words])
        counts, documents = np.zeros((2, len(index)), np.int64)
        for tokens, texts in self.chunks():
            words = word_of_piece[tokens]
            counts += np.bincount(words, minlength=len(index))
            pairs = np.sort(texts // 2 * len(index) + words)  # Ten times as fast as `np.unique`.
            distinct = pairs[np.diff(pairs, prepend=-1) != 0] % len(index)
            documents += np.bincount(distinct, minlength=len(index))
        fewest = min(_FEWEST_DOCUMENTS, documents.max())
        return Vocabulary.from_counts(
            {word: int(counts[i]) for word, i in index.items() if documents[i] >= fewest}
        )

    @classmethod
    def from_examples(cls, examples: Sequence[Example], pretokenized: bool = False) -> Self:
        def split(first: int) -> list[Any]:
            chunk = examples[first : first + _CHUNK]
            texts = tf.constant([text for e in chunk for text in (e.article, e.abstract)])
            pieces = tf.strings.split(texts) if pretokenized else tokenizer.split(texts)
            return [x.numpy() for x in (*tf.unique(pieces.flat_values), pieces.row_lengths())]

        index = {b"": 0}
        tokens, lengths = [np.zeros(0, np.int32)], [np.zeros(1, np.int64)]
        with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
            for distinct, places, sizes in pool.map(split, range(0, len(examples), _CHUNK)):
                known = [index.setdefault(piece, len(index)) for piece in distinct]
                tokens.append(np.array(known, np.int32)[places])
                lengths.append(sizes)
        offsets = np.cumsum(np.concatenate(lengths))
        return cls([p.decode() for p in index], np.concatenate(tokens), offsets, pretokenized)

    def write(self, folder: Path) -> None:
        for name, array in (("tokens", self.tokens), ("offsets", self.offsets)):
            with replacing(folder / f"{name}.npy") as file:
                np.save(file, array)
        _PIECES.write(
            folder / "pieces.json", {"pretokenized": self.pretokenized, "pieces": self.pieces}
        )

    @classmethod
    def read(cls, folder: Path) -> Self:
        """The tokens stay on disk until a batch needs them."""
        content = _PIECES.read(folder / "pieces.json")
        try:
            tokens = np.load(folder / "tokens.npy", mmap_mode="r")
            offsets = np.load(folder / "offsets.npy")
        except (OSError, *NPY_DAMAGE) as error:
            raise Damaged(f"{folder}: damaged ({error}).") from None
        if not (
            all(
                isinstance(x, np.ndarray) and (x.ndim, x.dtype.kind) == (1, "i")
                for x in (tokens, offsets)
            )
            and len(offsets) > 1
            and len(offsets) % 2
            and offsets[0] == 0
            and (offsets[1:] >= offsets[:-1]).all()  # Differences could overflow.
            and offsets[-1] == len(tokens)
        ):
            raise Damaged(f"{folder}: damaged (its offsets do not fit its tokens).")
        return cls(content["pieces"], tokens, offsets, content["pretokenized"])


Hashes = NDArray[np.uint64]


def article_hashes(corpus: TokenizedCorpus) -> Hashes:
    """Return a hash of each article's words in order. Letter case and spacing do not count."""
    return _text_hashes(corpus)[0::2]


def corpus_digest(corpus: TokenizedCorpus) -> str:
    """Return one digest of all the articles and summaries, in order."""
    return hashlib.sha256(_text_hashes(corpus).tobytes()).hexdigest()


def _text_hashes(corpus: TokenizedCorpus) -> Hashes:
    """Run folders store these values, so the function must never change."""
    digests = (hashlib.blake2b(w.lower().encode(), digest_size=8).digest() for w in corpus.words)
    word_hashes = np.frombuffer(b"".join(digests), "<u8")
    hashes, start = np.zeros(len(corpus.offsets) - 1, np.uint64), 0
    for tokens, texts in corpus.chunks():
        places = start + np.arange(len(tokens)) - corpus.offsets[texts]
        np.add.at(hashes, texts, _mixed(word_hashes[tokens] + places.astype(np.uint64)))
        start += len(tokens)
    return hashes


def _mixed(values: Hashes) -> Hashes:
    """Scramble the bits, so that the sum over a text depends on which word is in which place."""
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # SplitMix64's constants.
        values = (values ^ (values >> np.uint64(31))) * np.uint64(multiplier)
    return values ^ (values >> np.uint64(31))
