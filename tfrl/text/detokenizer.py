"""How a corpus spells and spaces its words, for writing those that are not copied.

Extended ids to cased, spaced text, in core TensorFlow ops.

A word that the article has is written as it is there. The rest follow the training corpus's
orthography, and where that is silent, the rules of punctuation.
"""

import collections
import dataclasses
import itertools
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import regex
import tensorflow as tf

from tfrl.files.documents import DictFormat
from tfrl.text import tokenizer
from tfrl.text.patterns import SENTENCE_END, UNSPACED, UNSPACED_CHARACTER
from tfrl.text.tokenized import TokenizedCorpus
from tfrl.text.tokenizer import lookup_table
from tfrl.text.vocabulary import PAD, Vocabulary

_FORMAT = DictFormat(
    "tfrl orthography",
    1,
    {"spellings": dict[str, str], "joined": dict[str, bool], "capitalize": bool},
)
_MOST_CHUNKS = 50  # Habits show in the first 50,000 examples.
_MOST_PAIRS = 20_000


@dataclasses.dataclass(frozen=True)
class Orthography:
    spellings: dict[str, str]  # A word's usual case inside a sentence.
    joined: dict[str, bool]  # Whether summaries write "word word" without the space.
    capitalize: bool  # Whether summaries start with a capital.

    @classmethod
    def learn(cls, corpus: TokenizedCorpus, vocabulary: Vocabulary) -> Self:
        pieces, words = corpus.pieces, corpus.words
        if corpus.pretokenized or not any(piece != piece.lower() for piece in pieces):
            return cls({}, {}, capitalize=True)  # Nothing to learn, so articles decide.
        ends = np.array([bool(regex.fullmatch(SENTENCE_END, word)) for word in words])
        starts_line = np.array(["\n" in piece for piece in pieces])
        inside = np.zeros(len(pieces), np.int64)
        openers: list[int] = []
        pairs: collections.Counter[tuple[int, int]] = collections.Counter()
        for tokens, texts in itertools.islice(corpus.chunks(), _MOST_CHUNKS):
            before, after = tokens[:-1], tokens[1:]
            continues, in_abstract = texts[:-1] == texts[1:], texts[1:] % 2 == 1
            mid_sentence = continues & ~ends[before] & ~starts_line[after]
            inside += np.bincount(after[mid_sentence], minlength=len(pieces))
            openers += after[in_abstract & ~continues].tolist()
            chosen = in_abstract & continues
            pairs.update(zip(before[chosen].tolist(), after[chosen].tolist(), strict=True))

        forms: collections.Counter[tuple[str, str]] = collections.Counter()
        for index in np.flatnonzero(inside):
            if words[index] in vocabulary.counts:
                forms[words[index], pieces[index].strip()] += inside[index]
        spellings = {word: form for (word, form), _ in reversed(forms.most_common())}

        votes: collections.Counter[tuple[str, bool]] = collections.Counter()
        for (left, right), count in pairs.items():
            pair = words[left], words[right]
            if all(word in vocabulary.counts for word in pair) and not "".join(pair).isalnum():
                votes[" ".join(pair), not pieces[right][0].isspace()] += count
        joined = {pair: vote for (pair, vote), _ in reversed(votes.most_common(_MOST_PAIRS))}

        capitals = sum(pieces[index].istitle() for index in openers)
        return cls(spellings, joined, capitals >= 2 * sum(pieces[i].islower() for i in openers))

    def write(self, path: Path) -> None:
        _FORMAT.write(path, dataclasses.asdict(self))

    @classmethod
    def read(cls, path: Path) -> Self:
        content = _FORMAT.read(path)
        return cls(*(content[name] for name in _FORMAT.fields))


_WIDE_PUNCTUATION = r"[\x{3000}-\x{303F}\x{FF00}-\x{FF65}]"
_NO_SPACE_BEFORE = rf"[.,;:!?%/\p{{Pe}}\p{{Pf}}]|\.+|['’]\pL+|{_WIDE_PUNCTUATION}"
_NO_SPACE_AFTER = rf"[#/\p{{Sc}}\p{{Ps}}\p{{Pi}}]|{_WIDE_PUNCTUATION}"
_QUOTES = ('"', "'", "`", "``")
_UNSEEN = -1
_GUESSED, _LEARNT, _COPIED = range(3)  # Where a gap's spacing comes from, least certain first.
_IDS = tf.TensorSpec([None, None], tf.int32)

_matches = tf.strings.regex_full_match


class Summaries(NamedTuple):
    text: tf.Tensor  # [B]
    lines: tf.Tensor  # [B] the same with a sentence per line, as summary-level ROUGE needs.
    pieces: tf.Tensor  # [B, T] each word as it is written, with any space before it.


