"""Turns extended ids back into cased, spaced text, with core TensorFlow ops.

A word that the article has is written as it is there. Other words follow the training corpus's
`Orthography`, and where that says nothing, the rules of punctuation. `tokenizer` defines pieces,
words and extended ids. In shapes, B is the batch, S the articles' width and T the summaries' width.
"""

import collections
import itertools
from pathlib import Path
from typing import NamedTuple, Self

import msgspec
import numpy as np
import regex
import tensorflow as tf

from tfrl.files.documents import Format
from tfrl.text import tokenizer
from tfrl.text.tokenized import TokenizedCorpus
from tfrl.text.tokenizer import lookup_table
from tfrl.text.vocabulary import PAD, SENTENCE_END, UNSPACED, UNSPACED_CHARACTER, Vocabulary

_MAX_CHUNKS = 50  # The first 50,000 examples are enough to learn an orthography from.
_MAX_PAIRS = 20_000
_WIDE_PUNCTUATION = r"[\x{3000}-\x{303F}\x{FF00}-\x{FF65}]"
_NO_SPACE_BEFORE = rf"[.,;:!?%/\p{{Pe}}\p{{Pf}}]|\.+|['’]\pL+|{_WIDE_PUNCTUATION}"
_NO_SPACE_AFTER = rf"[#/\p{{Sc}}\p{{Ps}}\p{{Pi}}]|{_WIDE_PUNCTUATION}"
_QUOTES = ('"', "'", "`", "``")
_UNSEEN = -1
_GUESSED, _LEARNED, _COPIED = range(3)  # Where a gap's spacing comes from, least certain first.
_PIECES, _IDS = tf.TensorSpec([None, None], tf.string), tf.TensorSpec([None, None], tf.int32)
_matches = tf.strings.regex_full_match


class Orthography(msgspec.Struct, frozen=True):
    """How a corpus capitalizes and spaces its words, for writing those that are not copied."""

    spellings: dict[str, str]  # A word's usual case inside a sentence.
    joined: dict[str, bool]  # Whether summaries write "word word" without the space.
    capitalize: bool  # Whether summaries start with a capital.

    @classmethod
    def learn(cls, corpus: TokenizedCorpus, vocabulary: Vocabulary) -> Self:
        """Takes the most frequent form of each known word, and spacing of each pair of them."""
        pieces, words = corpus.pieces, corpus.words
        if corpus.pretokenized or not any(piece != piece.lower() for piece in pieces):
            return cls({}, {}, capitalize=True)  # Each article then decides.
        ends_sentence = np.array([bool(regex.fullmatch(SENTENCE_END, word)) for word in words])
        starts_line = np.array(["\n" in piece for piece in pieces])
        mid_sentence_counts = np.zeros(len(pieces), np.int64)
        first_tokens: list[int] = []
        pairs: collections.Counter[tuple[int, int]] = collections.Counter()
        for tokens, texts in itertools.islice(corpus.chunks(), _MAX_CHUNKS):
            before, after = tokens[:-1], tokens[1:]
            continues, in_abstract = texts[:-1] == texts[1:], texts[1:] % 2 == 1
            mid_sentence = continues & ~ends_sentence[before] & ~starts_line[after]
            mid_sentence_counts += np.bincount(after[mid_sentence], minlength=len(pieces))
            first_tokens += after[in_abstract & ~continues].tolist()
            is_pair = in_abstract & continues
            pairs.update(zip(before[is_pair].tolist(), after[is_pair].tolist(), strict=True))

        forms: collections.Counter[tuple[str, str]] = collections.Counter()
        for index in np.flatnonzero(mid_sentence_counts):
            if words[index] in vocabulary.counts:
                forms[words[index], pieces[index].strip()] += mid_sentence_counts[index]
        spellings = {word: form for (word, form), _ in reversed(forms.most_common())}

        votes: collections.Counter[tuple[str, bool]] = collections.Counter()
        for (left, right), count in pairs.items():
            pair = words[left], words[right]
            if all(word in vocabulary.counts for word in pair) and not "".join(pair).isalnum():
                votes[" ".join(pair), not pieces[right][0].isspace()] += count
        joined = {pair: vote for (pair, vote), _ in reversed(votes.most_common(_MAX_PAIRS))}

        capitals = [index for index in first_tokens if pieces[index].istitle()]
        lower_case = [index for index in first_tokens if pieces[index].islower()]
        return cls(spellings, joined, capitalize=len(capitals) >= 2 * len(lower_case))

    def write(self, path: Path) -> None:
        """Writes an `orthography.json` file atomically."""
        _FORMAT.write(path, self)

    @staticmethod
    def read(path: Path) -> "Orthography":
        """Reads what `write` wrote."""
        return _FORMAT.read(path)


