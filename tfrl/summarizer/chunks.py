"""Divides long articles into chunks that a model can read whole.

A chunk is a run of whole sentences. Only a sentence that is itself too long is divided further.
"""

import bisect
import itertools
from collections.abc import Callable, Sequence

import regex

from tfrl.summarizer.seq2seq import Tokenizer
from tfrl.text.examples import Example

CountTokens = Callable[[list[str]], list[int]]
# A sentence starts with the space before it, as a token does.
_SENTENCE_START = regex.compile(
    r"""(?<=[.!?]['"\p{Pe}\p{Pf}]?)(?=\s)|(?<=[。！？])|(?<=\S)(?=\n)"""
)
_WORD_START = regex.compile(r"(?<=\S)(?=\s)")


def chunks_of(
    articles: Sequence[str], tokenizer: Tokenizer, limit: int, pretokenized: bool = False
) -> list[list[str]]:
    """Returns each article's chunks of at most `limit` tokens. One that fits is its only chunk."""

    def count(texts: list[str]) -> list[int]:
        corpus = tokenizer.tokenize([Example("", text) for text in texts], pretokenized)
        return list(corpus.article_lengths.tolist())

    return [
        [article] if length <= limit else _divided(article, count, limit)
        for article, length in zip(articles, count(list(articles)), strict=True)
    ]


def _divided(article: str, count: CountTokens, limit: int) -> list[str]:
    """Returns as few chunks as are possible, of about equal lengths."""
    parts, lengths = _shortened(list(filter(None, _SENTENCE_START.split(article))), count, limit)
    # Chunks that are all filled to the limit could leave a last one that is too short to summarize.
    fewest = len(_starts(lengths, limit))
    budget = bisect.bisect_left(
        range(limit), True, key=lambda x: len(_starts(lengths, x)) <= fewest
    )
    bounds = itertools.pairwise([*_starts(lengths, budget), len(parts)])
    chunks = ["".join(parts[start:end]).strip() for start, end in bounds]
    return _shortened(chunks, count, limit)[0]  # A chunk can have more subwords than its parts.


def _shortened(texts: list[str], count: CountTokens, limit: int) -> tuple[list[str], list[int]]:
    """Returns the texts, with those beyond the limit in pieces, and each one's number of tokens."""
    while True:
        lengths = count(texts)
        shorter = [
            piece
            for text, length in zip(texts, lengths, strict=True)
            for piece in (_pieces(text, length // limit + 1) if length > limit else [text])
        ]
        if len(shorter) == len(texts):
            return texts, lengths
        texts = shorter


def _pieces(text: str, count: int) -> list[str]:
    """Divides a text evenly, between its words or, if it has only one, between its characters."""
    units = _WORD_START.split(text.rstrip())
    units = units if len(units) > 1 else list(text)
    size = -(-len(units) // count)
    return ["".join(units[start : start + size]) for start in range(0, len(units), size)]


def _starts(lengths: list[int], budget: int) -> list[int]:
    """Returns the index of each chunk's first part, if every chunk takes what fits in `budget`."""
    starts, used = [0], 0
    for index, length in enumerate(lengths):
        if used and length and used + length > budget:
            starts.append(index)
            used = 0
        used += length
    return starts
