"""The base class of the three agents, training one in its run folder, and testing its policy."""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from tfrl.agents.config import ActorCriticConfig, AgentConfig
from tfrl.agents.envs import Collector, EnvFactory, Phase, episode_returns, episode_seeds
from tfrl.agents.networks import ActorCriticNetwork, DQNNetwork
from tfrl.agents.policy import Array, NumpyPolicy, Spaces, load_best_policy
from tfrl.errors import InputError
from tfrl.training.checkpoints import Arrays, Checkpoint, by_path, values
from tfrl.training.loop import Learner, LoopConfig, Progress, train_loop
from tfrl.training.run_dir import RunDir

_LOGGED_ROWS = 200  # Of mean metrics, in a whole run.


class Agent(Learner):
    """A learner that acts in an environment. A subclass supplies the network and `step`."""

    def __init__(
        self,
        env_factory: EnvFactory,
        config: AgentConfig,
        network: DQNNetwork | ActorCriticNetwork,
        variables: Sequence[keras.Variable],
    ) -> None:
        """Takes the network that acts, and all the `variables` that resuming needs."""
        self.env_factory, self.config = env_factory, config
        self._activation = network.activation
        self._policy_variables = by_path(network.policy_variables)
        self._variables = by_path(variables)
        self.resources = contextlib.ExitStack()  # What `start` opens. The caller closes it.

    def start(self, step: int) -> None:
        """Prepares to play from `step` on. A subclass also opens its environments or servers.

        An environment's state cannot be saved, so a resumed run starts new episodes.
        """
        self._seed_key = [self.config.seed, step]
        self._rng = np.random.default_rng(self._seed_key)

    def restore(self, checkpoint: Checkpoint) -> None:
        checkpoint.restore(self._variables)
        self.start(checkpoint.step)

    def state(self) -> Arrays:
        return values(self._variables)

    def weights(self) -> Arrays:
        return values(self._policy_variables)

    def metadata(self, progress: Progress) -> dict[str, Any]:
        spaces = dataclasses.asdict(self.env_factory.spaces)
        return {"spaces": spaces, "activation": self._activation}

    def policy(self) -> NumpyPolicy:
        """Returns a copy of the policy as it is now."""
        return NumpyPolicy(self.weights(), self.env_factory.spaces, self._activation)

    def evaluate(self) -> dict[str, float]:
        """Returns the greedy policy's mean return, on the same episodes each time."""
        seeds = episode_seeds(Phase.VALIDATION, [self.config.seed], self.config.valid_episodes)
        returns = episode_returns(self.env_factory, self.policy().greedy, seeds)
        return {"valid/return": float(returns.mean())}

    def _open_collector(self, count: int) -> Collector:
        collector = Collector(self.env_factory, count, self._seed_key)
        return self.resources.enter_context(contextlib.closing(collector))

    def _schedule(self, initial: float, is_annealed: bool, step: int) -> Array:
        """Returns `initial`, or if `is_annealed` a value that falls linearly to 0 at the end."""
        value = initial * (1 - step / self.config.steps) if is_annealed else initial
        return np.array(value, np.float32)


def build_actor_critic(spaces: Spaces, config: ActorCriticConfig) -> ActorCriticNetwork:
    """Returns a new network for PPO or IMPALA."""
    hidden_sizes = config.hidden1, config.hidden2
    return ActorCriticNetwork(
        spaces.observations, spaces.actions, hidden_sizes, spaces.is_continuous, config.seed
    )


def train(run: RunDir, agent: Agent, test_episodes: int, stop: threading.Event) -> dict[str, float]:
    """Trains or resumes a run, tests its best checkpoint, and stores and returns the result."""
    config = agent.config
    loop_config = LoopConfig(
        config.steps,
        log_steps=math.ceil(config.steps / _LOGGED_ROWS),
        eval_steps=math.ceil(config.steps / config.validations),
        monitor="valid/return",
    )
    with run.lock():
        run.save_config(config, config.steps)
        if run.is_resumed and run.best_checkpoints.steps():
            policy, _ = load_best_policy(run)
            _check_spaces(run, policy.spaces, agent.env_factory)
        with agent.resources:
            if not run.is_resumed:  # Otherwise `restore` starts it, if any steps are left.
                agent.start(0)
            progress = train_loop(run, agent, loop_config, evaluate=agent.evaluate, stop=stop)
        metrics = progress.metrics() | {"steps_per_second": progress.step / progress.seconds}
        metrics |= evaluate_best(run, agent.env_factory, config.seed, test_episodes)
        run.write_result(metrics)
    return metrics


def evaluate_best(
    run: RunDir, env_factory: EnvFactory, seed: int, episodes: int
) -> dict[str, float]:
    """Tests a run's best policy on episodes that neither training nor validation can meet."""
    policy, best = load_best_policy(run)
    _check_spaces(run, policy.spaces, env_factory)
    seeds = episode_seeds(Phase.TEST, [seed], episodes)
    returns = episode_returns(env_factory, policy.greedy, seeds)
    return {
        "return": float(returns.mean()),
        "return_std": float(returns.std()),
        "episodes": episodes,
        "best_step": best.step,
        "valid_return": best.metadata["score"],
    }


def _check_spaces(run: RunDir, trained: Spaces, env_factory: EnvFactory) -> None:
    """Refuses spaces of another size or kind than the run's. Their bounds may differ."""
    if str(trained) != str(env_factory.spaces):
        raise InputError(
            f"{run.path} was trained with {trained}, but {env_factory.id} has {env_factory.spaces}."
            " Change --env or --exp_name."
        )
