"""What one start of a command is told, and the run folder does not remember."""

import dataclasses
from pathlib import Path

from tfrl.critic.config import CriticAddress, critic_gpu_setting
from tfrl.errors import InputError
from tfrl.run.config import Placement
from tfrl.run.folder import RunLocation
from tfrl.settings import Settings, setting
from tfrl.text.config import DataOptions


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
