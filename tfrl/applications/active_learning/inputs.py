"""What a Q-network is shown of a state and its candidates."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tfrl.applications.active_learning.config import Architecture
from tfrl.applications.active_learning.environment import State
from tfrl.applications.active_learning.sheet import OFFSETS, Sheet, padded
from tfrl.applications.active_learning.tagger import Tagger
from tfrl.text.vocabulary import PAD, UNK, Vocabulary

COUNTS = 3
_KEPT_WEIGHTS = 4096  # The largest of the CRF's. Its L1 penalty leaves fewer from 100 sentences.


class Candidates(NamedTuple):
    """C candidates, L tokens, K labels."""

    words: Any  # [C, L]
    trellis: Any  # [C, L, K]
    confidence: Any  # [C]
    counts: Any  # [C, 3]: length, new words, and length × doubt, over the usual length.

    def rows(self, places: Any) -> "Candidates":
        return Candidates(*(part[places] for part in self))


class Context(NamedTuple):
    left: Any  # The budget's share.
    cells: Any  # [W, 2] a row and a column of the CRF's weight matrix, and
    weights: Any  # [W] what stands there.


class Encoder:
    def __init__(
        self, sheet: Sheet, vocabulary: Vocabulary, labels: int, config: Architecture
    ) -> None:
        """The network has columns for the sheet's first `labels` labels."""
        self._sheet, self._labels, self._config = sheet, labels, config
        ids = {word: number for number, word in enumerate(vocabulary.words) if number != PAD}
        self._ids = np.array([PAD] + [ids.get(word, UNK) for word in sheet.lexicon[1:]], np.int32)
        self._size, self._usual_length = len(vocabulary), sheet.lengths.mean()

    def candidates(self, tagger: Tagger, places: Sequence[int]) -> Candidates:
        tagging, words = tagger.tag(places), padded(self._sheet.words, places)
        lengths, new = (words > 0).sum(1), ((words > 0) & ~tagger.known[words]).sum(1)
        counts = (
            np.stack([lengths, new, lengths * (1 - tagging.confidence)], 1) / self._usual_length
        )
        room, read = (
            ((0, 0), (0, max(self._config.max_length - words.shape[1], 0))),
            self._config.max_length,
        )
        return Candidates(
            self._ids[np.pad(words[:, :read], room)],
            np.pad(tagging.trellis[:, :read, : self._labels], (*room, (0, 0))),
            tagging.confidence.astype(np.float32),
            counts.astype(np.float32),
        )

    def context(self, state: State) -> Context:
        count = _KEPT_WEIGHTS if self._config.network == "parameter_rnn" else 0
        cells, weights = np.zeros((count, 2), np.int32), np.zeros(count, np.float32)
        if count:
            matrix = state.tagger.emissions.reshape(OFFSETS, len(self._ids), -1)[
                ..., : self._labels
            ]
            offsets, words, labels = (matrix * (self._ids != UNK)[:, None]).nonzero()
            kept = np.argsort(-abs(matrix[offsets, words, labels]))[:count]
            cells[: len(kept)] = np.stack([offsets * self._size + self._ids[words], labels], 1)[
                kept
            ]
            weights[: len(kept)] = matrix[offsets, words, labels][kept]
        return Context(np.array(state.left / state.budget, np.float32), cells, weights)
