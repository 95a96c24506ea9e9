"""The objectives' settings. Names are RLSeq2Seq's and TransferRL's.

The summarizer's settings. The defaults are those of `--config=small`.

What one start of a command is told, and the run folder does not remember.
"""

import dataclasses
import re
from pathlib import Path
from typing import Any

from tfrl.critic.config import (
    CriticAddress,
    CriticConfig,
    critic_gpu_setting,
    sampling_probability_setting,
)
from tfrl.errors import InputError
from tfrl.settings import Settings, seed_setting, setting
from tfrl.text.config import DataOptions
from tfrl.training.devices import Placement
from tfrl.training.run_dir import RunLocation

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
    def rl_method(self) -> str:
        """The kind of RL, if there is any."""
        return "actor-critic" if self.actor.ac_training else "self-critic" * self.rl_training

    @property
    def transfers(self) -> bool:
        return bool(self.rl_method and self.transfer.target.partial_data_path)

    def __str__(self) -> str:
        name, reward = self.rl_method or "MLE", self.reward.reward_function
        name += f" on {reward}" * (bool(self.rl_method) and reward != LCS)
        return (
            name + ", TransferRL" * self.transfers + ", sampled" * self.sampling.scheduled_sampling
        )


@dataclasses.dataclass(frozen=True)
class Architecture(Settings):
    """What fixes the weights' shapes, and so cannot change during a run."""

    ON_RESUME = "fixed"

    vocab_size: int = setting(
        5000, "Words, the four special ones included; 0 takes all.", at_least=0
    )
    hidden_dim: int = setting(128, "Width of each LSTM.", at_least=1)
    enc_hidden_dim: int = setting(0, "The encoder's width; 0 takes --hidden_dim.", at_least=0)
    dec_hidden_dim: int = setting(0, "The decoder's width; 0 takes --hidden_dim.", at_least=0)
    emb_dim: int = setting(64, "Width of a word's embedding.", at_least=1)
    pointer_gen: bool = setting(True, "Copy words from the article.")
    use_temporal_attention: bool = setting(False, "Divide attention by its sum over past steps.")
    intradecoder: bool = setting(False, "Also attend to the summary so far.")
    matrix_attention: bool = setting(False, "Score attention bilinearly, not additively.")
    share_decoder_weights: bool = setting(False, "Form the output layer from the embeddings.")
    word_features: bool = setting(False, "Tell the encoder each word's case, count and place.")

    @property
    def encoder_width(self) -> int:
        return self.enc_hidden_dim or self.hidden_dim

    @property
    def decoder_width(self) -> int:
        return self.dec_hidden_dim or self.hidden_dim

    def resolved(self) -> dict[str, Any]:
        """The same for the same model, however its widths were given."""
        widths = {"enc_hidden_dim": self.encoder_width, "dec_hidden_dim": self.decoder_width}
        return self.flat() | widths | {"hidden_dim": 0}


@dataclasses.dataclass(frozen=True)
class ModelConfig(Settings):
    architecture: Architecture = Architecture()
    coverage: bool = setting(True, "Attend with coverage, and add the coverage loss.")
    rand_unif_init_mag: float = setting(0.1, "LSTM kernels start uniform within this.", above=0)
    trunc_norm_init_std: float = setting(
        0.1, "Starting deviation of embeddings, state reduction and output layer.", above=0
    )


@dataclasses.dataclass(frozen=True)
class Lengths(Settings):
    max_enc_steps: int = setting(56, "Articles are truncated to this many tokens.", at_least=1)
    max_dec_steps: int = setting(14, "Summaries are truncated to this many tokens.", at_least=1)


@dataclasses.dataclass(frozen=True)
class DecodingConfig(Settings):
    lengths: Lengths = Lengths()
    beam_size: int = setting(4, "Hypotheses kept per article; 1 is greedy.", at_least=1)
    min_dec_steps: int = setting(
        2, "Fewest tokens in a summary; kept below max_dec_steps.", at_least=0
    )
    length_penalty: float = setting(
        1.0, "Summaries rank by log P over their length to this power.", at_least=0, at_most=10
    )
    avoid_trigrams: bool = setting(True, "Never write the same three tokens twice.")
    avoid_repeats: bool = setting(
        False, "Never write a token or a pair of tokens twice in a row, unless the article does."
    )

    def in_use(self) -> dict[str, Any]:
        """The settings as stored digests take them. Those of the first release lack the newest."""
        return {k: v for k, v in self.flat().items() if k != "avoid_repeats" or v}


@dataclasses.dataclass(frozen=True)
class OptimizerConfig(Settings):
    optimizer: str = setting("adam", "Update rule.", choices=("adam", "adagrad"))
    lr: float = setting(0.003, "Learning rate.", above=0)
    lr_decay: float = setting(
        0.0, "The last share of --max_iter, in which the rate falls to 0.", at_least=0, at_most=1
    )
    adagrad_init_acc: float = setting(0.1, "Adagrad's starting accumulator.", above=0)
    max_grad_norm: float = setting(2.0, "Gradients are clipped to this global norm.", above=0)
    train_size: int = setting(
        0, "Divide the rate by the number of finished epochs of this size; 0 keeps it.", at_least=0
    )


