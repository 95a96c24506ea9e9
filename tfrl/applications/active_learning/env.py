"""The environment of active learning: a CRF tagger, and episodes that buy labels for it.

Each query labels one more sequence of a pool, and refits the tagger. Its reward is the change in
the tagger's accuracy on a held-out reward set. CRFsuite fits the tagger, and NumPy tags whole pools
with its weights. Worker processes import this module, so it must not import TensorFlow.

Shapes: N sequences, T tokens, K labels.
"""

import concurrent.futures
import dataclasses
import enum
import functools
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pycrfsuite
from numpy.typing import NDArray

from tfrl.applications.active_learning import data
from tfrl.applications.active_learning.config import EpisodeConfig
from tfrl.applications.active_learning.data import EncodedCorpus, Floats, Indices, Ints, pad_rows
from tfrl.errors import InputError
from tfrl.files.writing import replacing
from tfrl.training.processes import Map, core_count

_CRF_OPTIONS = {"c1": 0.1, "c2": 0.1, "max_iterations": 100, "feature.possible_transitions": True}
_REWARD_SET_DIVISOR = 4  # An episode's reward set is a quarter of its share.
_TAGGED_AT_ONCE = 512  # Sequences.

_CRFExamples = list[tuple[list[list[str]], list[str]]]  # Each token's features, and its label.
_CRFWeights = dict[tuple[str, str], float]
Result = TypeVar("Result")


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


class SeedStream(enum.IntEnum):
    """Keeps apart the random pools of the three kinds of episode."""

    TRAINING = 1
    VALIDATION = 2
    DEPLOYMENT = 3


