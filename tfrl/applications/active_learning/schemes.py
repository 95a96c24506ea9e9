"""Three ways to learn Q: asynchronous workers, a network per horizon, and rehearsal."""

import abc
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfrl.applications.active_learning.config import RunConfig
from tfrl.applications.active_learning.corpus import Shares
from tfrl.applications.active_learning.environment import Setting, State
from tfrl.applications.active_learning.inputs import Candidates, Context, Encoder
from tfrl.applications.active_learning.learner import Learner, Memory
from tfrl.applications.active_learning.q_function import QFunction, Transition, Weights
from tfrl.applications.active_learning.selection import Policy, Purpose, episode, in_threads
from tfrl.training.checkpoints import Arrays, Checkpoint, values
from tfrl.training.solo import StepResult

Figures = dict[str, float]
_UPDATE = "loss", "gradient_norm"
_FIRST_REHEARSED, _LABELS_PER_RAISE, _PRACTICE_SHARE = 3, 10, 0.75


class _View(NamedTuple):
    candidates: Candidates
    context: Context
    q: Any


class Scheme(abc.ABC):
    def __init__(
        self,
        q: QFunction,
        encoder: Encoder,
        setting: Setting,
        shares: Shares,
        config: RunConfig,
    ) -> None:
        self._q, self._encoder, self._setting, self._shares = q, encoder, setting, shares
        self._config, self._seed, self._spending = config.training, config.seed, config.spending
        self.steps, networks, memories = self._sizes()
        self._learners = [Learner(f"q{n}", q.start, self._config) for n in range(networks)]
        self._memories = [Memory(self._config) for _ in range(memories)]
        self._variables = {k: v for one in self._learners for k, v in one.variables.items()}

    @abc.abstractmethod
    def _sizes(self) -> tuple[int, int, int]:
        """How many steps, networks and replays it has."""

    @abc.abstractmethod
    def advance(self, step: int) -> StepResult: ...

    def start(self, resumed: Checkpoint | None) -> None:
        """Replays hold a few episodes, so a resumed run fills them again."""
        if resumed:
            resumed.restore(self._variables)
            for learner in self._learners:
                learner.restored()

    def validate(self) -> float:
        def accuracy(number: int) -> float:
            start = self._setting.start(
                self._shares.valid, [self._seed, Purpose.VALIDATION, number]
            )
            *_, last = episode(start, self._policy())
            return last.state.accuracy

        return statistics.fmean(in_threads(accuracy, self._config.episode_valid))

    def weights(self) -> Arrays:
        stacked = zip(*(learner.weights for learner in self._learners), strict=True)
        return dict(zip(Weights._fields, map(np.stack, stacked), strict=True))

    def state(self) -> Arrays:
        return values(self._variables)

    def _policy(self) -> Policy:
        return Policy(self._q, self._encoder, [learner.weights for learner in self._learners])

    def _first_state(self, number: int) -> State:
        return self._setting.start(self._shares.train, [self._seed, Purpose.TRAINING, number])

    def _explore(
        self, state: State, weights: Callable[[State], Weights], random: np.random.Generator
    ) -> Iterator[tuple[State, Transition, Figures]]:
        """An episode, query by query. `weights` may change between them."""
        config, costs, first = self._config, self._setting.costs, state.accuracy
        view = self._view(state, weights)
        while view:
            explores = random.random() < config.explore
            choice = view.candidates.confidence.argmin() if explores else view.q.argmax()
            after = state.after(place := state.candidates[choice])
            # Under a cost per token, a gain counts by what it is worth for its price.
            gain = (after.accuracy - state.accuracy) * costs.mean() / costs[place]
            ahead = (following := self._view(after, weights)) or view
            # The maximum is over the best candidate of the moment, and some others.
            kept = [
                ahead.q.argmax(),
                *random.integers(len(ahead.q), size=config.next_candidates - 1),
            ]
            transition = Transition(
                view.candidates.rows([choice]),
                view.context,
                np.float32(config.reward_scale * gain),
                np.float32(following is not None),
                ahead.candidates.rows(kept),
                ahead.context,
            )
            query = {"cost": costs[place], "explored": explores, "q": view.q[choice]}
            query |= {"cumulative_reward": after.accuracy - first, "accuracy": after.accuracy}
            yield state, transition, {f"query/{name}": float(x) for name, x in query.items()}
            state, view = after, following

    def _view(self, state: State, weights: Callable[[State], Weights]) -> _View | None:
        if not len(places := state.candidates):
            return None
        inputs = self._encoder.candidates(state.tagger, places), self._encoder.context(state)
        return _View(*inputs, self._q.values(weights(state), *inputs))

    def _work(self, state: State, memory: Memory, key: Sequence[int]) -> list[Figures]:
        """An episode with a local copy of the one network, which each update fetches anew."""
        shared, random, rows = self._learners[0], np.random.default_rng(key), []
        local = [shared.weights]
        for _, transition, row in self._explore(state, lambda _: local[0], random):
            memory.add(transition)
            if memory.replay.added % self._config.update_every == 0:
                row |= shared.apply(self._q.slope(local[0], shared.target, memory.batch(random)))
                local[0] = shared.weights
            rows.append(row)
        return rows


