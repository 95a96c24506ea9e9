"""Three ways to learn the Q-function: asynchronous workers, one network per horizon, rehearsal."""

import abc
import functools
import statistics
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfrl.applications.active_learning import model
from tfrl.applications.active_learning.config import ActiveLearningConfig, TrainingConfig
from tfrl.applications.active_learning.data import CorpusShares, Floats
from tfrl.applications.active_learning.env import (
    LabellingEnv,
    LabellingState,
    SeedStream,
    in_threads,
    run_episode,
)
from tfrl.applications.active_learning.model import QueryTransition, QWeights
from tfrl.rl.replay import ReplayBuffer
from tfrl.training.checkpoints import Arrays, Checkpoint, by_path, values
from tfrl.training.loop import Learner, Progress, StepResult
from tfrl.training.optimize import adam, moments

_UPDATE_METRICS = "loss", "gradient_norm"
_MOMENTS_RATE = 0.05  # How far an update moves the running moments towards its batch's.
_FIRST_REHEARSED_QUERY, _LABELS_PER_RAISE, _PRACTICE_BUDGET_FRACTION = 3, 10, 0.75


class ParameterServer:
    """One network's weights, target weights and optimizer. Any thread may read and update them."""

    def __init__(self, name: str, initial: QWeights, config: TrainingConfig) -> None:
        self._flat = keras.Variable(initial.flat, name=f"{name}_flat")
        self._moments = keras.Variable(initial.moments, name=f"{name}_moments")
        self._adam = adam(f"{name}_adam", [self._flat], config.lr)
        self._target_every, self._lock = config.target_every, threading.Lock()
        self._variables = by_path([self._flat, self._moments]) | moments([self._adam])
        self.weights = self.target = initial

    def state(self) -> Arrays:
        return values(self._variables)

    def restore(self, checkpoint: Checkpoint) -> None:
        """Takes up a checkpoint's weights. The target network starts from them too."""
        checkpoint.restore(self._variables)
        self.weights = self.target = self._snapshot()

    def apply(self, update: model.QUpdate) -> dict[str, float]:
        """Applies a gradient unless it is not finite, and returns the update's metrics."""
        norm = float(tf.norm(update.grads))
        if np.isfinite(norm):
            with self._lock:
                self._adam.apply([tf.clip_by_value(update.grads, -1, 1)], [self._flat])
                self._moments.assign_add(_MOMENTS_RATE * (update.moments - self._moments))
                self.weights = self._snapshot()
                if int(self._adam.iterations) % self._target_every == 0:
                    self.target = self.weights
        return {"loss": float(update.loss), "gradient_norm": norm}

    def _snapshot(self) -> QWeights:
        return QWeights(tf.identity(self._flat.value), tf.identity(self._moments.value))


class TransitionReplay:
    """A uniform replay buffer of nested `QueryTransition`s."""

    def __init__(self, config: TrainingConfig) -> None:
        self.buffer, self._batch_size = ReplayBuffer(config.replay_size), config.batch_size

    def add(self, transition: QueryTransition) -> None:
        """Stores one transition."""
        self._structure, arrays = transition, tf.nest.flatten(transition)
        self.buffer.add({str(n): np.asarray(array)[None] for n, array in enumerate(arrays)})

    def sample(self, rng: np.random.Generator) -> QueryTransition:
        """Returns a batch of transitions, with a leading axis on every array."""
        items = self.buffer.sample(self._batch_size, rng).items
        arrays = [items[str(n)] for n in range(len(items))]
        return QueryTransition(*tf.nest.pack_sequence_as(self._structure, arrays))


class _Scored(NamedTuple):
    """The features of a state and of its candidates, with their Q-values."""

    actions: model.CandidateFeatures
    state: model.StateFeatures
    q: Floats