@dataclasses.dataclass(frozen=True)
class LabellingEnv:
    """What all episodes have in common. An episode's progress is in its `LabellingState`."""

    corpus: EncodedCorpus
    config: EpisodeConfig
    reweight: data.Reweighter
    parallel_map: Map = map

    @functools.cached_property
    def costs(self) -> Ints:
        """What labelling each sequence of the corpus takes from the budget."""
        lengths = self.corpus.lengths
        return lengths if self.config.cost == "tokens" else np.ones_like(lengths)

    def reset(self, share: Sequence[int], seed: Sequence[int]) -> "LabellingState":
        """Starts an episode on a shuffled share: a quarter is the reward set, the rest the pool."""
        order = np.random.default_rng(seed).permutation(share)
        reward_set, pool = np.split(order, [len(order) // _REWARD_SET_DIVISOR])
        return self.state(pool, pool[: self.config.init], reward_set, self.config.budget)

    def state(
        self, pool: Indices, labelled: Indices, reward_set: Indices, budget: int
    ) -> "LabellingState":
        """Returns the first state of an episode with these sequences."""
        weights = self.reweight([self.corpus.sentences[index] for index in reward_set])
        return LabellingState(self, pool, tuple(map(int, labelled)), reward_set, weights, budget)

    def check_budget(self, share: Sequence[int]) -> None:
        """Refuses a budget that exceeds a pool of this share, or that buys no query."""
        costs, budget, unit = np.sort(self.costs[share]), self.config.budget, self.config.cost
        cheapest_pool = costs[: len(share) - len(share) // _REWARD_SET_DIVISOR].sum()
        if budget > cheapest_pool:
            raise InputError(
                f"--budget={budget} is more than a pool of {cheapest_pool} {unit}. Lower it, or"
                " give more sequences and a higher --share_size."
            )
        if budget < (needed := int(np.ceil((self.config.init + 1) * costs.mean()))):
            raise InputError(f"--budget={budget} {unit} leaves no query. Give at least {needed}.")


@dataclasses.dataclass(frozen=True, eq=False)
class LabellingState:
    """An episode between two queries. It never changes, and fits its tagger only when needed."""

    env: LabellingEnv
    pool: Indices
    labelled: tuple[int, ...]
    reward_set: Indices
    reward_weights: Floats
    budget: int
    # Until Python 3.12, `cached_property` would make all threads wait for one lock.
    _cache: dict[str, Any] = dataclasses.field(default_factory=dict, init=False)

    @property
    def budget_left(self) -> int:
        """The budget minus the cost of all labelled sequences."""
        return int(self.budget - self.env.costs[list(self.labelled)].sum())

    @property
    def candidates(self) -> Ints:
        """The unlabelled sequences that the budget still buys. With none, the episode is over."""
        unlabelled = np.array(self.pool)[~np.isin(self.pool, self.labelled)]
        return np.asarray(unlabelled[self.env.costs[unlabelled] <= self.budget_left])

    @property
    def tagger(self) -> CRFTagger:
        """The CRF that is fitted to the labelled sequences."""
        if "tagger" not in self._cache:
            self._cache["tagger"] = CRFTagger(self.env.corpus, self.labelled, self.env.parallel_map)
        tagger: CRFTagger = self._cache["tagger"]
        return tagger

    @property
    def accuracy(self) -> float:
        """The tagger's weighted mean accuracy on the reward set."""
        if "accuracy" not in self._cache:
            self._cache["accuracy"] = self.tagger.accuracies(self.reward_set) @ self.reward_weights
        return float(self._cache["accuracy"])

    def tag_pool(self) -> Iterator[tuple[Ints, Tagging]]:
        """Yields the pool in parts that fit in memory, each with what the tagger makes of it."""
        for part in np.array_split(self.pool, math.ceil(len(self.pool) / _TAGGED_AT_ONCE)):
            yield part, self.tagger.tag(part)

    @property
    def stakes(self) -> Floats:
        """For each sequence of the corpus that is in the pool, the accuracy at stake in its words.

        A word's stake is the accuracy that the tagger expects to lose on it in the whole pool,
        divided by one more than the number of its labels so far. It needs no label of the pool.
        """
        if "stakes" not in self._cache:
            corpus, pool = self.env.corpus, np.array(self.pool)
            by_word = np.zeros(len(corpus.lexicon))
            for part, tagging in self.tag_pool():
                doubts = 1 - tagging.marginals.max(2)
                np.add.at(
                    by_word, pad_rows(corpus.words, part), doubts / corpus.lengths[part, None]
                )
            labelled = np.concatenate([corpus.words[index] for index in self.labelled])
            by_word /= len(pool) * (1 + np.bincount(labelled, minlength=len(by_word)))
            self._cache["stakes"] = np.zeros(len(corpus.lengths))
            self._cache["stakes"][pool] = [by_word[corpus.distinct_words[n]].sum() for n in pool]
        return np.asarray(self._cache["stakes"])

    def step(self, index: int) -> "LabellingState":
        """Returns the state in which this sequence is labelled too."""
        return dataclasses.replace(self, labelled=(*self.labelled, int(index)))


class Query(NamedTuple):
    """The sequence that a strategy wants labelled next, with its Q-value if it has one."""

    sequence: int
    q: float | None = None


QueryStrategy = Callable[[LabellingState], Query]


def _random(state: LabellingState) -> Query:
    return Query(state.candidates[0])  # The pool is shuffled.


def _least_confident(state: LabellingState) -> Query:
    return Query(state.candidates[state.tagger.tag(state.candidates).confidence.argmin()])


def _longest(state: LabellingState) -> Query:
    return Query(state.candidates[state.env.corpus.lengths[state.candidates].argmax()])


def highest_stake(state: LabellingState) -> Query:
    """Queries the candidate that has the most accuracy at stake for its cost."""
    return Query(state.candidates[(state.stakes / state.env.costs)[state.candidates].argmax()])


BASELINES = {"random": _random, "least_confidence": _least_confident, "longest": _longest}


def run_episode(
    state: LabellingState, strategy: QueryStrategy
) -> Iterator[tuple[Query | None, LabellingState]]:
    """Yields None with the first state, and then each query with the state that follows it."""
    yield None, state
    while len(state.candidates):
        query = strategy(state)
        state = state.step(query.sequence)
        yield query, state


def in_threads(episode: Callable[[int], Result], count: int, threads: int = 0) -> list[Result]:
    """Runs episodes 0 to `count` − 1 in threads, which mostly wait for workers or TensorFlow."""
    with concurrent.futures.ThreadPoolExecutor(threads or 1 + core_count()) as pool:
        return list(pool.map(episode, range(count)))
