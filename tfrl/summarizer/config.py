"""The summarizer's settings, each of which is also a flag.

`RunConfig` holds all that a run folder stores: the model, decoding, training, the objective and
evaluation. Its defaults are those of `--config=small`, and its flags have the names that
pointer-generator, RLSeq2Seq and TransferRL gave them. `jobs.py` has what only one start of a
command is told, such as paths and devices.
"""

import math
import re
from typing import Any, Literal

from tfrl.critic.config import (
    CriticConfig,
    sampling_probability_setting,
)
from tfrl.errors import InputError
from tfrl.settings import Settings, seed_setting, setting

Metric = Literal["reward", "rougeL", "loss"]  # What the best checkpoint is chosen by.
LCS = "rouge_l/f_score"  # The default reward: F1 of the longest common subsequence.
ARTICLE = "{article}"  # The article's place in a prompt.
BUILT_IN_REWARDS = (LCS, "rouge_1/f_score", "rouge_2/f_score", "bleu")
KL_WEIGHT, ROUGE_DROP, GROUP_SIZE = 0.1, 1.5, 8  # Defaults that depend on other flags.


# The model, and how it decodes.


def prompt_setting() -> Any:
    """Declares a `prompt` field."""
    return setting(
        "",
        f"What a pretrained model reads, with {ARTICLE} in the article's place. A chat model gets"
        " it as the user's message. By default it is the run's, or one that suits the model.",
    )


class Architecture(Settings):
    """The settings that fix the weights' shapes, and so cannot change during a run."""

    ON_RESUME = "fixed"

    vocab_size: int = setting(
        5000,
        "Vocabulary size, including the four special tokens. 0 uses the dataset's whole"
        " vocabulary.",
        at_least=0,
    )
    hidden_dim: int = setting(128, "Hidden units of each LSTM.", at_least=1)
    enc_hidden_dim: int = setting(0, "Encoder LSTM units; 0 uses --hidden_dim.", at_least=0)
    dec_hidden_dim: int = setting(0, "Decoder LSTM units; 0 uses --hidden_dim.", at_least=0)
    emb_dim: int = setting(64, "Size of the word embeddings.", at_least=1)
    pointer_gen: bool = setting(True, "Let the model copy words from the article.")
    use_temporal_attention: bool = setting(False, "Divide attention by its sum over past steps.")
    intradecoder: bool = setting(False, "Also attend to the summary so far.")
    matrix_attention: bool = setting(False, "Use bilinear attention scores, not additive ones.")
    share_decoder_weights: bool = setting(False, "Compute the output layer from the embeddings.")
    word_features: bool = setting(False, "Give the encoder each word's case, count and position.")

    @property
    def encoder_width(self) -> int:
        return self.enc_hidden_dim or self.hidden_dim

    @property
    def decoder_width(self) -> int:
        return self.dec_hidden_dim or self.hidden_dim

    def resolved(self) -> dict[str, Any]:
        """Returns flags that are equal for equal models, however their widths were given."""
        widths = {"enc_hidden_dim": self.encoder_width, "dec_hidden_dim": self.decoder_width}
        return self.flat() | widths | {"hidden_dim": 0}


class ModelConfig(Settings):
    """The pointer-generator. A resume can switch coverage on, since its weights always exist."""

    TITLE = "Model"

    architecture: Architecture = Architecture()
    coverage: bool = setting(True, "Use coverage, which penalizes attending to a word repeatedly.")
    rand_unif_init_mag: float = setting(
        0.1, "The LSTMs' initial weights are uniform between minus and plus this value.", above=0
    )
    trunc_norm_init_std: float = setting(
        0.1, "Initial standard deviation of embeddings, state reduction and output layer.", above=0
    )


class PretrainedConfig(Settings):
    """How a pretrained model is prompted, and which of its weights are trained."""

    TITLE = "Pretrained models"
    ON_RESUME = "fixed"

    prompt: str = prompt_setting()
    lora_rank: int = setting(
        0,
        "Train only low-rank adapters (LoRA) of this rank, such as 16. 0 trains the weights"
        " themselves.",
        at_least=0,
        at_most=1024,
    )
    freeze_encoder: bool = setting(
        False, "Train only the decoder of T5 or BART, and encode each article only once."
    )

    def validate(self) -> None:
        if self.prompt and self.prompt.count(ARTICLE) != 1:
            raise InputError(
                f"--prompt must hold {ARTICLE} exactly once, as in 'summarize: {ARTICLE}'."
            )