_FORMAT = Format("tfrl orthography", 1, Orthography)


class Summaries(NamedTuple):
    """A batch of summaries as string tensors."""

    text: tf.Tensor  # [B]
    lines: tf.Tensor  # [B] the same with a sentence per line, as summary-level ROUGE needs.
    pieces: tf.Tensor  # [B, T] each word as it is written, with any space before it.


class Detokenizer(tf.Module):
    """Writes summaries as text. Pretokenized ones are joined by spaces, and keep their case."""

    def __init__(
        self, vocabulary: Vocabulary, orthography: Orthography, pretokenized: bool = False
    ) -> None:
        super().__init__()
        self._pretokenized = pretokenized
        self._capitalize = orthography.capitalize
        self._knows_case = bool(orthography.spellings)
        # Each list ends in one entry for all words beyond the vocabulary.
        self._words = tf.constant([*vocabulary.words, ""])
        self._spellings = tf.constant(
            [*(orthography.spellings.get(word, "") for word in vocabulary.words), ""]
        )
        self._joined = lookup_table({k: int(v) for k, v in orthography.joined.items()}, _UNSEEN)

    @tf.function(input_signature=[_PIECES, _IDS, _IDS], autograph=False)
    def __call__(self, pieces: tf.Tensor, source: tf.Tensor, summary: tf.Tensor) -> Summaries:
        """Returns the text of each summary.

        Args:
            pieces: The articles' pieces, [B, S].
            source: The articles' extended ids, [B, S].
            summary: The summaries' extended ids without STOP, padded with PAD, [B, T].
        """
        mask = summary != PAD
        tokens = tf.strings.strip(pieces)
        opens = _opens_sentence(tokens) | _previous(tokens == ":", False)
        opens |= _matches(pieces, r"(?s)\s*\n.*")
        position, copied, continues = _align(source, summary, opens)
        piece = tf.gather(pieces, position, batch_dims=1)
        token = tf.strings.strip(piece)
        vocab_ids = tf.minimum(summary, tf.size(self._words) - 1)
        word, usual_form = tf.gather(self._words, vocab_ids), tf.gather(self._spellings, vocab_ids)
        if self._pretokenized:
            return _join(tf.where(copied, token, word), tf.zeros_like(mask), mask)

        # The capital that opens one of the article's sentences says nothing about the word.
        keeps_case = copied & ((usual_form == "") | ~tf.gather(opens, position, batch_dims=1))
        written = tf.where(keeps_case, token, tf.where(usual_form == "", word, usual_form))
        words = tokenizer.words(written)
        learned = self._joined.lookup(_previous(words, "") + " " + words)
        joined = tf.where(learned == _UNSEEN, _joined_by_rule(words), learned == 1)
        joined = tf.where(continues, piece == token, joined)
        certainty = tf.where(continues, _COPIED, tf.where(learned == _UNSEEN, _GUESSED, _LEARNED))
        joined = _with_even_hyphens(words, joined, certainty, copied & (piece != token))
        if self._capitalize:
            # If the corpus had no case to learn from, the article decides.
            has_capitals = tf.reduce_any(_matches(tokens, r".*\p{Lu}.*"), 1, keepdims=True)
            cased = has_capitals | self._knows_case
            starts = _opens_sentence(written) & ~continues
            as_written = continues & _opens_sentence(written)
            written = tf.where(as_written, token, written)
            written = tf.where(cased & starts, _capitalized(written), written)
        return _join(written, joined, mask)


def _joined_by_rule(words: tf.Tensor) -> tf.Tensor:
    """Tells where the rules of punctuation put no space before a word. Shapes are [B, T]."""
    unspaced = _matches(words, UNSPACED_CHARACTER)
    rule = _matches(words, _NO_SPACE_BEFORE) | _matches(_previous(words, ""), _NO_SPACE_AFTER)
    rule |= unspaced & _previous(unspaced, False)
    for quote in _QUOTES:
        is_open = tf.cumsum(tf.cast(words == quote, tf.int32), 1) % 2 == 1
        rule |= ((words == quote) & ~is_open) | _previous((words == quote) & is_open, False)
    return rule


