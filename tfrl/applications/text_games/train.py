"""Trains the text-game agent by advantage actor-critic, and tests it beside two baselines.

Shapes: T decisions, B games, H units.
"""

import itertools
import math
import statistics
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import tensorflow as tf

from tfrl.applications.text_games import data, model
from tfrl.applications.text_games.config import EnvConfig, TextGamesConfig, TrainingConfig
from tfrl.applications.text_games.env import HCP_ADMISSIBLE, Candidate, GameEpisode, GameResult
from tfrl.applications.text_games.model import AgentOutput, Decision, GameActor, TextGameNetwork
from tfrl.files.documents import Format
from tfrl.files.writing import write_text
from tfrl.rl.losses import gather_taken
from tfrl.rl.returns import Transitions, generalized_advantages
from tfrl.text.splits import SPLITS
from tfrl.text.vocabulary import Vocabulary, read_embeddings
from tfrl.training.checkpoints import by_path
from tfrl.training.compiling import compiled
from tfrl.training.loop import LoopConfig, StepResult, VariableLearner, train_loop
from tfrl.training.optimize import Scalars, adam, apply_gradients, moments
from tfrl.training.processes import workers
from tfrl.training.run_dir import RunDir

_ORDER, _TRAINING, _VALIDATION, _TEST = range(1, 5)  # Streams of random numbers.
_LOGS_PER_RUN = 50


class _Plays(msgspec.Struct):
    """The test episodes of the agent and of each baseline."""

    agent: list[GameResult]
    uniform: list[GameResult]
    admissible: list[GameResult]


_PLAYS = Format("tfrl text game plays", 1, _Plays)


def train(
    run: RunDir, config: TextGamesConfig, processes: int, stop: threading.Event
) -> dict[str, float]:
    """Trains or resumes a run, and returns the test metrics of its best checkpoint and baselines.

    `processes` is the number of worker processes that generate games.
    """
    if config.games_dir:
        specs, games = [], data.find_games(Path(config.games_dir), config.seed, run.split_version)
    else:
        specs = data.game_specs(run.path / "games", config.generation, config.seed)
        games = {name: [spec.path for spec in specs if spec.split == name] for name in SPLITS}
    names = {split: [path.name for path in paths] for split, paths in games.items()}
    steps = len(games["train"]) * config.training.epochs
    with run.lock():
        run.check_data(names, config.games_dir or "the generator")
        run.save_config(config, steps)
        with workers(processes) as parallel_map:
            data.generate_games(specs, parallel_map, stop)
        network, vocabulary = _build_network(run, config, games["train"])
        actor = GameActor(network, vocabulary, config.env, config.training.batch_size)

        def evaluate() -> dict[str, float]:
            played = actor.play(games["valid"], config.plays, [config.seed, _VALIDATION])
            return {"valid/score": _summarize([result for result, _ in played])["score"]}

        loop = LoopConfig(
            steps,
            log_steps=math.ceil(steps / _LOGS_PER_RUN),
            eval_steps=math.ceil(steps / config.training.validations),
            monitor="valid/score",
        )
        learner = A2CLearner(network, actor, games["train"], config)
        metrics = train_loop(run, learner, loop, evaluate=evaluate, stop=stop).metrics()
        best = run.best()
        best.restore(by_path(network.weights))
        metrics |= {"best_step": best.step, **_test(actor, games["test"], config, run.path)}
        run.write_result(metrics)
    return metrics


def watch(run: RunDir, config: TextGamesConfig, game: Path) -> tuple[GameResult, list[Decision]]:
    """Plays one game with a run's best checkpoint."""
    data.read_metadata(game)
    best, vocabulary = run.best(), Vocabulary.read(run.path / "vocab", "utf-8")
    network = TextGameNetwork(config.model, len(vocabulary))
    best.restore(by_path(network.weights))
    return next(GameActor(network, vocabulary, config.env, 1).play([game], 1, [config.seed, _TEST]))


def _build_network(
    run: RunDir, config: TextGamesConfig, games: Sequence[Path]
) -> tuple[TextGameNetwork, Vocabulary]:
    """Returns the initial network and the run's vocabulary, which a new run builds and stores."""
    if not run.is_resumed:
        model.build_vocabulary(games, config.env, config.seed).write(run.path / "vocab")
    vocabulary = Vocabulary.read(run.path / "vocab", "utf-8")
    network = TextGameNetwork(config.model, len(vocabulary), config.seed)
    if config.embedding and not run.is_resumed:
        path, width, encoding = Path(config.embedding), config.model.emb_dim, config.files.encoding
        network.embedding.assign(read_embeddings(path, vocabulary, width, encoding))
    return network, vocabulary


class Unroll(NamedTuple):
    """The decisions of one update, padded to a fixed length."""

    state: tf.Tensor  # [B, H], a constant, so no gradient passes from one update to the next.
    observations: model.Observation  # [T + 1, B, ...], with the one after the last decision.
    actions: tf.Tensor  # [T, B]
    rewards: tf.Tensor  # [T, B]
    terminated: tf.Tensor  # [T, B], whether the decision won or lost the game.
    mask: tf.Tensor  # [T, B], false on padding.


def make_unroll(timesteps: Sequence[model.Timestep], length: int) -> Unroll:
    """Stacks consecutive timesteps, and pads them to `length` decisions."""
    shape = length, len(timesteps[0].decisions)
    actions, rewards = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
    terminated, mask = np.zeros(shape, bool), np.zeros(shape, bool)
    for time, timestep in enumerate(timesteps):
        for game, decision in enumerate(timestep.decisions):
            if decision:
                actions[time, game], rewards[time, game] = decision.action, decision.reward
                terminated[time, game], mask[time, game] = decision.terminated, True
    padding = [timesteps[-1].next_observation] * (length + 1 - len(timesteps))
    observations = model.stack_observations([step.observation for step in timesteps] + padding)
    return Unroll(timesteps[0].state, observations, actions, rewards, terminated, mask)