class Detokenizer(tf.Module):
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

    @tf.function(
        input_signature=[tf.TensorSpec([None, None], tf.string), _IDS, _IDS], autograph=False
    )
    def __call__(self, pieces: tf.Tensor, source: tf.Tensor, summary: tf.Tensor) -> Summaries:
        """pieces, source: the articles [B, S]; summary: ids [B, T] without STOP, then PAD."""
        real = summary != PAD
        tokens = tf.strings.strip(pieces)
        opens = _opens_sentence(tokens) | _shifted(tokens == ":", False)
        opens |= _matches(pieces, r"(?s)\s*\n.*")
        place, copied, continues = _align(source, summary, opens)
        piece = tf.gather(pieces, place, batch_dims=1)
        token = tf.strings.strip(piece)
        entry = tf.minimum(summary, tf.size(self._words) - 1)
        word, usual = tf.gather(self._words, entry), tf.gather(self._spellings, entry)
        if self._pretokenized:
            return _join(tf.where(copied, token, word), tf.zeros_like(real), real)

        # The capital that opens one of the article's sentences says nothing about the word.
        trusted = copied & ((usual == "") | ~tf.gather(opens, place, batch_dims=1))
        written = tf.where(trusted, token, tf.where(usual == "", word, usual))
        words = tokenizer.words(written)
        learnt = self._joined.lookup(_shifted(words, "") + " " + words)
        joined = tf.where(learnt == _UNSEEN, _joined_by_rule(words), learnt == 1)
        joined = tf.where(continues, piece == token, joined)
        certainty = tf.where(continues, _COPIED, tf.where(learnt == _UNSEEN, _GUESSED, _LEARNT))
        joined = _with_even_hyphens(words, joined, certainty, copied & (piece != token))
        if self._capitalize:
            # If the corpus had no case to learn from, the article decides.
            has_capitals = tf.reduce_any(_matches(tokens, r".*\p{Lu}.*"), 1, keepdims=True)
            cased = has_capitals | self._knows_case
            starts = _opens_sentence(written) & ~continues
            as_written = continues & _opens_sentence(written)
            written = tf.where(as_written, token, written)
            written = tf.where(cased & starts, _capitalized(written), written)
        return _join(written, joined, real)


def _joined_by_rule(words: tf.Tensor) -> tf.Tensor:
    """Whether punctuation has each word follow the one before without a space. [B, T]."""
    unspaced = _matches(words, UNSPACED_CHARACTER)
    rule = _matches(words, _NO_SPACE_BEFORE) | _matches(_shifted(words, ""), _NO_SPACE_AFTER)
    rule |= unspaced & _shifted(unspaced, False)
    for quote in _QUOTES:
        is_open = tf.cumsum(tf.cast(words == quote, tf.int32), 1) % 2 == 1
        rule |= ((words == quote) & ~is_open) | _shifted((words == quote) & is_open, False)
    return rule


def _with_even_hyphens(
    words: tf.Tensor, joined: tf.Tensor, certainty: tf.Tensor, spaced_in_article: tf.Tensor
) -> tf.Tensor:
    """Space a hyphen between two words alike on both sides, as its more certain side is.

    The article's own uneven hyphens, as in "gcc -O2" or "pre- and", stay. All shapes are [B, T].
    """
    is_word = _matches(words, r"[\pL\pN].*")
    is_hyphen = (words == "-") & _shifted(is_word, False) & _following(is_word, False)
    left, right = certainty, _following(certainty, _GUESSED)
    even = tf.where(left >= right, joined, _following(joined, False))
    even = tf.where(tf.maximum(left, right) == _GUESSED, ~spaced_in_article, even)
    is_copied_whole = (right == _COPIED) & ((left == _COPIED) | spaced_in_article)
    joined = tf.where(is_hyphen & is_copied_whole, ~spaced_in_article, joined)
    evened = is_hyphen & ~is_copied_whole
    return tf.where(_shifted(evened, False), _shifted(even, False), tf.where(evened, even, joined))


def _align(
    source: tf.Tensor, summary: tf.Tensor, opens: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """For each summary word [B, T]: its likeliest place in the article, whether it has one, and
    whether the word before it is there too."""
    same = (summary[:, :, None] == source[:, None]) & (source[:, None] != PAD)  # [B, T, S]
    follows = same & tf.pad(same[:, :-1, :-1], [[0, 0], [1, 0], [1, 0]])
    leads = same & tf.pad(same[:, 1:, 1:], [[0, 0], [0, 1], [0, 1]])
    evidence = (follows, leads, same & ~opens[:, None], same)
    rank = sum(tf.cast(e, tf.int32) * w for e, w in zip(evidence, (8, 4, 2, 1), strict=True))
    return tf.argmax(rank, -1), tf.reduce_any(same, -1), tf.reduce_any(follows, -1)


def _shifted(values: tf.Tensor, first: str | bool) -> tf.Tensor:
    return tf.concat([tf.fill(tf.shape(values[:, :1]), first), values[:, :-1]], 1)


def _following(values: tf.Tensor, last: str | bool | int) -> tf.Tensor:
    return tf.concat([values[:, 1:], tf.fill(tf.shape(values[:, :1]), last)], 1)


def _opens_sentence(tokens: tf.Tensor) -> tf.Tensor:
    return _shifted(_matches(tokens, SENTENCE_END), True)


def _capitalized(tokens: tf.Tensor) -> tf.Tensor:
    """Plain words get a capital; `iPhone` and `os.path` stay as they are."""
    first = tf.strings.upper(tf.strings.substr(tokens, 0, 1, "UTF8_CHAR"), encoding="utf-8")
    rest = tf.strings.regex_replace(tokens, "^.", "", replace_global=False)
    return tf.where(_matches(tokens, r"[\p{Ll}\p{M}]+"), first + rest, tokens)


def _join(tokens: tf.Tensor, joined: tf.Tensor, real: tf.Tensor) -> Summaries:
    spaces = tf.where(joined, "", " ")
    closes = _matches(tokens, r"[.!?\"'\p{Pe}\p{Pf}]|''")
    starts_line = _opens_sentence(tokens) & (~joined | _matches(tokens, f"[{UNSPACED}].*"))
    breaks = tf.where(starts_line & ~closes, "\n", spaces)
    pieces, lines = (tf.where(real, gaps + tokens, "") for gaps in (spaces, breaks))
    text, lines = (tf.strings.strip(tf.strings.reduce_join(x, 1)) for x in (pieces, lines))
    return Summaries(text, lines, pieces)
