"""A decision's texts as word ids, and the vocabulary of those."""

import collections
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfrl.applications.text_games.config import Rules
from tfrl.applications.text_games.episode import Episode
from tfrl.applications.text_games.memory import Candidate, Fields
from tfrl.applications.text_games.reading import words
from tfrl.text.vocabulary import PAD, UNK, Vocabulary

# How many words of each are read.
FIELD_WORDS = dict(zip(Fields._fields, (24, 32, 12, 2, 128, 32, 8, 12), strict=True))
MOST_CANDIDATES, _CANDIDATE_WORDS = 24, 6
_GAMES_FOR_VOCABULARY = 100


class Observation(NamedTuple):
    """With leading axes, several of them."""

    fields: tuple[Any, ...]  # [words] each.
    candidates: Any  # [C, words]


class Observer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._ids = {word: number for number, word in enumerate(vocabulary.words)}

    def __call__(self, episode: Episode) -> tuple[Observation, list[Candidate]]:
        candidates = episode.candidates()[-MOST_CANDIDATES:]
        texts = [one.text for one in candidates] + [""] * (MOST_CANDIDATES - len(candidates))
        fields = tuple(map(self._encoded, episode.memory.fields(), FIELD_WORDS.values()))
        rows = np.stack([self._encoded(text, _CANDIDATE_WORDS) for text in texts])
        return Observation(fields, rows), candidates

    def _encoded(self, text: str, size: int) -> Any:
        ids = [self._ids.get(word, UNK) for word in words(text)[:size]]
        return np.array(ids + [PAD] * (size - len(ids)), np.int32)


def met_vocabulary(games: Sequence[Path], rules: Rules, seed: int) -> Vocabulary:
    """The words that random choices meet in the training games."""
    counts, random = collections.Counter(["prepare", "eat", "meal"]), np.random.default_rng(seed)
    for number in random.permutation(len(games))[:_GAMES_FOR_VOCABULARY]:
        episode = Episode(games[number], rules)
        while not episode.is_over:
            candidates = episode.candidates()
            counts.update(
                words(" ".join([*episode.memory.fields(), *(x.text for x in candidates)]))
            )
            episode.choose(candidates[random.integers(len(candidates))])
    return Vocabulary.from_counts(counts)
