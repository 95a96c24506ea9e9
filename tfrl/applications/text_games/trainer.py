"""Advantage actor-critic on whole games. Shapes: T decisions, B games."""

import itertools
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfrl.applications.text_games.config import RunConfig, Training
from tfrl.applications.text_games.episode import Episode
from tfrl.applications.text_games.games import Splits
from tfrl.applications.text_games.network import Judgement, Network, is_offered
from tfrl.applications.text_games.observations import Observation
from tfrl.applications.text_games.playing import Player, Turn, stacked
from tfrl.rl.losses import gather_taken
from tfrl.rl.returns import Transitions, generalized_advantages
from tfrl.training.checkpoints import Arrays, Checkpoint, by_path, values
from tfrl.training.distribute import compiled
from tfrl.training.optimize import Scalars, adam, apply_gradients, moments
from tfrl.training.solo import StepResult

_ORDER, _TRAINING, _VALIDATION, TEST = range(1, 5)  # Streams of random numbers.


class Unroll(NamedTuple):
    state: Any  # [B, H] a constant, so no gradient passes from one update to the next.
    seen: Observation  # [T + 1, B, ...] with what follows the last decision.
    choices: Any  # [T, B]
    rewards: Any  # [T, B]
    has_ended: Any  # [T, B] won or lost.
    real: Any  # [T, B]


def unroll_of(turns: Sequence[Turn], length: int) -> Unroll:
    numbers = np.zeros((4, length, len(turns[0].decisions)), np.int32)
    for time, turn in enumerate(turns):
        for game, one in enumerate(turn.decisions):
            numbers[:, time, game] = (one.choice, one.reward, one.has_ended, True) if one else 0
    seen = stacked([turn.seen for turn in turns] + [turns[-1].after] * (length + 1 - len(turns)))
    choices, rewards, has_ended, real = numbers
    return Unroll(
        turns[0].state, seen, choices, rewards.astype(np.float32), has_ended > 0, real > 0
    )


def losses(judged: Judgement, unroll: Unroll, config: Training) -> Scalars:
    """Sums over each game's decisions, as means over the games."""
    log_policy, own = judged.log_policy[:-1], judged.values[:-1]
    is_last = ~tf.pad(unroll.real[1:], [[0, 1], [0, 0]])
    discounts = tf.where(unroll.has_ended, 0.0, config.gamma)
    steps = Transitions(
        *map(tf.transpose, (unroll.rewards, discounts, is_last, own, judged.values[1:]))
    )
    returns, advantages = map(tf.transpose, generalized_advantages(steps, 1.0))
    offered = tf.reduce_sum(tf.cast(is_offered(unroll.seen)[:-1], tf.float32), -1)
    terms = {
        "policy_loss": -gather_taken(log_policy, unroll.choices) * advantages,
        "value_loss": 0.5 * (returns - own) ** 2,
        "entropy": -tf.reduce_sum(tf.exp(log_policy) * log_policy, -1) / offered,
    }
    return {
        k: tf.reduce_mean(tf.reduce_sum(tf.where(unroll.real, x, 0), 0)) for k, x in terms.items()
    }


class Trainer:
    def __init__(self, network: Network, player: Player, games: Splits, config: RunConfig) -> None:
        self._network, self._player, self._games = network, player, games
        self._config, self._seed, self._plays = config.training, config.seed, config.plays
        self._adam = adam("adam", network.variables, config.training.lr)
        self._variables = by_path(network.variables) | moments([self._adam])
        self._update = compiled(self._descend)

    def start(self, resumed: Checkpoint | None) -> None:
        if resumed:
            resumed.restore(self._variables)

    def advance(self, step: int) -> StepResult:
        games, length, updates = self._games["train"], self._config.update_every, []
        epoch, first = divmod(step, len(games))
        order = np.random.default_rng([self._seed, _ORDER, epoch]).permutation(len(games))
        episodes = [
            Episode(games[n], self._player.rules) for n in order[first:][: self._player.batch]
        ]
        turns = self._player.turns(episodes, np.random.default_rng([self._seed, _TRAINING, step]))
        while some := list(itertools.islice(turns, length)):
            updates.append(self._update(unroll_of(some, length)))
        figures = {name: float(np.mean([one[name] for one in updates])) for name in updates[0]}
        rows = [
            (x.score / x.maximum, x.result == "won", x.steps)
            for x in map(Episode.outcome, episodes)
        ]
        figures |= zip(("score", "wins", "game_steps"), np.mean(rows, 0).tolist(), strict=True)
        return StepResult(len(episodes), figures)

    def validate(self) -> float:
        played = self._player.outcomes(self._games["valid"], self._plays, [self._seed, _VALIDATION])
        return statistics.fmean(outcome.score / outcome.maximum for outcome, _ in played)

    def weights(self) -> Arrays:
        return values(by_path(self._network.variables))

    def state(self) -> Arrays:
        return values(self._variables)

    def _descend(self, unroll: Unroll) -> Scalars:
        config, network = self._config, self._network
        with tf.GradientTape() as tape:
            terms = losses(network(unroll.seen, unroll.state), unroll, config)
            loss = terms["policy_loss"] + config.value_weight * terms["value_loss"]
            loss -= config.entropy_weight * terms["entropy"]
        norm = apply_gradients(tape, loss, network.variables, self._adam, config.max_grad_norm)
        return terms | {"gradient_norm": norm}