class Lengths(Settings):
    """The maximum lengths of articles and summaries, in training and in decoding."""

    TITLE = "Lengths and decoding"

    max_enc_steps: int = setting(56, "Articles are truncated to this many tokens.", at_least=1)
    max_dec_steps: int = setting(14, "Summaries are truncated to this many tokens.", at_least=1)


class DecodingConfig(Settings):
    """The settings of beam search."""

    TITLE = Lengths.TITLE

    lengths: Lengths = Lengths()
    beam_size: int = setting(4, "Width of the beam search; 1 decodes greedily.", at_least=1)
    min_dec_steps: int = setting(
        2, "Minimum summary length in tokens; it is kept below --max_dec_steps.", at_least=0
    )
    length_penalty: float = setting(
        1.0,
        "Rank summaries by log-probability divided by length to this power. A higher value"
        " favors longer summaries.",
        at_least=0,
        at_most=10,
    )
    avoid_trigrams: bool = setting(True, "Never repeat a trigram within a summary.")
    avoid_repeats: bool = setting(
        False, "Never write a token or a pair of tokens twice in a row, unless the article does."
    )
    patient_search: bool = setting(
        False,
        "Go on searching while an unfinished summary scores better than every finished one."
        " Otherwise the search ends once --beam_size summaries have finished.",
    )

    def in_use(self) -> dict[str, Any]:
        """Returns the settings that go into stored digests.

        The first release had neither of the last two. They are left out when they are off, so that
        the digests of that release still match.
        """
        newer = "avoid_repeats", "patient_search"
        return {name: value for name, value in self.flat().items() if name not in newer or value}


def by_chunks_setting() -> Any:
    """Declares `--by_chunks`."""
    description = (
        "Cover an article that is longer than --max_enc_steps by chunks of whole sentences, and"
        " join their summaries. Otherwise it is truncated."
    )
    return setting(False, description, group=Lengths.TITLE)


class OutputConfig(Settings):
    """Sampling, and several summaries of each article. A run does not store these settings."""

    TITLE = Lengths.TITLE

    temperature: float = setting(
        0.0,
        "Sample at this temperature, instead of searching. 0 searches.",
        at_least=0,
        at_most=100,
    )
    top_p: float = setting(
        1.0,
        "Sample among the likeliest tokens that add up to this probability. It implies"
        " --temperature=1, unless that is set.",
        above=0,
        at_most=1,
    )
    num_outputs: int = setting(
        1,
        "The number of summaries of each article: samples, or the best of a beam that is at least"
        " as wide. With --reward_function, they are ranked by the reward.",
        at_least=1,
        at_most=64,
    )
    seed: int = seed_setting()

    @property
    def samples(self) -> bool:
        """Whether summaries are sampled, and not searched for."""
        return self.temperature > 0 or self.top_p < 1

    def in_use(self) -> list[dict[str, Any]]:
        """Returns what goes into stored digests, which is nothing for one searched summary."""
        return [self.flat()] if self.samples or self.num_outputs > 1 else []


# Training.


class TrainingConfig(Settings):
    """The length of a run, its batches, its regularization and its checkpoints."""

    TITLE = "Training"

    max_iter: int = setting(
        2500, "Train up to this step. Raise it to train a finished run further.", at_least=1
    )
    batch_size: int = setting(32, "Examples per step.", at_least=1)
    accumulate_steps: int = setting(
        1, "Split each batch into this many parts, for the same result in less memory.", at_least=1
    )
    precision: str = setting(
        "float32", "Precision of the large matrix products.", choices=("float32", "bfloat16")
    )
    length_buckets: int = setting(
        2,
        "Pad articles to at most this many different lengths. Each length is compiled separately.",
        at_least=1,
    )
    bucketing_cache_size: int = setting(
        100,
        "Sort this many batches' examples by length, to reduce padding. 1 turns sorting off.",
        at_least=1,
    )
    cov_loss_wt: float = setting(1.0, "Weight of the coverage loss.", at_least=0)
    dropout: float = setting(0.0, "Dropout rate.", at_least=0, at_most=0.9)
    word_dropout: float = setting(
        0.0,
        "The fraction of article words that training replaces with the unknown-word token.",
        at_least=0,
        at_most=0.9,
    )
    checkpoint_steps: int = setting(
        0,
        "Steps between checkpoints; 0 saves once a minute, or less often if saving is slow.",
        at_least=0,
    )
    early_stopping_patience: int = setting(
        0,
        "Stop after this many evaluated checkpoints without a new best. 0 never stops early.",
        at_least=0,
    )
    seed: int = seed_setting()


