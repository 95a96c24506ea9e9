"""The environment of active learning: episodes that buy labels for a tagger.

Each query labels one more sequence of a pool, and refits the tagger. Its reward is the change in
the tagger's accuracy on a held-out reward set.
"""

import concurrent.futures
import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tfrl.applications.active_learning import data
from tfrl.applications.active_learning.config import EpisodeConfig
from tfrl.applications.active_learning.data import EncodedCorpus, Floats, Indices, Ints, pad_rows
from tfrl.applications.active_learning.tagger import CRFTagger, Tagging
from tfrl.errors import InputError
from tfrl.training.processes import Map, core_count

_REWARD_SET_DIVISOR = 4  # An episode's reward set is a quarter of its share.
_TAGGED_AT_ONCE = 512  # Sequences.

Result = TypeVar("Result")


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