class Asynchronous(Scheme):
    """Workers are threads. They wait for each other only between episodes."""

    def _sizes(self) -> tuple[int, int, int]:
        return self._config.episode_train, 1, self._config.workers

    def advance(self, step: int) -> StepResult:
        def work(n: int) -> list[Figures]:
            return self._work(
                self._first_state(step + n), self._memories[n], [self._seed, step + n]
            )

        count = min(len(self._memories), self.steps - step)
        return _advance(count, [row for rows in in_threads(work, count, count) for row in rows])


class PerHorizon(Scheme):
    """Network h − 1 is for h queries left, and bootstraps from the one before it."""

    def _sizes(self) -> tuple[int, int, int]:
        horizons = self._spending.budget - self._spending.init
        return self._config.episode_train, horizons, horizons

    def advance(self, step: int) -> StepResult:
        random, learners, rows = np.random.default_rng([self._seed, step]), self._learners, []
        played = self._explore(
            self._first_state(step), lambda s: learners[s.left - 1].weights, random
        )
        for state, transition, row in played:
            own, later = learners[state.left - 1], learners[max(state.left - 2, 0)]
            (memory := self._memories[state.left - 1]).add(transition)
            rows.append(
                row | own.apply(self._q.slope(own.weights, later.weights, memory.batch(random)))
            )
        return _advance(1, rows)


class Rehearsal(Scheme):
    """A step is one real query. Practice uses only the labels that those have bought."""

    def _sizes(self) -> tuple[int, int, int]:
        return self._spending.budget - self._spending.init, 1, 1

    def start(self, resumed: Checkpoint | None) -> None:
        super().start(resumed)
        self._real = self._first_state(0)
        for place in resumed.arrays["labelled"][self._spending.init :] if resumed else ():
            self._real = self._real.after(place)

    def state(self) -> Arrays:
        return super().state() | {"labelled": np.array(self._real.labelled)}

    def advance(self, step: int) -> StepResult:
        known, rows = self._real.labelled, []
        count = self._config.practice_episodes * (1 + len(known) // _LABELS_PER_RAISE / 2)
        for number in range(int(count) * (step + 1 >= _FIRST_REHEARSED)):
            half = np.random.default_rng([self._seed, step, number]).permutation(known)
            budget = max(round(_PRACTICE_SHARE * len(known)), len(known) // 2 + 1)
            practice = self._setting.state(known, half[: len(known) // 2], known, budget)
            rows += self._work(practice, self._memories[0], [self._seed, step, number, 1])
        self._real = self._real.after(self._policy()(self._real).place)
        return _advance(1, rows)


def _advance(steps: int, rows: Sequence[Mapping[str, float]]) -> StepResult:
    updates = [row for row in rows if "loss" in row]
    means = {k: float(np.mean([row[k] for row in updates])) for k in _UPDATE if updates}
    return StepResult(steps, means, [{k: row[k] for k in row if k not in _UPDATE} for row in rows])


SCHEMES: dict[str, type[Scheme]] = {
    "asynchronous": Asynchronous,
    "per_horizon": PerHorizon,
    "rehearsal": Rehearsal,
}
