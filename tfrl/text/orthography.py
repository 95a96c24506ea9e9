"""How a corpus spells and spaces its words, for writing those that are not copied."""

import collections
import dataclasses
import itertools
from pathlib import Path
from typing import Self

import numpy as np
import regex

from tfrl.files.documents import Format
from tfrl.text.scripts import SENTENCE_END
from tfrl.text.tokenized import Tokenized
from tfrl.text.vocabulary import Vocabulary

_FORMAT = Format(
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
    def learn(cls, corpus: Tokenized, vocabulary: Vocabulary) -> Self:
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