class OptimizerConfig(Settings):
    """The optimizer, its learning rate schedule and gradient clipping."""

    TITLE = TrainingConfig.TITLE

    optimizer: str = setting("adam", "The optimizer.", choices=("adam", "adagrad"))
    lr: float = setting(0.003, "Learning rate.", above=0)
    lr_decay: float = setting(
        0.0,
        "Lower the learning rate linearly to 0 over this final fraction of --max_iter.",
        at_least=0,
        at_most=1,
    )
    adagrad_init_acc: float = setting(0.1, "Initial value of Adagrad's accumulators.", above=0)
    max_grad_norm: float = setting(2.0, "Clip the gradients to this global norm.", above=0)
    train_size: int = setting(
        0,
        "If not 0, an epoch is this many examples, and --lr is divided by the number of"
        " finished epochs.",
        at_least=0,
    )


# The objective.


def reward_weights_setting() -> Any:
    """Declares a `reward_weights` field."""
    return setting("", "The weight of each --reward_function, in order, as in 1,0.2.", repeats=True)


class RewardConfig(Settings):
    """The reward of RL, which evaluation and decoding can report too."""

    reward_function: str = setting(
        LCS,
        f"The reward: {', '.join(BUILT_IN_REWARDS)}, or your own package.module:function. Give the"
        " flag several times to add rewards up.",
        repeats=True,
    )
    reward_weights: str = reward_weights_setting()

    def validate(self) -> None:
        for name in self.functions:
            is_function = re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", name)
            if name not in BUILT_IN_REWARDS and not is_function:
                raise InputError(
                    f"--reward_function={name} is neither one of {', '.join(BUILT_IN_REWARDS)} nor"
                    " like package.module:function."
                )
        try:
            is_valid = len(self.weights) == len(self.functions)
            is_valid = is_valid and all(map(math.isfinite, self.weights)) and any(self.weights)
        except ValueError:
            is_valid = False
        if not is_valid:
            raise InputError(
                f"--reward_weights={self.reward_weights} must have one number for each reward"
                f" ({', '.join(self.functions)}), as in 1,0.2, and not only zeros."
            )

    @property
    def functions(self) -> list[str]:
        """The distinct rewards, in order."""
        return list(dict.fromkeys(name.strip() for name in self.reward_function.split(",")))

    @property
    def weights(self) -> list[float]:
        if not self.reward_weights:
            return [1.0] * len(self.functions)
        return [float(weight) for weight in self.reward_weights.split(",")]

    @property
    def name(self) -> str:
        """The name of the whole reward. Run folders store it, so its wording must not change."""
        terms = zip(self.weights, self.functions, strict=True)
        return " + ".join(name if x == 1 else f"{x:g} × {name}" for x, name in terms)

    @property
    def is_users(self) -> bool:
        """Whether any of the rewards is the user's own function."""
        return any(name not in BUILT_IN_REWARDS for name in self.functions)

    @property
    def built_in(self) -> list[str]:
        """The built-in rewards among them, which all need a reference."""
        return [name for name in self.functions if name in BUILT_IN_REWARDS]


class SafetyConfig(Settings):
    """What keeps RL from damaging a model, whatever the reward."""

    kl_weight: float = setting(
        0.0,
        "The first weight of the penalty on the KL divergence from the starting model. With your"
        f" own reward and a trained model, a new run takes {KL_WEIGHT}. 0 turns the penalty off.",
        at_least=0,
        at_most=1e6,
    )
    kl_target: float = setting(
        1.0,
        "The penalty's weight adapts to keep the divergence below this many nats per summary. 0"
        " keeps the weight fixed. The default settings may choose a higher target, together with"
        " --max_rouge_drop. They choose neither if you give this flag.",
        at_least=0,
        at_most=1e6,
    )
    kl_ramp: bool = setting(
        False,
        "Raise the target linearly during the run, from a tenth of --kl_target, so that the"
        " checkpoints range from a small change to a large one.",
    )
    normalize_rewards: bool = setting(
        False,
        "Scale rewards by their running mean and deviation. A new run does so unless it has one"
        " built-in reward.",
    )