class QLearner(Learner):
    """What the three schemes share: exploration, validation and checkpoints.

    Replay buffers hold only a few episodes, so they are not saved, and a resumed run refills them.
    """

    def __init__(
        self,
        q: model.QFunction,
        encoder: model.FeatureEncoder,
        env: LabellingEnv,
        shares: CorpusShares,
        config: ActiveLearningConfig,
    ) -> None:
        self._q, self._encoder, self._env, self._shares = q, encoder, env, shares
        self._config, self._seed = config.training, config.seed
        self.max_steps, networks, replays = self._sizes(config.episode.budget - config.episode.init)
        names = [f"q{number}" for number in range(networks)]
        self._servers = [ParameterServer(name, q.initial_weights, self._config) for name in names]
        self._replays = [TransitionReplay(self._config) for _ in range(replays)]

    @abc.abstractmethod
    def _sizes(self, queries: int) -> tuple[int, int, int]:
        """Returns the numbers of steps, networks and replays, for episodes of so many queries."""

    def state(self) -> Arrays:
        return {name: x for server in self._servers for name, x in server.state().items()}

    def restore(self, checkpoint: Checkpoint) -> None:
        for server in self._servers:
            server.restore(checkpoint)

    def weights(self) -> Arrays:
        """Returns each field of `QWeights`, stacked over the networks."""
        fields = zip(*(server.weights for server in self._servers), strict=True)
        return dict(zip(QWeights._fields, map(np.stack, fields), strict=True))

    def metadata(self, progress: Progress) -> dict[str, Any]:
        return {"labels": self._env.corpus.label_names}

    def evaluate(self) -> dict[str, float]:
        """Returns the mean final accuracy of greedy episodes on the validation share."""

        def final_accuracy(number: int) -> float:
            start = self._env.reset(self._shares.valid, [self._seed, SeedStream.VALIDATION, number])
            _, last = list(run_episode(start, self._greedy()))[-1]
            return last.accuracy

        accuracies = in_threads(final_accuracy, self._config.episode_valid)
        return {"valid/accuracy": statistics.fmean(accuracies)}

    def _greedy(self) -> model.GreedyStrategy:
        return model.GreedyStrategy(self._q, self._encoder, [x.weights for x in self._servers])

    def _reset(self, episode: int) -> LabellingState:
        return self._env.reset(self._shares.train, [self._seed, SeedStream.TRAINING, episode])

    def _explore(
        self,
        state: LabellingState,
        weights_for: Callable[[LabellingState], QWeights],
        rng: np.random.Generator,
    ) -> Iterator[tuple[LabellingState, QueryTransition, dict[str, float]]]:
        """Plays an episode, and yields each query's state, transition and metrics.

        To explore is to query the least confident candidate. The caller may change what
        `weights_for` returns between queries.
        """
        config, costs, first_accuracy = self._config, self._env.costs, state.accuracy
        scored = self._score(state, weights_for)
        while scored:
            explores = rng.random() < config.explore
            choice = int(scored.actions.confidence.argmin() if explores else scored.q.argmax())
            index = state.candidates[choice]
            next_state = state.step(index)
            # Under a cost per token, a gain counts by what it is worth for its price.
            gain = (next_state.accuracy - state.accuracy) * costs.mean() / costs[index]
            next_scored = self._score(next_state, weights_for)
            ahead = next_scored or scored  # After the last query, it only fills the arrays.
            # The target's maximum is over the best candidate of the moment, and some others.
            others = rng.integers(len(ahead.q), size=config.next_candidates - 1)
            transition = QueryTransition(
                scored.actions.take([choice]),
                scored.state,
                np.float32(config.reward_scale * gain),
                np.float32(1 if next_scored else 0),
                ahead.actions.take(np.append(ahead.q.argmax(), others)),
                ahead.state,
                np.float32(costs[index] / costs.mean()),
            )
            metrics = {"cost": costs[index], "explored": explores, "q": scored.q[choice]}
            metrics["cumulative_reward"] = next_state.accuracy - first_accuracy
            metrics["accuracy"] = next_state.accuracy
            yield state, transition, {f"query/{name}": float(x) for name, x in metrics.items()}
            state, scored = next_state, next_scored

    def _score(
        self, state: LabellingState, weights_for: Callable[[LabellingState], QWeights]
    ) -> _Scored | None:
        """Returns None if the episode is over."""
        candidates = state.candidates
        if not len(candidates):
            return None
        actions = self._encoder.candidates(state, candidates)
        features = self._encoder.state(state)
        return _Scored(actions, features, self._q.values(weights_for(state), actions, features))

    def _worker_episode(
        self, state: LabellingState, replay: TransitionReplay, seed: Sequence[int]
    ) -> list[dict[str, float]]:
        """Trains for an episode with a local copy of the one network, fetched after each update."""
        server, rng, rows = self._servers[0], np.random.default_rng(seed), []
        local = server.weights

        def local_weights(_: LabellingState) -> QWeights:
            return local

        for _, transition, row in self._explore(state, local_weights, rng):
            replay.add(transition)
            if replay.buffer.added % self._config.update_every == 0:
                update = self._q.compute_update(local, server.target, replay.sample(rng))
                row |= server.apply(update)
                local = server.weights
            rows.append(row)
        return rows


