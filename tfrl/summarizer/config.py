"""The summarizer's settings. The defaults are those of `--config=small`."""

import dataclasses
from typing import Any

from tfrl.critic.config import CriticConfig
from tfrl.settings import Settings, seed_setting, setting
from tfrl.summarizer.objectives.config import ObjectiveConfig


@dataclasses.dataclass(frozen=True)
class Architecture(Settings):
    """What fixes the weights' shapes, and so cannot change during a run."""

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
    updates: OptimizerConfig = OptimizerConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    critic: CriticConfig = CriticConfig()
    evaluation: EvalConfig = EvalConfig()

    @property
    def aim(self) -> str:
        """Checkpoints with different aims are not ranked against each other."""
        return str(self.objective) + " with coverage" * self.model.coverage
