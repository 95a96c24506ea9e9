"""The settings of DQN, PPO and IMPALA. A step is always a step of the environment."""

from typing import Any

from tfrl.errors import InputError
from tfrl.settings import Settings, seed_setting, setting

COMMANDS = ("dqn", "ppo", "impala")
DEFAULT_TIME_LIMIT = 10_000
_ANNEAL_LR = "Lower the learning rate linearly, to 0 at --steps."


def env_setting() -> Any:
    """Declares --env, which an IMPALA actor takes too."""
    description = "A Gymnasium id, or module:Name-v0 for an environment of your own."
    return setting("CartPole-v1", description, on_resume="fixed")


def env_kwargs_setting() -> Any:
    """Declares --env_kwargs, which an IMPALA actor takes too."""
    return setting("", "The environment's keyword arguments, as a JSON object.", on_resume="fixed")


def _width_setting(default: int, layer: str) -> Any:
    return setting(default, f"Units in the {layer}.", at_least=1, on_resume="fixed")


class AgentConfig(Settings):
    """The environment, and how long to train in it."""

    TITLE = "Agent"

    env: str = env_setting()
    env_kwargs: str = env_kwargs_setting()
    max_episode_steps: int = setting(
        0,
        f"An episode's time limit. 0 takes the environment's own, or else {DEFAULT_TIME_LIMIT}.",
        at_least=0,
        on_resume="fixed",
    )
    init_from: str = setting(
        "", "Start from the best policy of this run, which has the same spaces.", on_resume="fixed"
    )
    steps: int = setting(100_000, "Train for this many steps of the environment.", at_least=1)
    validations: int = setting(20, "How many times the run validates and saves.", at_least=1)
    valid_episodes: int = setting(20, "Episodes in each validation.", at_least=1)
    discount_rate: float = setting(0.99, "The discount γ of rewards.", at_least=0, at_most=1)
    normalize_observations: bool = setting(
        False,
        "Standardize observations by running statistics. A new PPO run without a recipe does.",
        on_resume="fixed",
    )
    normalize_rewards: bool = setting(
        False,
        "Learn from rewards that are divided by the typical size of a return. A new PPO run"
        " without a recipe does.",
        on_resume="fixed",
    )
    seed: int = seed_setting("fixed")


class DQNConfig(AgentConfig):
    """DQN's network, replay buffer and exploration."""

    double: bool = setting(
        False, "Let the online network choose the next action (Double DQN).", on_resume="fixed"
    )
    dueling: bool = setting(
        False, "Use separate streams for the state's value and the advantages.", on_resume="fixed"
    )
    priority_exponent: float = setting(
        0.0,
        "Replay a transition in proportion to this power of its TD error. 0 is uniform, 0.6 usual.",
        at_least=0,
        at_most=1,
    )
    hidden1: int = _width_setting(128, "first hidden layer")
    hidden2: int = _width_setting(128, "second hidden layer")
    init_w: float = setting(
        0.003,
        "The output layer's initial weights are uniform between minus and plus this value.",
        above=0,
        on_resume="fixed",
    )
    lr: float = setting(0.001, "Adam's learning rate.", above=0)
    anneal_lr: bool = setting(False, _ANNEAL_LR)
    huber: bool = setting(False, "Use the Huber loss instead of the squared error.")
    max_grad_norm: float = setting(10.0, "Clip the gradient's norm to this.", above=0)
    bsize: int = setting(32, "Transitions per update.", at_least=1)
    rmsize: int = setting(50_000, "Transitions that the replay buffer holds.", at_least=1)
    pre_step: int = setting(1000, "Steps with random actions before learning starts.", at_least=0)
    round_steps: int = setting(16, "Steps that are played between rounds of updates.", at_least=1)
    round_updates: int = setting(16, "Updates in each round.", at_least=1)
    update_target_timing: int = setting(
        1000, "Steps between copies to the target network. 1 copies before each round.", at_least=1
    )
    decay_epsilon: int = setting(
        10_000, "The chance ε of a random action falls from 1 to 0 in this many steps.", at_least=1
    )
    epsilon_factor: float = setting(
        1.0, "If below 1, ε is instead multiplied by this at each round.", above=0, at_most=1
    )
    min_epsilon: float = setting(0.02, "ε never falls below this.", at_least=0, at_most=1)

    def epsilon(self, step: int) -> float:
        """Returns the probability of a random action after `step` steps."""
        if step < self.pre_step:
            return 1.0
        rounds = (step - self.pre_step) // self.round_steps
        is_linear = self.epsilon_factor == 1
        decayed = 1 - step / self.decay_epsilon if is_linear else self.epsilon_factor**rounds
        return max(decayed, self.min_epsilon)