def a2c_losses(outputs: AgentOutput, unroll: Unroll, config: TrainingConfig) -> Scalars:
    """Returns the policy loss, the value loss and the entropy (Mnih et al., arXiv:1602.01783).

    Each is summed over a game's decisions, and averaged over the games. Returns stop when a game
    is won or lost, and otherwise bootstrap from the value after its last decision.
    """
    log_policy, values = outputs.log_policy[:-1], outputs.values[:-1]
    is_last = ~tf.pad(unroll.mask[1:], [[0, 1], [0, 0]])
    discounts = tf.where(unroll.terminated, 0.0, config.gamma)
    time_major = unroll.rewards, discounts, is_last, values, outputs.values[1:]
    transitions = Transitions(*map(tf.transpose, time_major))
    returns, advantages = map(tf.transpose, generalized_advantages(transitions, 1.0))
    num_candidates = tf.reduce_sum(tf.cast(unroll.observations.candidate_mask[:-1], tf.float32), -1)
    terms = {
        "policy_loss": -gather_taken(log_policy, unroll.actions) * advantages,
        "value_loss": 0.5 * (returns - values) ** 2,
        "entropy": -tf.reduce_sum(tf.exp(log_policy) * log_policy, -1) / num_candidates,
    }
    sums = {name: tf.reduce_sum(tf.where(unroll.mask, x, 0), 0) for name, x in terms.items()}
    return {name: tf.reduce_mean(x) for name, x in sums.items()}


class A2CLearner(VariableLearner):
    """Plays a batch of games to the end, and updates as it goes. The run's steps count games."""

    def __init__(
        self, network: TextGameNetwork, actor: GameActor, games: list[Path], config: TextGamesConfig
    ) -> None:
        self._network, self._actor, self._games, self._config = network, actor, games, config
        self._adam = adam("adam", network.weights, config.training.lr)
        self.model_variables, self.other_variables = by_path(network.weights), moments([self._adam])
        self._train_step = compiled(self._update)

    def step(self, step: int) -> StepResult:
        config, length, updates = self._config, self._config.training.update_every, []
        epoch, start = divmod(step, len(self._games))
        order = np.random.default_rng([config.seed, _ORDER, epoch]).permutation(len(self._games))
        batch = order[start : start + config.training.batch_size]
        games = [GameEpisode(self._games[n], config.env) for n in batch]
        rollout = self._actor.rollout(games, np.random.default_rng([config.seed, _TRAINING, step]))
        while timesteps := list(itertools.islice(rollout, length)):
            updates.append(self._train_step(make_unroll(timesteps, length)))
        metrics = {name: float(np.mean([each[name] for each in updates])) for name in updates[0]}
        return StepResult(metrics | _summarize([game.result() for game in games]), steps=len(games))

    def _update(self, unroll: Unroll) -> Scalars:
        config, network = self._config.training, self._network
        with tf.GradientTape() as tape:
            terms = a2c_losses(network(unroll.observations, unroll.state), unroll, config)
            loss = terms["policy_loss"] + config.value_weight * terms["value_loss"]
            loss -= config.entropy_weight * terms["entropy"]
        norm = apply_gradients(tape, loss, network.weights, self._adam, config.max_grad_norm)
        return terms | {"gradient_norm": norm}


def _test(
    actor: GameActor, games: Sequence[Path], config: TextGamesConfig, folder: Path
) -> dict[str, float]:
    """Returns the agent's and the baselines' metrics, and writes their plays into `folder`."""
    played = list(actor.play(games, config.plays, [config.seed, _TEST]))
    transcripts = [model.format_transcript(*play) for play in played[: len(games)]]
    write_text(folder / "transcripts.txt", "\n".join(transcripts))
    rng, paths = np.random.default_rng(config.seed), [x for x in games for _ in range(config.plays)]
    plays = _Plays(
        agent=[result for result, _ in played],
        uniform=[_play_uniformly(path, config.env, rng) for path in paths],
        admissible=[_play_admissible(path, config.env, rng) for path in paths],
    )
    _PLAYS.write(folder / "plays.json", plays)
    metrics = _summarize(plays.agent) | _summarize(plays.uniform, "uniform_")
    return metrics | _summarize(plays.admissible, "admissible_")


def _play_uniformly(path: Path, config: EnvConfig, rng: np.random.Generator) -> GameResult:
    """Plays the baseline that has the agent's candidates, and has learned nothing."""
    game = GameEpisode(path, config)
    while not game.done:
        candidates = game.candidates()
        game.step(candidates[rng.integers(len(candidates))])
    return game.result()


def _play_admissible(path: Path, config: EnvConfig, rng: np.random.Generator) -> GameResult:
    """Plays the baseline that sends any command that the game would accept."""
    game = GameEpisode(path, EnvConfig(HCP_ADMISSIBLE, config.max_steps))
    while not game.done:
        command = str(rng.choice(game.admissible_commands))
        game.step(Candidate(command, (command,)))
    return game.result()


def _summarize(results: Sequence[GameResult], prefix: str = "") -> dict[str, float]:
    """Returns the mean fraction of the maximum score, the fraction won, and the mean length."""
    return {
        f"{prefix}score": statistics.fmean(each.score / each.max_score for each in results),
        f"{prefix}wins": statistics.fmean(each.result == "won" for each in results),
        f"{prefix}game_steps": statistics.fmean(each.steps for each in results),
    }
