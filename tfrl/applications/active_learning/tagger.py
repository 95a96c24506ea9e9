"""A linear-chain CRF. CRFsuite fits it, and NumPy tags whole pools with its weights.

Shapes: N sequences, T tokens, K labels.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pycrfsuite

from tfrl.applications.active_learning.sheet import OFFSETS, Sheet, padded
from tfrl.files.writing import replacing
from tfrl.training.processes import Map

_TRAINING = {"c1": 0.1, "c2": 0.1, "max_iterations": 100, "feature.possible_transitions": True}
_Examples = list[tuple[list[list[str]], list[str]]]
_Weights = dict[tuple[str, str], float]


class Tagging(NamedTuple):
    paths: Any  # [N, T] the likeliest labels.
    confidence: Any  # [N] P(path) ** (1 / length).
    trellis: Any  # [N, T, K] marginals, which are zero on padding and for labels not yet seen.


class Tagger:
    def __init__(self, sheet: Sheet, labelled: Sequence[int], mapped: Map = map) -> None:
        self._sheet, labels = sheet, len(sheet.label_names)
        self.known = np.zeros(len(sheet.lexicon), bool)  # Words.
        self.known[np.concatenate([sheet.words[place] for place in labelled])] = True
        self._seen = np.unique(np.concatenate([sheet.labels[place] for place in labelled]))
        [(emissions, transitions)] = mapped(_weights, [_examples(sheet, labelled, str, str)])
        self.emissions = _matrix(emissions, (OFFSETS * len(sheet.lexicon), labels))
        self._transitions = _matrix(transitions, (labels, labels))[np.ix_(self._seen, self._seen)]

    def tag(self, places: Sequence[int]) -> Tagging:
        scores, real = self._scores(places)
        paths, best = _viterbi(scores, self._transitions, real)
        marginals, log_total = _marginals(scores, self._transitions, real)
        trellis = np.zeros((*real.shape, len(self._sheet.label_names)), np.float32)
        trellis[..., self._seen] = marginals * real[..., None]
        return Tagging(self._seen[paths], np.exp((best - log_total) / real.sum(1)), trellis)

    def accuracies(self, places: Sequence[int]) -> Any:
        """Each sequence's share of right labels. [N]."""
        scores, real = self._scores(places)
        paths = self._seen[_viterbi(scores, self._transitions, real)[0]]
        return (real & (paths == padded(self._sheet.labels, places))).sum(1) / real.sum(1)

    def _scores(self, places: Sequence[int]) -> tuple[Any, Any]:
        words = padded(self._sheet.words, places)
        real = np.arange(words.shape[1]) < self._sheet.lengths[list(places), None]
        return self.emissions[:, self._seen][self._sheet.features(words)].sum(2), real


def write_tagger(sheet: Sheet, labelled: Sequence[int], path: Path) -> None:
    """In CRFsuite's own format, with features like `-1:the`, `0:cat` and `1:<edge>`."""
    examples = _examples(sheet, labelled, sheet.feature_name, sheet.label_names.__getitem__)
    with replacing(path) as file:
        file.write(_trained(examples))


def _examples(
    sheet: Sheet, labelled: Sequence[int], feature_name: Any, label_name: Any
) -> _Examples:
    return [
        (
            [list(map(feature_name, row)) for row in sheet.features(sheet.words[place]).tolist()],
            list(map(label_name, sheet.labels[place].tolist())),
        )
        for place in labelled
    ]


def _trained(examples: _Examples) -> bytes:
    trainer = pycrfsuite.Trainer("lbfgs", _TRAINING, verbose=False)
    for features, labels in examples:
        trainer.append(features, labels)
    with tempfile.TemporaryDirectory() as scratch:
        trainer.train(str(path := Path(scratch, "model")))
        return path.read_bytes()


def _weights(examples: _Examples) -> tuple[_Weights, _Weights]:
    """CRFsuite holds the interpreter's lock, so a worker process runs this."""
    model, tagger = _trained(examples), pycrfsuite.Tagger()
    with tagger.open_inmemory(model):
        dump = tagger.info()
    return dump.state_features, dump.transitions


def _matrix(weights: _Weights, shape: tuple[int, int]) -> Any:
    matrix = np.zeros(shape, np.float32)
    for (row, column), weight in weights.items():
        matrix[int(row), int(column)] = weight
    return matrix


def _viterbi(scores: Any, transitions: Any, real: Any) -> tuple[Any, Any]:
    """scores: [N, T, K]; real: [N, T] -> the best paths [N, T], and their scores [N]."""
    best, every = scores[:, 0].copy(), np.arange(len(scores))
    before = np.broadcast_to(np.arange(scores.shape[2]), scores.shape).copy()
    for time in range(1, scores.shape[1]):
        rows = np.flatnonzero(real[:, time])
        ways = best[rows, None, :] + transitions.T
        before[rows, time] = origins = ways.argmax(2)
        best[rows] = np.take_along_axis(ways, origins[..., None], 2)[..., 0] + scores[rows, time]
    paths = [best.argmax(1)]
    for time in range(scores.shape[1] - 1, 0, -1):
        paths.append(before[every, time, paths[-1]])
    return np.stack(paths[::-1], 1), best.max(1)


def _marginals(scores: Any, transitions: Any, real: Any) -> tuple[Any, Any]:
    """The forward-backward algorithm, rescaled at each token. -> [N, T, K], and log Z [N]."""
    odds, moves = np.exp(scores), np.exp(transitions)
    forward, backward, totals = odds.copy(), np.ones_like(odds), np.ones_like(odds[..., :1])
    for time in range(odds.shape[1]):
        if time:
            forward[:, time] *= forward[:, time - 1] @ moves
        totals[:, time] = forward[:, time].sum(1, keepdims=True)
        forward[:, time] /= totals[:, time]
    for time in range(odds.shape[1] - 1, 0, -1):
        ahead = (odds[:, time] * backward[:, time] / totals[:, time]) @ moves.T
        backward[:, time - 1] = np.where(real[:, time, None], ahead, 1)
    return forward * backward, (np.log(totals[..., 0]) * real).sum(1)
