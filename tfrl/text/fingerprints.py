"""Hashes of tokenized texts, by which a run recognizes the articles that it was trained on."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from tfrl.text.tokenized import Tokenized

Hashes = NDArray[np.uint64]


def article_hashes(corpus: Tokenized) -> Hashes:
    """Return a hash of each article's words in order. Letter case and spacing do not count."""
    return _text_hashes(corpus)[0::2]


def corpus_digest(corpus: Tokenized) -> str:
    """Return one digest of all the articles and summaries, in order."""
    return hashlib.sha256(_text_hashes(corpus).tobytes()).hexdigest()


def _text_hashes(corpus: Tokenized) -> Hashes:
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