@dataclasses.dataclass(frozen=True)
class TrainingConfig(Settings):
    max_iter: int = setting(2500, "The run's final step.", at_least=1)
    batch_size: int = setting(32, "Examples per step.", at_least=1)
    accumulate_steps: int = setting(
        1, "Work through each batch in this many parts: the same result in less memory.", at_least=1
    )
    precision: str = setting(
        "float32", "Of training's large matrix products.", choices=("float32", "bfloat16")
    )
    length_buckets: int = setting(
        2, "Most article widths that batches are padded to; each compiles once.", at_least=1
    )
    bucketing_cache_size: int = setting(
        100, "Batches whose examples are sorted by length together; 1 for none.", at_least=1
    )
    cov_loss_wt: float = setting(1.0, "Weight of the coverage loss.", at_least=0)
    dropout: float = setting(0.0, "Share of units that training drops.", at_least=0, at_most=0.9)
    word_dropout: float = setting(
        0.0, "Share of an article's words that training reads as UNK.", at_least=0, at_most=0.9
    )
    checkpoint_steps: int = setting(
        0, "Steps between checkpoints; 0 saves once a minute.", at_least=0
    )
    early_stopping_patience: int = setting(
        0, "Stop once the eval job has scored this many checkpoints after its best.", at_least=0
    )
    seed: int = seed_setting()


@dataclasses.dataclass(frozen=True)
class EvalConfig(Settings):
    rouge_based_eval: bool = setting(False, "Keep the best by greedy ROUGE-L instead of by loss.")
    reward_based_eval: bool = setting(False, "Keep the best by greedy summaries' reward instead.")
    eval_examples: int = setting(
        2000, "Most validation examples that a checkpoint is scored on; 0 takes all.", at_least=0
    )

    @property
    def metric(self) -> str:
        return "reward" if self.reward_based_eval else "rougeL" if self.rouge_based_eval else "loss"


@dataclasses.dataclass(frozen=True)
class RunConfig(Settings):
    """Everything that a run folder remembers."""

    model: ModelConfig = ModelConfig()
    decoding: DecodingConfig = DecodingConfig()
    training: TrainingConfig = TrainingConfig()
    optimization: OptimizerConfig = OptimizerConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    critic: CriticConfig = CriticConfig()
    evaluation: EvalConfig = EvalConfig()

    @property
    def objective_name(self) -> str:
        """Checkpoints with different aims are not ranked against each other."""
        return str(self.objective) + " with coverage" * self.model.coverage

    @property
    def zeta_horizon(self) -> float:
        """The step at which TransferRL's unclipped ζ would be 1: where η is, or else the last."""
        mix = self.objective.mix
        return 1 / mix.eta if mix.eta > 0 and not mix.fixed_eta else self.training.max_iter


@dataclasses.dataclass(frozen=True)
class TrainingJob(Settings):
    location: RunLocation = RunLocation()
    data: DataOptions = DataOptions()
    vocab_path: str = setting("", "A `vocab` file to use instead of the dataset's.")
    init_from: str = setting("", "A run whose model this one starts from, at step zero.")
    keep_vocabulary: bool = setting(
        False, "Keep that run's words, or a resumed one's, on other data."
    )
    auto_size: bool = setting(
        False, "Size a new run's vocabulary, lengths and steps to its corpus."
    )
    embedding: str = setting("", "GloVe, word2vec or fastText text to start a new model from.")
    critic: CriticAddress = CriticAddress()
    dqn_pretrain: bool = setting(False, "Train only the critic, on the frozen actor's samples.")
    dqn_pretrain_steps: int = setting(10_000, "The critic's update at which that ends.", at_least=1)
    eval: bool = setting(False, "Run the eval job beside training; on without --config.")
    eval_data_path: str = setting("", "That job's data, if it is not --data_path.")
    placement: Placement = Placement()
    dqn_gpu_num: int = critic_gpu_setting()


@dataclasses.dataclass(frozen=True)
class EvalJob(Settings):
    location: RunLocation = RunLocation()
    data: DataOptions = DataOptions()
    critic: CriticAddress = CriticAddress()
    once: bool = setting(False, "Score the checkpoints that are there now, and exit.")
    rerank: bool = setting(
        False, "Choose the best checkpoints anew by the given data or lengths; else only score."
    )
    wait_seconds: float = setting(
        60.0, "How long to wait for a trainer that has not started or was killed.", at_least=0
    )


@dataclasses.dataclass(frozen=True)
class ModelChoice(Settings):
    model: str = setting("", "A run folder; by default LOG_ROOT/EXP_NAME.")
    location: RunLocation = RunLocation()
    decode_from: str = setting(
        "eval",
        "Take the eval job's best checkpoint if there is one, or training's latest.",
        choices=("eval", "train"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        is_named = self.location.exp_name not in ("", RunLocation().exp_name)
        if self.model and is_named and Path(self.model).resolve() != self.location.path.resolve():
            raise InputError(
                f"--model={self.model} and --exp_name={self.location.exp_name} name different runs."
                " Give one of them."
            )

    @property
    def path(self) -> Path:
        return Path(self.model) if self.model else self.location.path

    @property
    def prefers_best(self) -> bool:
        return self.decode_from == "eval"


@dataclasses.dataclass(frozen=True)
class DecodeJob(Settings):
    choice: ModelChoice = ModelChoice()
    data: DataOptions = DataOptions()
    split: str = setting("test", "What to summarize.", choices=("train", "valid", "test"))
    all_references: bool = setting(False, "Score against the best of each row's references.")
    decode_after: int = setting(0, "Skip this many examples.", at_least=0)
    decode_name: str = setting("", "A label in the output folder's name.")
    guided: bool = setting(False, "Let the run's critic, or --critic_address, guide the search.")
    critic_weight: float = setting(
        1.0, "β: the search ranks by log P + β Q.", at_least=0, at_most=1e6
    )
    critic: CriticAddress = CriticAddress()

    def __post_init__(self) -> None:
        super().__post_init__()
        if "/" in self.decode_name:
            raise InputError("--decode_name is part of a folder's name, so it cannot hold a slash.")