class ActorCriticConfig(AgentConfig):
    """What PPO and IMPALA have in common."""

    hidden1: int = _width_setting(64, "first hidden layer of the policy and of the critic")
    hidden2: int = _width_setting(64, "second hidden layer of the policy and of the critic")
    entropy_weight: float = setting(0.01, "The weight β of the policy's entropy.", at_least=0)
    anneal_lr: bool = setting(True, _ANNEAL_LR)


class PPOConfig(ActorCriticConfig):
    """PPO's rollouts and updates."""

    envs: int = setting(4, "Copies of the environment.", at_least=1)
    rollout_steps: int = setting(128, "Steps of each copy between updates.", at_least=1)
    epochs: int = setting(4, "Passes over each rollout.", at_least=1)
    minibatch: int = setting(128, "Steps per update. It must divide a rollout.", at_least=1)
    gae_lambda: float = setting(
        0.95, "The λ of generalized advantage estimation.", at_least=0, at_most=1
    )
    clip: float = setting(0.2, "How far a probability ratio may move from 1 (PPO's ε).", above=0)
    anneal_clip: bool = setting(False, "Lower --clip linearly, to 0 at --steps.")
    lr: float = setting(0.00025, "Adam's learning rate, for the policy and the critic.", above=0)
    max_grad_norm: float = setting(0.5, "Clip each network's gradient norm to this.", above=0)
    critic_target: str = setting(
        "gae", "The returns that the critic learns.", choices=("gae", "monte_carlo")
    )
    critic_l2: float = setting(0.0, "The weight of the critic's L2 penalty.", at_least=0)

    def check(self) -> None:
        """Refuses settings that conflict. Call it once a recipe or a run has supplied its own."""
        rollout_size = self.envs * self.rollout_steps
        if rollout_size % self.minibatch:
            raise InputError(
                f"--minibatch={self.minibatch} does not divide a rollout of --envs × "
                f"--rollout_steps = {rollout_size} steps. Change one of them."
            )


class ImpalaConfig(ActorCriticConfig):
    """IMPALA's actors, queue and V-trace updates."""

    steps: int = setting(1_000_000, "Train until the learner has used this many steps.", at_least=1)
    actors: int = setting(3, "Actor processes to start on this host.", at_least=0, at_most=24)
    envs: int = setting(8, "Copies of the environment in each actor.", at_least=1, at_most=1024)
    unroll_length: int = setting(20, "Steps per unroll.", at_least=1)
    batch_size: int = setting(16, "Unrolls per update.", at_least=1)
    queue_unrolls: int = setting(32, "Actors wait while this many unrolls are queued.", at_least=1)
    rho_bar: float = setting(1.0, "V-trace's ρ̄, which caps the weight of a TD error.", above=0)
    c_bar: float = setting(1.0, "V-trace's c̄, which caps the weight of a trace.", above=0)
    value_weight: float = setting(0.5, "The weight of the critic's loss, ½(v − V)².", above=0)
    lr: float = setting(0.0005, "Adam's learning rate.", above=0)
    max_grad_norm: float = setting(40.0, "Clip the gradient's norm to this.", above=0)

    def check(self) -> None:
        """Refuses settings that conflict. Call it once a recipe or a run has supplied its own."""
        if self.batch_size % self.envs or self.batch_size > self.queue_unrolls:
            raise InputError(
                f"--batch_size={self.batch_size} must be a multiple of --envs={self.envs}, and at"
                f" most --queue_unrolls={self.queue_unrolls}. Change one of them."
            )
