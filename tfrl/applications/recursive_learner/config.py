"""The recursive learner's settings."""

import dataclasses

from tfrl.errors import InputError
from tfrl.files.reading import FileOptions
from tfrl.settings import Settings, seed_setting, setting
from tfrl.training.solo import RunKind

COMMAND = "recursive-learner"
MOST_TERMS = 200


@dataclasses.dataclass(frozen=True)
class Task(Settings):
    nlang: int = setting(1, "Languages: 1 is numerals alone, else 4 to 7.", at_least=1, at_most=7)
    maxterms: int = setting(5, "Train on 2 to this many terms.", at_least=2, at_most=MOST_TERMS)
    expressions: int = setting(1000, "Most that are generated of each length.", at_least=10)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nlang in (2, 3):
            raise InputError(
                f"--nlang={self.nlang} has too few pairs to hold out. Give 1, or 4 to 7."
            )


@dataclasses.dataclass(frozen=True)
class Architecture(Settings):
    reducers: int = setting(3, "Modules that turn three tokens into one.", at_least=1)
    translators: int = setting(0, "Modules that change every token, beside identity.", at_least=0)
    hidden_size: int = setting(32, "Width of each direction of the controller's GRU.", at_least=1)


@dataclasses.dataclass(frozen=True)
class Training(Settings):
    max_episodes: int = setting(300_000, "The run's final episode.", at_least=1)
    curr_every: int = setting(50_000, "Episodes after which one more term is allowed.", at_least=1)
    module_episodes: int = setting(256, "Episodes per update of the modules.", at_least=1)
    module_updates: int = setting(4, "Such updates per PPO round of the controller.", at_least=1)
    module_lr: float = setting(0.003, "The modules' and the GRU baseline's rate.", above=0)
    lr: float = setting(0.001, "The controller's and its critic's rate.", above=0)
    gamma: float = setting(0.99, "The discount.", at_least=0, at_most=1)
    gae_lambda: float = setting(0.95, "λ of the advantages.", at_least=0, at_most=1)
    clip: float = setting(0.1, "PPO's ε.", above=0)
    epochs: int = setting(1, "PPO's passes over a round's steps.", at_least=1)
    minibatch: int = setting(256, "Steps per PPO update.", at_least=1)
    entropy_weight: float = setting(0.01, "Of the whole choice's exact entropy.", at_least=0)
    critic_l2: float = setting(0.001, "The penalty on the critic's squared weights.", at_least=0)
    step_cost: float = setting(0.01, "Of each step but a successful stop.", at_least=0)
    valid_every: int = setting(20_480, "Episodes between validations, which save.", at_least=1)


@dataclasses.dataclass(frozen=True)
class RunConfig(Settings):
    data_path: str = setting("", "Files of lines like 8+8*5-8=0, instead of generated ones.")
    files: FileOptions = FileOptions()
    task: Task = Task()
    test_terms: int = setting(10, "Generate tests up to this long.", at_least=2, at_most=MOST_TERMS)
    architecture: Architecture = Architecture()
    training: Training = Training()
    seed: int = seed_setting()


RUN_KIND = RunKind(
    COMMAND,
    fixed=(*Task().flat(), *Architecture().flat(), "seed"),
    length_flag="max_episodes",
    test_flags=("test_terms",),
)