def _with_even_hyphens(
    words: tf.Tensor, joined: tf.Tensor, certainty: tf.Tensor, spaced_in_article: tf.Tensor
) -> tf.Tensor:
    """Spaces a hyphen between two words alike on both sides, as its more certain side is.

    The article's own uneven hyphens, as in "gcc -O2" or "pre- and", stay. All shapes are [B, T].
    """
    is_word = _matches(words, r"[\pL\pN].*")
    is_hyphen = (words == "-") & _previous(is_word, False) & _next(is_word, False)
    left, right = certainty, _next(certainty, _GUESSED)
    even = tf.where(left >= right, joined, _next(joined, False))
    even = tf.where(tf.maximum(left, right) == _GUESSED, ~spaced_in_article, even)
    is_copied_whole = (right == _COPIED) & ((left == _COPIED) | spaced_in_article)
    joined = tf.where(is_hyphen & is_copied_whole, ~spaced_in_article, joined)
    evened = is_hyphen & ~is_copied_whole
    return tf.where(
        _previous(evened, False), _previous(even, False), tf.where(evened, even, joined)
    )


def _align(
    source: tf.Tensor, summary: tf.Tensor, opens: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Finds where in the article each word of a summary was most likely copied from.

    It prefers a position that follows the summary's previous word, then one that precedes its next
    word, and then one that does not open a sentence, which `opens` [B, S] marks.

    Returns:
        The position, whether the article has the word, and whether the summary's previous word
        stands before it there too. Each is [B, T].
    """
    same = (summary[:, :, None] == source[:, None]) & (source[:, None] != PAD)  # [B, T, S]
    follows = same & tf.pad(same[:, :-1, :-1], [[0, 0], [1, 0], [1, 0]])
    leads = same & tf.pad(same[:, 1:, 1:], [[0, 0], [0, 1], [0, 1]])
    evidence = (follows, leads, same & ~opens[:, None], same)
    rank = sum(tf.cast(e, tf.int32) * w for e, w in zip(evidence, (8, 4, 2, 1), strict=True))
    return tf.argmax(rank, -1), tf.reduce_any(same, -1), tf.reduce_any(follows, -1)


def _previous(values: tf.Tensor, first: str | bool) -> tf.Tensor:
    """Returns the value before each position of [B, T], with `first` at the start."""
    return tf.concat([tf.fill(tf.shape(values[:, :1]), first), values[:, :-1]], 1)


def _next(values: tf.Tensor, last: str | bool | int) -> tf.Tensor:
    """Returns the value after each position of [B, T], with `last` at the end."""
    return tf.concat([values[:, 1:], tf.fill(tf.shape(values[:, :1]), last)], 1)


def _opens_sentence(tokens: tf.Tensor) -> tf.Tensor:
    return _previous(_matches(tokens, SENTENCE_END), True)


def _capitalized(tokens: tf.Tensor) -> tf.Tensor:
    """Gives plain words a capital. `iPhone` and `os.path` stay as they are."""
    first = tf.strings.upper(tf.strings.substr(tokens, 0, 1, "UTF8_CHAR"), encoding="utf-8")
    rest = tf.strings.regex_replace(tokens, "^.", "", replace_global=False)
    return tf.where(_matches(tokens, r"[\p{Ll}\p{M}]+"), first + rest, tokens)


def _join(tokens: tf.Tensor, joined: tf.Tensor, mask: tf.Tensor) -> Summaries:
    """Concatenates the tokens [B, T] in `mask`, with a space before those that are not `joined`."""
    spaces = tf.where(joined, "", " ")
    closes = _matches(tokens, r"[.!?\"'\p{Pe}\p{Pf}]|''")
    starts_line = _opens_sentence(tokens) & (~joined | _matches(tokens, f"[{UNSPACED}].*"))
    breaks = tf.where(starts_line & ~closes, "\n", spaces)
    pieces, lines = (tf.where(mask, gaps + tokens, "") for gaps in (spaces, breaks))
    text, lines = (tf.strings.strip(tf.strings.reduce_join(x, 1)) for x in (pieces, lines))
    return Summaries(text, lines, pieces)
