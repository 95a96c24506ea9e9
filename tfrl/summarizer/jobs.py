"""The settings that only one start of a command is told, such as paths and devices.

A run folder does not store them. `config.py` has those that it does store.
"""

from pathlib import Path

from tfrl.critic.config import (
    CriticAddress,
    CriticConfig,
    critic_gpu_setting,
    critic_threads_setting,
)
from tfrl.errors import InputError
from tfrl.settings import Settings, setting
from tfrl.summarizer.config import EvalConfig, OutputConfig, RunConfig
from tfrl.text.config import DataOptions
from tfrl.training.devices import CPU, Placement
from tfrl.training.run_dir import RunLocation


class TrainingJob(Settings):
    """Where `tfrl train` reads and writes, what it starts from, and what runs beside it."""

    TITLE = RunLocation.TITLE

    location: RunLocation = RunLocation()
    data: DataOptions = DataOptions()
    vocab_path: str = setting(
        "", "A `vocab` file to use instead of the dataset's.", group=DataOptions.TITLE
    )
    init_from: str = setting(
        "",
        "What to fine-tune: a pretrained model, as hf://OWNER/NAME or as a folder, or a trained"
        " run's folder, whose best checkpoint is taken.",
    )
    keep_vocabulary: bool = setting(
        False,
        "On other data, keep the vocabulary of the --init_from run or the resumed run.",
        group=DataOptions.TITLE,
    )
    auto_size: bool = setting(
        False, "Size a new run's vocabulary, lengths and steps for a few minutes of training."
    )
    embedding: str = setting(
        "", "Initial embeddings: a GloVe, word2vec or fastText text file.", group=DataOptions.TITLE
    )
    critic: CriticAddress = CriticAddress()
    dqn_pretrain: bool = setting(
        False, "Train only the critic, on the frozen actor's samples.", group=CriticConfig.TITLE
    )
    dqn_pretrain_steps: int = setting(
        10_000,
        "The number of critic updates after which --dqn_pretrain ends.",
        at_least=1,
        group=CriticConfig.TITLE,
    )
    eval: bool = setting(
        False,
        "Evaluate checkpoints while training. This is on if there is no --config.",
        group=EvalConfig.TITLE,
    )
    eval_data_path: str = setting(
        "", "The data to evaluate on, if it is not --data_path.", group=EvalConfig.TITLE
    )
    placement: Placement = Placement()
    eval_gpu_num: int = setting(
        0,
        "The GPU of the eval job; -1 means the CPU. If this is not given, --gpu_num applies.",
        at_least=CPU,
        group=Placement.TITLE,
    )
    dqn_gpu_num: int = critic_gpu_setting()
    dqn_threads: int = critic_threads_setting()


class EvalJob(Settings):
    """The run that `tfrl eval` follows, its data, and when it ends."""

    TITLE = EvalConfig.TITLE

    location: RunLocation = RunLocation()
    data: DataOptions = DataOptions()
    critic: CriticAddress = CriticAddress()
    once: bool = setting(False, "Score the checkpoints that exist now, and exit.")
    rerank: bool = setting(
        False,
        "Choose the best checkpoints again, even if the data or lengths differ from those of"
        " the current ranking.",
    )
    wait_seconds: float = setting(
        60.0, "Seconds to wait for a trainer that has not started or was killed.", at_least=0
    )


class ModelChoice(Settings):
    """The trained run that a command uses, and which of its checkpoints."""

    TITLE = "Run"

    model: str = setting(
        "",
        "The run's folder; by default LOG_ROOT/EXP_NAME. `summarize`, `serve` and `export` also"
        " take a pretrained model, as hf://OWNER/NAME or as a folder.",
    )
    location: RunLocation = RunLocation()
    decode_from: str = setting(
        "eval",
        "Which checkpoint to load. The value `eval` means the best one, and `train` the latest.",
        choices=("eval", "train"),
    )

    def validate(self) -> None:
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
    def name(self) -> str:
        """The model as it was given, which may be no path."""
        return self.model or str(self.location.path)

    @property
    def prefers_best(self) -> bool:
        return self.decode_from == "eval"


class DecodeJob(Settings):
    """What `tfrl decode` summarizes, and whether a critic guides its search."""

    choice: ModelChoice = ModelChoice()
    data: DataOptions = DataOptions()
    split: str = setting("test", "The split to summarize.", choices=("train", "valid", "test"))
    all_references: bool = setting(
        False, "If a row has several references, score against the one that matches best."
    )
    decode_after: int = setting(0, "Skip this many examples at the start.", at_least=0)
    decode_name: str = setting("", "A label to put in the output folder's name.")
    guided: bool = setting(False, "Let the run's critic, or --critic_address, guide the search.")
    critic_weight: float = setting(
        1.0, "The weight of the critic's Q-values in guided search.", at_least=0, at_most=1e6
    )
    critic: CriticAddress = CriticAddress()
    outputs: OutputConfig = OutputConfig()

    def validate(self) -> None:
        if self.guided and self.outputs.in_use():
            raise InputError(
                "--guided finds one summary by beam search. Leave out --temperature, --top_p and"
                " --num_outputs."
            )
        if "/" in self.decode_name:
            raise InputError("--decode_name is part of a folder's name, so it cannot hold a slash.")


class TrainOptions(Settings):
    """All the flags of `tfrl train`, and so the keywords of `tfrl.train`."""

    job: TrainingJob = TrainingJob()
    config: RunConfig = RunConfig()


MEMORY_ADVICE = (
    "Raise --accumulate_steps, or lower --batch_size, --max_enc_steps, --max_dec_steps or, in RL,"
    " --k. If the weights themselves are too large, lower --vocab_size or --hidden_dim, or give a"
    " pretrained model --lora_rank."
)
