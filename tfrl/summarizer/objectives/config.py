"""The objectives' settings. Names are RLSeq2Seq's and TransferRL's."""

import dataclasses
import re

from tfrl.critic.config import sampling_probability_setting
from tfrl.errors import InputError
from tfrl.settings import Settings, setting

LCS = "rouge_l/f_score"
BUILT_IN_REWARDS = (LCS, "rouge_1/f_score", "rouge_2/f_score", "bleu")


@dataclasses.dataclass(frozen=True)
class RewardConfig(Settings):
    reward_function: str = setting(
        LCS, f"One of {', '.join(BUILT_IN_REWARDS)}, or your own package.module:function."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_users and not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", self.reward_function):
            raise InputError(
                f"--reward_function={self.reward_function} is neither one of"
                f" {', '.join(BUILT_IN_REWARDS)} nor like package.module:function."
            )

    @property
    def is_users(self) -> bool:
        return self.reward_function not in BUILT_IN_REWARDS


@dataclasses.dataclass(frozen=True)
class SamplingConfig(Settings):
    scheduled_sampling: bool = setting(False, "Sometimes feed the model its own last word.")
    sampling_probability: float = sampling_probability_setting()
    fixed_sampling_probability: bool = setting(False, "Keep that chance constant.")
    decay_function: str = setting(
        "linear", "How it rises otherwise.", choices=("linear", "exponential", "inv_sigmoid")
    )
    hard_argmax: bool = setting(True, "Feed chosen words, not a differentiable soft choice.")
    greedy_scheduled_sampling: bool = setting(False, "Choose the likeliest words, not a sample.")
    E2EBackProp: bool = setting(False, "Feed a mixture of --k words.")
    alpha: float = setting(1.0, "A soft choice's sharpness is this times the step.", above=0)
    scheduled_sampling_final_dist: bool = setting(True, "Choose among copied words too.")


@dataclasses.dataclass(frozen=True)
class SelfCriticConfig(Settings):
    self_critic: bool = setting(True, "Subtract the greedy summary's reward.")
    use_intermediate_rewards: bool = setting(False, "Credit each word with its own gain alone.")
    use_discounted_rewards: bool = setting(
        False, "Credit it with later gains too, discounted by --gamma and normalised."
    )


@dataclasses.dataclass(frozen=True)
class ActorConfig(Settings):
    ac_training: bool = setting(False, "Train by actor-critic instead of maximum likelihood.")
    candidates: int = setting(12, "Likeliest words that a sample chooses among.", at_least=2)
    critic_warmup_batches: int = setting(
        150, "Batches that a new critic learns from before the actor moves.", at_least=0
    )


@dataclasses.dataclass(frozen=True)
class MixConfig(Settings):
    mle_weight: float = setting(
        0.1, "Weight of the MLE and coverage losses beside RL, while --eta is unset.", at_least=0
    )
    eta: float = setting(
        -1.0, "RL's share of the loss rises by this per step; -1 is unset.", at_least=-1, at_most=1
    )
    fixed_eta: bool = setting(False, "That share is --eta itself.")


@dataclasses.dataclass(frozen=True)
class TargetCorpus(Settings):
    partial_data_path: str = setting("", "TransferRL's small target corpus, beside --data_path.")


@dataclasses.dataclass(frozen=True)
class TransferConfig(Settings):
    target: TargetCorpus = TargetCorpus()
    zeta: float = setting(
        0.0, "With --fixed_zeta, the target corpus's share of the RL loss.", at_least=0, at_most=1
    )
    fixed_zeta: bool = setting(False, "Use --zeta instead of a rising share.")
    zeta_clipping: float = setting(0.5, "The most that the share rises to.", above=0, at_most=1)
    rl_start_step: int = setting(0, "The step from which it rises.", at_least=0)


@dataclasses.dataclass(frozen=True)
class ObjectiveConfig(Settings):
    rl_training: bool = setting(False, "Train by policy gradient: self-critic, or --ac_training.")
    k: int = setting(1, "RL's samples per article, and E2EBackProp's words.", at_least=1)
    reward: RewardConfig = RewardConfig()
    mix: MixConfig = MixConfig()
    sampling: SamplingConfig = SamplingConfig()
    self_critical: SelfCriticConfig = SelfCriticConfig()
    actor: ActorConfig = ActorConfig()
    transfer: TransferConfig = TransferConfig()

    @property
    def policy(self) -> str:
        """The kind of RL, if there is any."""
        return "actor-critic" if self.actor.ac_training else "self-critic" * self.rl_training

    @property
    def transfers(self) -> bool:
        return bool(self.policy and self.transfer.target.partial_data_path)

    def __str__(self) -> str:
        name, reward = self.policy or "MLE", self.reward.reward_function
        name += f" on {reward}" * (bool(self.policy) and reward != LCS)
        return (
            name + ", TransferRL" * self.transfers + ", sampled" * self.sampling.scheduled_sampling
        )
