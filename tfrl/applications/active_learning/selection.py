"""Ways to choose the next sequence, and episodes that neither explore nor learn."""

import concurrent.futures
import enum
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from tfrl.applications.active_learning.environment import State
from tfrl.applications.active_learning.inputs import Encoder
from tfrl.applications.active_learning.q_function import QFunction, Weights

Result = TypeVar("Result")


class Purpose(enum.IntEnum):
    TRAINING = 1
    VALIDATION = 2
    DEPLOYMENT = 3


class Choice(NamedTuple):
    place: int
    q: float | None = None


class Query(NamedTuple):
    choice: Choice | None  # Nothing for the initial labels.
    state: State  # After it.


Chooser = Callable[[State], Choice]


class Policy:
    def __init__(self, q: QFunction, encoder: Encoder, horizons: Sequence[Weights]) -> None:
        """`horizons` are for one query left, for two, and so on. The last is for any more."""
        self._q, self._encoder, self._horizons = q, encoder, horizons

    def values(self, state: State) -> Any:
        weights = self._horizons[min(state.left, len(self._horizons)) - 1]
        return self._q.of_pool(weights, self._encoder, state, state.candidates)

    def __call__(self, state: State) -> Choice:
        q = self.values(state)
        return Choice(state.candidates[q.argmax()], float(q.max()))


def _random(state: State) -> Choice:
    return Choice(state.candidates[0])  # The pool is shuffled.


def _least_confident(state: State) -> Choice:
    return Choice(state.candidates[state.tagger.tag(state.candidates).confidence.argmin()])


def _longest(state: State) -> Choice:
    return Choice(state.candidates[state.setting.sheet.lengths[state.candidates].argmax()])


BASELINES = {"random": _random, "least_confidence": _least_confident, "longest": _longest}


def episode(start: State, choose: Chooser) -> Iterator[Query]:
    yield Query(None, state := start)
    while len(state.candidates):
        choice = choose(state)
        yield Query(choice, state := state.after(choice.place))


def in_threads(function: Callable[[int], Result], count: int, threads: int = 0) -> list[Result]:
    """Each mostly waits for a worker process or for TensorFlow."""
    with concurrent.futures.ThreadPoolExecutor(threads or 1 + len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(function, range(count)))