class MixConfig(Settings):
    """How the RL loss is mixed with the maximum-likelihood (MLE) loss."""

    mle_weight: float = setting(
        0.1, "Weight of the MLE and coverage losses beside RL, if --eta is unset.", at_least=0
    )
    eta: float = setting(
        -1.0,
        "The RL loss's weight rises by this amount per step, up to 1. With -1, --mle_weight"
        " weights the losses instead.",
        at_least=-1,
        at_most=1,
    )
    fixed_eta: bool = setting(False, "Keep the RL loss's weight constant, at --eta.")


class SamplingConfig(Settings):
    """Scheduled sampling (Bengio et al. 2015), with its soft and top-k variants."""

    TITLE = "Scheduled sampling"

    scheduled_sampling: bool = setting(False, "Sometimes feed the decoder its own previous word.")
    sampling_probability: float = sampling_probability_setting()
    fixed_sampling_probability: bool = setting(False, "Keep --sampling_probability constant.")
    decay_function: str = setting(
        "linear", "How the probability rises.", choices=("linear", "exponential", "inv_sigmoid")
    )
    hard_argmax: bool = setting(True, "Feed the chosen words, not a differentiable soft argmax.")
    greedy_scheduled_sampling: bool = setting(False, "Feed the likeliest words, not sampled ones.")
    E2EBackProp: bool = setting(False, "Feed a weighted mixture of the top --k words.")
    alpha: float = setting(
        1.0, "The soft argmax's inverse temperature is this value times the step number.", above=0
    )
    scheduled_sampling_final_dist: bool = setting(
        True, "Let scheduled sampling also feed words that are copied from the article."
    )


class SelfCriticConfig(Settings):
    """Self-critical policy gradient (Rennie et al. 2017), and how it credits each word."""

    self_critic: bool = setting(True, "Subtract the greedy summary's reward, as a baseline.")
    use_intermediate_rewards: bool = setting(False, "Credit each word with its own gain in reward.")
    use_discounted_rewards: bool = setting(
        False,
        "Credit each word with its own gain in reward plus later words' gains, discounted by"
        " --gamma and normalized.",
    )


class ActorConfig(Settings):
    """The actor's side of actor-critic training. `CriticConfig` has the critic's."""

    ac_training: bool = setting(False, "Train by actor-critic, with a Double DQN critic.")
    candidates: int = setting(12, "The actor samples among this many likeliest words.", at_least=2)
    critic_warmup_batches: int = setting(
        150,
        "Batches that a new critic learns from before the actor is updated. With your own reward or"
        " a pretrained model, a new run takes fewer.",
        at_least=0,
    )


class TargetCorpus(Settings):
    """TransferRL's second corpus. It has a class of its own because `eval` takes it too."""

    partial_data_path: str = setting("", "TransferRL's small target corpus, beside --data_path.")


class TransferConfig(Settings):
    """TransferRL (Keneshloo et al. 2019), whose RL loss is (1 − ζ) × source + ζ × target."""

    TITLE = "TransferRL"

    target: TargetCorpus = TargetCorpus()
    zeta: float = setting(
        0.0, "With --fixed_zeta, the target corpus's weight in the loss.", at_least=0, at_most=1
    )
    fixed_zeta: bool = setting(False, "Keep the target's weight at --zeta, instead of raising it.")
    zeta_clipping: float = setting(0.5, "Maximum of the target's weight.", above=0, at_most=1)
    rl_start_step: int = setting(0, "The target's weight rises from this step on.", at_least=0)
    target_mle: bool = setting(
        False,
        "Give the target corpus its weight in the MLE loss too, and not only in the RL loss. A new"
        " run turns this on if the target has reference summaries.",
    )


