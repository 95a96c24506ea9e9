"""The agents' settings. Steps are always those of the environment."""

import dataclasses
from typing import Any

from tfrl.errors import InputError
from tfrl.settings import Settings, seed_setting, setting
from tfrl.training.solo import RunKind

COMMANDS = ("dqn", "ppo", "impala")
_FIXED = ("env", "max_episode_steps", "seed", "hidden1", "hidden2", "init_w", "double", "dueling")
USUAL_TIME_LIMIT = 10_000


def run_kind(command: str) -> RunKind:
    return RunKind(command, _FIXED, length_flag="steps")


def env_setting() -> Any:
    return setting("CartPole-v1", "A Gymnasium id, or module:Name-v0 for one of your own.")


@dataclasses.dataclass(frozen=True)
class AgentConfig(Settings):
    env: str = env_setting()
    max_episode_steps: int = setting(
        0, f"The time limit; 0 is the environment's, or else {USUAL_TIME_LIMIT}.", at_least=0
    )
    steps: int = setting(100_000, "Train until this many steps have been played.", at_least=1)
    validations: int = setting(20, "How often to validate and save in that time.", at_least=1)
    valid_episodes: int = setting(20, "Episodes in each validation.", at_least=1)
    discount_rate: float = setting(0.99, "γ.", at_least=0, at_most=1)
    seed: int = seed_setting()


@dataclasses.dataclass(frozen=True)
class DQNConfig(AgentConfig):
    double: bool = setting(False, "The online network chooses the next action (Double DQN).")
    dueling: bool = setting(False, "Separate streams for the state's value and the advantages.")
    priority_exponent: float = setting(
        0.0, "Replay by TD error to this power; 0 is uniform, 0.6 usual.", at_least=0, at_most=1
    )
    hidden1: int = setting(128, "Width of the first layer.", at_least=1)
    hidden2: int = setting(128, "Width of the second layer.", at_least=1)
    init_w: float = setting(0.003, "The output layer starts uniform within ± this.", above=0)
    lr: float = setting(0.001, "Adam's learning rate.", above=0)
    anneal_lr: bool = setting(False, "Lower the rate linearly to 0 at --steps.")
    huber: bool = setting(False, "Huber's loss instead of the squared error.")
    max_grad_norm: float = setting(10.0, "Clip the gradient's norm to this.", above=0)
    bsize: int = setting(32, "Transitions per update.", at_least=1)
    rmsize: int = setting(50_000, "Transitions that replay holds.", at_least=1)
    pre_step: int = setting(1000, "Steps of random play before learning.", at_least=0)
    round_steps: int = setting(16, "Steps that are played between rounds of updates.", at_least=1)
    round_updates: int = setting(16, "Updates in each round.", at_least=1)
    update_target_timing: int = setting(
        1000, "Steps between copies to the target network; 1 copies before each round.", at_least=1
    )
    decay_epsilon: int = setting(10_000, "ε falls from 1 by 1/this per step.", at_least=1)
    epsilon_factor: float = setting(
        1.0, "If below 1, ε is instead multiplied by this at each round.", above=0, at_most=1
    )
    min_epsilon: float = setting(0.02, "The lowest ε.", at_least=0, at_most=1)

    def epsilon(self, step: int) -> float:
        if step < self.pre_step:
            return 1.0
        rounds = (step - self.pre_step) // self.round_steps
        is_linear = self.epsilon_factor == 1
        falling = 1 - step / self.decay_epsilon if is_linear else self.epsilon_factor**rounds
        return max(falling, self.min_epsilon)


@dataclasses.dataclass(frozen=True)
class ActorCriticConfig(AgentConfig):
    hidden1: int = setting(64, "Width of the first layer of the policy and the critic.", at_least=1)
    hidden2: int = setting(64, "Width of their second layer.", at_least=1)
    entropy_weight: float = setting(0.01, "β, the weight of the policy's entropy.", at_least=0)
    anneal_lr: bool = setting(True, "Lower the rate linearly to 0 at --steps.")


@dataclasses.dataclass(frozen=True)
class PPOConfig(ActorCriticConfig):
    envs: int = setting(4, "Copies of the environment.", at_least=1)
    rollout_steps: int = setting(128, "Steps of each copy between updates.", at_least=1)
    epochs: int = setting(4, "Passes over each rollout.", at_least=1)
    minibatch: int = setting(128, "Steps per update; it must divide a rollout.", at_least=1)
    gae_lambda: float = setting(0.95, "λ of the advantages.", at_least=0, at_most=1)
    clip: float = setting(0.2, "ε, how far a probability ratio may move from 1.", above=0)
    anneal_clip: bool = setting(False, "Lower ε linearly to 0 at --steps.")
    lr: float = setting(0.00025, "The rate of the policy's Adam and the critic's.", above=0)
    max_grad_norm: float = setting(0.5, "Clip each network's gradient norm to this.", above=0)
    critic_target: str = setting("gae", "What the critic learns.", choices=("gae", "monte_carlo"))
    critic_l2: float = setting(0.0, "Weight of the critic's squared weights.", at_least=0)

    def check(self) -> None:
        """Only once a recipe or a run has filled in what the command line leaves out."""
        if (size := self.envs * self.rollout_steps) % self.minibatch:
            raise InputError(
                f"--minibatch={self.minibatch} does not divide a rollout of --envs × "
                f"--rollout_steps = {size} steps. Change one of them."
            )


@dataclasses.dataclass(frozen=True)
class ImpalaConfig(ActorCriticConfig):
    steps: int = setting(1_000_000, "Train until this many steps have been learnt.", at_least=1)
    actors: int = setting(3, "Actor processes to start on this host.", at_least=0, at_most=24)
    envs: int = setting(8, "Copies of the environment in each actor.", at_least=1, at_most=1024)
    unroll_length: int = setting(20, "Steps per unroll.", at_least=1)
    batch_size: int = setting(16, "Unrolls per update.", at_least=1)
    queue_unrolls: int = setting(32, "Actors wait while this many unrolls do.", at_least=1)
    rho_bar: float = setting(1.0, "V-trace's ρ̄, the most weight of a step's error.", above=0)
    c_bar: float = setting(1.0, "V-trace's c̄, the most weight of a trace.", above=0)
    value_weight: float = setting(0.5, "Weight of the critic's ½(v − V)².", above=0)
    lr: float = setting(0.0005, "Adam's learning rate.", above=0)
    max_grad_norm: float = setting(40.0, "Clip the gradient's norm to this.", above=0)

    def check(self) -> None:
        """Only once a recipe or a run has filled in what the command line leaves out."""
        if self.batch_size % self.envs or self.batch_size > self.queue_unrolls:
            raise InputError(
                f"--batch_size={self.batch_size} must be a multiple of --envs={self.envs}, and at"
                f" most --queue_unrolls={self.queue_unrolls}. Change one of them."
            )