class AsynchronousLearner(QLearner):
    """A step is one episode for each worker. Workers are threads, and wait only between steps."""

    def _sizes(self, queries: int) -> tuple[int, int, int]:
        return self._config.episode_train, 1, self._config.workers

    def step(self, step: int) -> StepResult:
        def work(worker: int) -> list[dict[str, float]]:
            episode, replay = step + worker, self._replays[worker]
            return self._worker_episode(self._reset(episode), replay, [self._seed, episode])

        count = min(len(self._replays), self.max_steps - step)
        return _step_result([row for rows in in_threads(work, count, count) for row in rows], count)


class PerHorizonLearner(QLearner):
    """A step is one episode. Network h − 1 serves h queries left, and bootstraps from h − 2."""

    def _sizes(self, queries: int) -> tuple[int, int, int]:
        return self._config.episode_train, queries, queries

    def step(self, step: int) -> StepResult:
        rng, servers, rows = np.random.default_rng([self._seed, step]), self._servers, []
        played = self._explore(self._reset(step), lambda s: servers[s.budget_left - 1].weights, rng)
        for state, transition, row in played:
            horizon = state.budget_left - 1
            server, replay = servers[horizon], self._replays[horizon]
            replay.add(transition)
            target = servers[max(horizon - 1, 0)].weights
            update = self._q.compute_update(server.weights, target, replay.sample(rng))
            rows.append(row | server.apply(update))
        return _step_result(rows)


class RehearsalLearner(QLearner):
    """A step is one query of the run's only real episode.

    Before it, practice episodes train on the labels that the real queries have bought so far.
    """

    def _sizes(self, queries: int) -> tuple[int, int, int]:
        return queries, 1, 1

    @functools.cached_property
    def _real_state(self) -> LabellingState:
        """The real episode's state. This is its first, until `step` or `restore` assigns one."""
        return self._reset(0)

    def step(self, step: int) -> StepResult:
        labelled, rows = self._real_state.labelled, []
        if step + 1 >= _FIRST_REHEARSED_QUERY:
            raises, half = len(labelled) // _LABELS_PER_RAISE, len(labelled) // 2
            budget = max(round(_PRACTICE_BUDGET_FRACTION * len(labelled)), half + 1)
            for number in range(int(self._config.practice_episodes * (1 + raises / 2))):
                order = np.random.default_rng([self._seed, step, number]).permutation(labelled)
                start = self._env.state(labelled, order[:half], labelled, budget)
                rows += self._worker_episode(start, self._replays[0], [self._seed, step, number, 1])
        self._real_state = self._real_state.step(self._greedy()(self._real_state).sequence)
        return _step_result(rows)

    def state(self) -> Arrays:
        return super().state() | {"labelled": np.array(self._real_state.labelled)}

    def restore(self, checkpoint: Checkpoint) -> None:
        super().restore(checkpoint)
        for index in checkpoint.arrays["labelled"][self._env.config.init :]:
            self._real_state = self._real_state.step(index)


def _step_result(rows: Sequence[Mapping[str, float]], episodes: int = 1) -> StepResult:
    """Averages the updates' metrics, and leaves each query's own to be logged as a row."""
    updates = [row for row in rows if "loss" in row]
    means = {k: float(np.mean([row[k] for row in updates])) for k in _UPDATE_METRICS if updates}
    queries = [{k: row[k] for k in row if k not in _UPDATE_METRICS} for row in rows]
    return StepResult(means, episodes, queries)


SCHEMES: dict[str, type[QLearner]] = {
    "asynchronous": AsynchronousLearner,
    "per_horizon": PerHorizonLearner,
    "rehearsal": RehearsalLearner,
}
