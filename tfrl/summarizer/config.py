"""The summarizer's settings. The defaults are those of `--config=small`."""

import dataclasses
from pathlib import Path

from tfrl.critic.config import CriticAddress, CriticConfig
from tfrl.run.folder import RunLocation
from tfrl.settings import Settings, seed_setting, setting
from tfrl.text.config import DataOptions


@dataclasses.dataclass(frozen=True)
class Architecture(Settings):
    """What fixes the weights' shapes, and so cannot change during a run."""

    vocab_size: int = setting(
        5000, "Words, the four special ones included; 0 takes all.", at_least=0
    )
    hidden_dim: int = setting(128, "Width of each LSTM.", at_least=1)
    emb_dim: int = setting(64, "Width of a word's embedding.", at_least=1)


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
    max_enc_steps: int = setting(56, "Articles are cut to this many tokens.", at_least=1)
    max_dec_steps: int = setting(14, "Summaries are cut to this many tokens.", at_least=1)


@dataclasses.dataclass(frozen=True)
class DecodingConfig(Settings):
    lengths: Lengths = Lengths()
    beam_size: int = setting(4, "Hypotheses kept per article; 1 is greedy.", at_least=1)
    min_dec_steps: int = setting(
        2, "Fewest tokens in a summary; kept below max_dec_steps.", at_least=0
    )
    avoid_trigrams: bool = setting(True, "Never write the same three tokens twice.")


@dataclasses.dataclass(frozen=True)
class OptimizerConfig(Settings):
    optimizer: str = setting("adam", "Update rule.", choices=("adam", "adagrad"))
    lr: float = setting(0.003, "Learning rate.", above=0)
    adagrad_init_acc: float = setting(0.1, "Adagrad's starting accumulator.", above=0)
    max_grad_norm: float = setting(2.0, "Gradients are clipped to this global norm.", above=0)


@dataclasses.dataclass(frozen=True)
class ActorConfig(Settings):
    ac_training: bool = setting(False, "Train by actor-critic instead of maximum likelihood.")
    candidates: int = setting(12, "Likeliest words that a sample chooses among.", at_least=2)
    mle_weight: float = setting(
        0.1, "Weight of the MLE and coverage losses in actor-critic training.", at_least=0
    )
    critic_warmup_batches: int = setting(
        150, "Batches that a new critic learns from before the actor moves.", at_least=0
    )


@dataclasses.dataclass(frozen=True)
class TrainingConfig(Settings):
    max_iter: int = setting(2500, "The run's final step.", at_least=1)
    batch_size: int = setting(32, "Examples per step.", at_least=1)
    length_buckets: int = setting(
        2, "Most article widths that batches are padded to; each compiles once.", at_least=1
    )
    cov_loss_wt: float = setting(1.0, "Weight of the coverage loss.", at_least=0)
    checkpoint_steps: int = setting(
        0, "Steps between checkpoints; 0 saves once a minute.", at_least=0
    )
    seed: int = seed_setting()


@dataclasses.dataclass(frozen=True)
class EvalConfig(Settings):
    rouge_based_eval: bool = setting(False, "Keep the best by greedy ROUGE-L instead of by loss.")
    eval_examples: int = setting(
        2000, "Most validation examples that a checkpoint is scored on; 0 takes all.", at_least=0
    )


@dataclasses.dataclass(frozen=True)
class RunConfig(Settings):
    """Everything that a run folder remembers."""

    model: ModelConfig = ModelConfig()
    decoding: DecodingConfig = DecodingConfig()
    training: TrainingConfig = TrainingConfig()
    updates: OptimizerConfig = OptimizerConfig()
    actor: ActorConfig = ActorConfig()
    critic: CriticConfig = CriticConfig()
    evaluation: EvalConfig = EvalConfig()

    @property
    def objective(self) -> str:
        name = "actor-critic" if self.actor.ac_training else "MLE"
        return f"{name} with coverage" if self.model.coverage else name


@dataclasses.dataclass(frozen=True)
class TrainingJob(Settings):
    """What one start of `train` is told, and the run folder does not remember."""

    location: RunLocation = RunLocation()
    data: DataOptions = DataOptions()
    vocab_path: str = setting("", "A `vocab` file to use instead of the dataset's.")
    init_from: str = setting("", "A run whose model this one starts from, at step zero.")
    critic: CriticAddress = CriticAddress()
    eval: bool = setting(False, "Run the eval job beside training.")
    eval_data_path: str = setting("", "That job's data, if it is not --data_path.")


@dataclasses.dataclass(frozen=True)
class EvalJob(Settings):
    location: RunLocation = RunLocation()
    data: DataOptions = DataOptions()
    once: bool = setting(False, "Score the checkpoints that are there now, and exit.")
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

    @property
    def path(self) -> Path:
        return Path(self.model) if self.model else self.location.path

    @property
    def prefers_best(self) -> bool:
        return self.decode_from == "eval"
