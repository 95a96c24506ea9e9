"""The CRF tagger of active learning. CRFsuite fits it, and NumPy tags whole pools with it.

Worker processes import this module, so it must not import TensorFlow.

Shapes: N sequences, T tokens, K labels.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pycrfsuite
from numpy.typing import NDArray

from tfrl.applications.active_learning import data
from tfrl.applications.active_learning.data import EncodedCorpus, Floats, Indices, Ints, pad_rows
from tfrl.files.writing import replacing
from tfrl.training.processes import Map

_CRF_OPTIONS = {"c1": 0.1, "c2": 0.1, "max_iterations": 100, "feature.possible_transitions": True}


_CRFExamples = list[tuple[list[list[str]], list[str]]]  # Each token's features, and its label.
_CRFWeights = dict[tuple[str, str], float]


class Tagging(NamedTuple):
    """What a tagger makes of a batch of sequences."""

    paths: Ints  # [N, T], the likeliest labels.
    confidence: Floats  # [N], P(path) ** (1 / length).
    marginals: Floats  # [N, T, K], which are zero on padding and for labels not yet seen.


class CRFTagger:
    """A linear-chain CRF, fitted to the `labelled` sequences of a corpus."""

    def __init__(self, corpus: EncodedCorpus, labelled: Indices, parallel_map: Map = map) -> None:
        self._corpus, num_labels = corpus, len(corpus.label_names)
        self.is_known_word = np.zeros(len(corpus.lexicon), bool)
        self.is_known_word[np.concatenate([corpus.words[index] for index in labelled])] = True
        self._seen_labels = seen = np.unique(np.concatenate([corpus.labels[n] for n in labelled]))
        [(emissions, transitions)] = parallel_map(_fit, [_examples(corpus, labelled, str, str)])
        self.emissions = _to_matrix(emissions, (data.NUM_OFFSETS * len(corpus.lexicon), num_labels))
        self._transitions = _to_matrix(transitions, (num_labels, num_labels))[np.ix_(seen, seen)]

    def tag(self, indices: Indices) -> Tagging:
        """Returns the likeliest labels of these sequences, with confidences and marginals."""
        scores, mask = self._emission_scores(indices)
        paths, best_scores = _viterbi(scores, self._transitions, mask)
        seen_marginals, log_partition = _forward_backward(scores, self._transitions, mask)
        marginals = np.zeros((*mask.shape, len(self._corpus.label_names)), np.float32)
        marginals[..., self._seen_labels] = seen_marginals * mask[..., None]
        confidence = np.exp((best_scores - log_partition) / mask.sum(1))
        return Tagging(self._seen_labels[paths], confidence, marginals)

    def accuracies(self, indices: Indices) -> Floats:
        """Returns each sequence's fraction of right labels [N]."""
        scores, mask = self._emission_scores(indices)
        paths = self._seen_labels[_viterbi(scores, self._transitions, mask)[0]]
        is_right = mask & (paths == pad_rows(self._corpus.labels, indices))
        return np.asarray(is_right.sum(1) / mask.sum(1))

    def _emission_scores(self, indices: Indices) -> tuple[Floats, NDArray[np.bool_]]:
        """Returns the scores [N, T, K] of the labels seen so far, and the mask [N, T] of tokens."""
        words = pad_rows(self._corpus.words, indices)
        mask = np.arange(words.shape[1]) < self._corpus.lengths[list(indices), None]
        return self.emissions[:, self._seen_labels][self._corpus.features(words)].sum(2), mask


def write_tagger(corpus: EncodedCorpus, labelled: Indices, path: Path) -> None:
    """Fits a tagger, and writes it in CRFsuite's format with readable features and labels."""
    examples = _examples(corpus, labelled, corpus.feature_name, corpus.label_names.__getitem__)
    with replacing(path) as file:
        file.write(_train_crfsuite(examples))


def _examples(
    corpus: EncodedCorpus,
    labelled: Indices,
    feature_name: Callable[[int], str],
    label_name: Callable[[int], str],
) -> _CRFExamples:
    return [
        (crf_features(corpus, n, feature_name), list(map(label_name, corpus.labels[n].tolist())))
        for n in labelled
    ]


def crf_features(corpus: EncodedCorpus, index: int, name: Callable[[int], str]) -> list[list[str]]:
    """Returns the features of each token of a sequence, as CRFsuite takes them."""
    return [list(map(name, row)) for row in corpus.features(corpus.words[index]).tolist()]


def _train_crfsuite(examples: _CRFExamples) -> bytes:
    trainer = pycrfsuite.Trainer("lbfgs", _CRF_OPTIONS, verbose=False)
    for features, labels in examples:
        trainer.append(features, labels)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model")
        trainer.train(str(path))
        return path.read_bytes()


def _fit(examples: _CRFExamples) -> tuple[_CRFWeights, _CRFWeights]:
    """Returns the emission and transition weights. It holds the GIL, so a worker runs it."""
    model, tagger = _train_crfsuite(examples), pycrfsuite.Tagger()
    with tagger.open_inmemory(model):
        dump = tagger.info()
    return dump.state_features, dump.transitions


def _to_matrix(weights: _CRFWeights, shape: tuple[int, int]) -> Floats:
    matrix = np.zeros(shape, np.float32)
    for (row, column), weight in weights.items():
        matrix[int(row), int(column)] = weight
    return matrix


def _viterbi(scores: Floats, transitions: Floats, mask: NDArray[np.bool_]) -> tuple[Ints, Floats]:
    """Returns the best paths [N, T] and their scores [N], given emission scores [N, T, K]."""
    best, all_rows = scores[:, 0].copy(), np.arange(len(scores))
    backpointers = np.broadcast_to(np.arange(scores.shape[2]), scores.shape).copy()
    for time in range(1, scores.shape[1]):
        rows = np.flatnonzero(mask[:, time])
        totals = best[rows, None, :] + transitions.T
        backpointers[rows, time] = origins = totals.argmax(2)
        best[rows] = np.take_along_axis(totals, origins[..., None], 2)[..., 0] + scores[rows, time]
    paths = [best.argmax(1)]
    for time in range(scores.shape[1] - 1, 0, -1):
        paths.append(backpointers[all_rows, time, paths[-1]])
    return np.stack(paths[::-1], 1), best.max(1)


def _forward_backward(
    scores: Floats, transitions: Floats, mask: NDArray[np.bool_]
) -> tuple[Floats, Floats]:
    """Returns the marginals [N, T, K] and log Z [N]. It rescales at each token (Rabiner 1989)."""
    potentials, moves = np.exp(scores), np.exp(transitions)
    alpha, beta = potentials.copy(), np.ones_like(potentials)
    scales = np.ones_like(potentials[..., :1])
    for time in range(scores.shape[1]):
        if time:
            alpha[:, time] *= alpha[:, time - 1] @ moves
        scales[:, time] = alpha[:, time].sum(1, keepdims=True)
        alpha[:, time] /= scales[:, time]
    for time in range(scores.shape[1] - 1, 0, -1):
        previous = (potentials[:, time] * beta[:, time] / scales[:, time]) @ moves.T
        beta[:, time - 1] = np.where(mask[:, time, None], previous, 1)
    return alpha * beta, (np.log(scales[..., 0]) * mask).sum(1)
