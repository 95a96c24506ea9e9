"""Stable-Baselines3's DQN or PPO, with the settings, validations and test of a tfrl run.

    python benchmarks/stable_baselines.py RUN THREADS

It prints one JSON object. `benchmarks/agents.py` runs it.
"""

import copy
import json
import math
import sys
import time
from pathlib import Path
from typing import Any, cast

import torch
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env

from tfrl.agents.config import AgentConfig, DQNConfig, PPOConfig
from tfrl.agents.envs import EnvFactory
from tfrl.agents.rollouts import Phase, episode_returns, episode_seeds
from tfrl.agents.spaces import Array

TEST_EPISODES = 100


def schedule(initial: float, is_annealed: bool) -> Any:
    return (lambda remaining: initial * max(remaining, 0)) if is_annealed else initial


def dqn(config: DQNConfig) -> Any:
    if config.double or config.dueling or config.priority_exponent or not config.huber:
        sys.exit("Stable-Baselines3 has only plain DQN, with Huber's loss.")
    return DQN(
        "MlpPolicy",
        config.env,
        learning_rate=schedule(config.lr, config.anneal_lr),
        buffer_size=config.rmsize,
        learning_starts=config.pre_step,
        batch_size=config.bsize,
        gamma=config.discount_rate,
        train_freq=config.round_steps,
        gradient_steps=config.round_updates,
        target_update_interval=config.update_target_timing,
        exploration_fraction=config.decay_epsilon * (1 - config.min_epsilon) / config.steps,
        exploration_final_eps=config.min_epsilon,
        max_grad_norm=config.max_grad_norm,
        policy_kwargs={"net_arch": [config.hidden1, config.hidden2]},
        seed=config.seed,
        device="cpu",
    )


def ppo(config: PPOConfig) -> Any:
    return PPO(
        "MlpPolicy",
        make_vec_env(config.env, config.envs),
        learning_rate=schedule(config.lr, config.anneal_lr),
        n_steps=config.rollout_steps,
        batch_size=config.minibatch,
        n_epochs=config.epochs,
        gamma=config.discount_rate,
        gae_lambda=config.gae_lambda,
        clip_range=schedule(config.clip, config.anneal_clip),
        ent_coef=config.entropy_weight,
        max_grad_norm=config.max_grad_norm,
        policy_kwargs={"net_arch": [config.hidden1, config.hidden2]},
        seed=config.seed,
        device="cpu",
    )


class Snapshot:
    """A copy of the model's policy at one moment of its training."""

    def __init__(self, model: Any) -> None:
        self._policy = copy.deepcopy(model.policy.state_dict())
        self._model = model

    def score(self, config: AgentConfig, phase: Phase, episodes: int) -> float:
        self._model.policy.load_state_dict(self._policy)
        seeds = episode_seeds(phase, [config.seed], episodes)
        return float(episode_returns(EnvFactory(config.env), self.greedy, seeds).mean())

    def greedy(self, observations: Array) -> Array:
        return cast(Array, self._model.predict(observations, deterministic=True)[0])


def measure(model: Any, config: AgentConfig) -> dict[str, float]:
    """Trains the model, and returns its speed and the test return of its best snapshot.

    Policies are copied while it trains, and validated after the clock has stopped.
    """
    period, snapshots = math.ceil(config.steps / config.validations), list[Snapshot]()

    def take_snapshot(*_: object) -> bool:
        if len(snapshots) < min(model.num_timesteps // period, config.validations - 1):
            snapshots.append(Snapshot(model))
        return True

    start = time.perf_counter()
    model.learn(config.steps, callback=take_snapshot)
    speed = model.num_timesteps / (time.perf_counter() - start)
    latest_first = [Snapshot(model), *reversed(snapshots)]
    best = max(latest_first, key=lambda x: x.score(config, Phase.VALIDATION, config.valid_episodes))
    return {"steps_per_second": speed, "return": best.score(config, Phase.TEST, TEST_EPISODES)}


if __name__ == "__main__":
    stored = json.loads(Path(sys.argv[1], "settings.json").read_text())
    torch.set_num_threads(int(sys.argv[2]))
    if stored["command"] == "dqn":
        dqn_config = DQNConfig.from_flat(stored["flags"])
        result = measure(dqn(dqn_config), dqn_config)
    else:
        ppo_config = PPOConfig.from_flat(stored["flags"])
        result = measure(ppo(ppo_config), ppo_config)
    print(json.dumps(result))