class ObjectiveConfig(Settings):
    """What training minimizes: MLE alone, or MLE mixed with self-critic or actor-critic RL."""

    TITLE = "Reinforcement learning"

    rl_training: bool = setting(
        False, "Train by self-critic. --ac_training overrides this flag, and does not need it."
    )
    k: int = setting(
        1,
        f"The number of summaries that RL samples per article; {GROUP_SIZE} with --group_baseline."
        " It is also the number of words that --E2EBackProp mixes.",
        at_least=1,
    )
    group_baseline: str = setting(
        "none",
        "Score an article's --k samples against each other. rloo subtracts the others' mean reward,"
        " and grpo standardizes the rewards. Both imply --rl_training.",
        choices=("none", "rloo", "grpo"),
    )
    reward: RewardConfig = RewardConfig()
    safety: SafetyConfig = SafetyConfig()
    mix: MixConfig = MixConfig()
    sampling: SamplingConfig = SamplingConfig()
    self_critical: SelfCriticConfig = SelfCriticConfig()
    actor: ActorConfig = ActorConfig()
    transfer: TransferConfig = TransferConfig()

    @property
    def rl_method(self) -> str:
        """The kind of RL: "actor-critic", "RLOO", "GRPO", "self-critic", or "" for none."""
        if self.actor.ac_training:
            return "actor-critic"
        if self.has_groups:
            return self.group_baseline.upper()
        return "self-critic" if self.rl_training else ""

    @property
    def has_groups(self) -> bool:
        """Whether an article's samples are scored against each other."""
        return self.group_baseline != "none"

    @property
    def has_kl_penalty(self) -> bool:
        return bool(self.rl_method and self.safety.kl_weight)

    @property
    def transfers(self) -> bool:
        """Whether TransferRL is on, so that each step also takes a batch of the target corpus."""
        return bool(self.rl_method and self.transfer.target.partial_data_path)

    def __str__(self) -> str:
        """Returns the objective's name. Run folders store it, so its wording must not change."""
        name = self.rl_method or "MLE"
        if self.rl_method and self.reward.name != LCS:
            name += f" on {self.reward.name}"
        if self.transfers:
            name += ", TransferRL"
        return f"{name}, sampled" if self.sampling.scheduled_sampling else name


# Evaluation, and the whole run.


class EvalConfig(Settings):
    """How the eval job scores checkpoints, and chooses the best."""

    TITLE = "Evaluation"

    rouge_based_eval: bool = setting(False, "Choose the best checkpoint by ROUGE-L, not by loss.")
    reward_based_eval: bool = setting(False, "Choose the best checkpoint by reward, not by loss.")
    eval_examples: int = setting(
        2000, "Score checkpoints on at most this many validation examples; 0 uses all.", at_least=0
    )
    max_rouge_drop: float = setting(
        0.0,
        "In RL, rank a checkpoint last if its ROUGE-L is more than this many points below the"
        f" starting model's. 0 sets no limit. With your own reward, the default settings"
        f" choose {ROUGE_DROP}; raise it to accept more change.",
        at_least=0,
        at_most=100,
    )

    @property
    def metric(self) -> Metric:
        """The metric that ranks checkpoints. Reward and ROUGE-L are those of decoded summaries."""
        if self.reward_based_eval:
            return "reward"
        return "rougeL" if self.rouge_based_eval else "loss"


class RunConfig(Settings):
    """All the settings that a run folder stores."""

    model: ModelConfig = ModelConfig()
    pretrained: PretrainedConfig = PretrainedConfig()
    decoding: DecodingConfig = DecodingConfig()
    training: TrainingConfig = TrainingConfig()
    optimization: OptimizerConfig = OptimizerConfig()
    objective: ObjectiveConfig = ObjectiveConfig()
    critic: CriticConfig = CriticConfig()
    evaluation: EvalConfig = EvalConfig()

    @property
    def objective_name(self) -> str:
        """The stored name of what is trained. Only checkpoints that share it are compared."""
        return f"{self.objective} with coverage" if self.model.coverage else str(self.objective)

    @property
    def zeta_horizon(self) -> float:
        """The step at which TransferRL's unclipped ζ would be 1: where η is, or else the last."""
        mix = self.objective.mix
        return 1 / mix.eta if mix.eta > 0 and not mix.fixed_eta else self.training.max_iter
