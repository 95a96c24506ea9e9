"""The text-game agent's settings."""

import dataclasses

from tfrl.errors import InputError
from tfrl.files.reading import FileOptions
from tfrl.settings import Settings, seed_setting, setting
from tfrl.training.solo import RunKind

COMMAND = "text-games"


@dataclasses.dataclass(frozen=True)
class Generation(Settings):
    """For a run without --games_dir."""

    train_games: int = setting(40, "How many games to generate for training.", at_least=1)
    valid_games: int = setting(10, "For validation, with other foods.", at_least=1)
    test_games: int = setting(20, "For the test, with yet others.", at_least=1)
    rooms: int = setting(1, "In a generated game: 1, 6, 9 or 12.")
    ingredients: int = setting(2, "Generated recipes have 1 to this many.", at_least=1, at_most=5)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rooms not in (1, 6, 9, 12):
            raise InputError(f"--rooms must be 1, 6, 9 or 12, but is {self.rooms}.")


@dataclasses.dataclass(frozen=True)
class Rules(Settings):
    hcp: int = setting(
        0,
        "What the game tells: from 1 the room and inventory, 4 the recipe, 5 admissible commands.",
        at_least=0,
        at_most=5,
    )
    max_steps: int = setting(50, "Game commands per episode.", at_least=1)


@dataclasses.dataclass(frozen=True)
class Architecture(Settings):
    emb_dim: int = setting(100, "Width of the word embeddings.", at_least=1)
    text_size: int = setting(16, "Width of each direction of a text's GRU.", at_least=1)
    hidden_size: int = setting(256, "Width of the GRU across decisions.", at_least=1)


@dataclasses.dataclass(frozen=True)
class Training(Settings):
    epochs: int = setting(15, "The run's final pass over the training games.", at_least=1)
    batch_size: int = setting(4, "Games that are played side by side.", at_least=1)
    update_every: int = setting(20, "Decisions between updates.", at_least=1)
    gamma: float = setting(0.9, "The discount.", at_least=0, at_most=1)
    lr: float = setting(0.002, "Adam's rate.", above=0)
    value_weight: float = setting(0.5, "Of the value's loss.", at_least=0)
    entropy_weight: float = setting(0.1, "Of the entropy per candidate.", at_least=0)
    max_grad_norm: float = setting(40.0, "Clip the gradient's norm to this.", above=0)
    validations: int = setting(5, "How often the agent is validated and saved.", at_least=1)


@dataclasses.dataclass(frozen=True)
class RunConfig(Settings):
    games_dir: str = setting("", "A folder of .z8 and .json files; if unset, games are generated.")
    generation: Generation = Generation()
    rules: Rules = Rules()
    architecture: Architecture = Architecture()
    embedding: str = setting("", "Word vectors to start from, as GloVe or word2vec text.")
    files: FileOptions = FileOptions()
    training: Training = Training()
    plays: int = setting(3, "Episodes of each validation and test game.", at_least=1)
    seed: int = seed_setting()


RUN_KIND = RunKind(
    COMMAND,
    fixed=(*Generation().flat(), *Architecture().flat(), "hcp", "embedding", "seed"),
    length_flag="epochs",
    test_flags=("plays",),
    outputs=("vocab", "plays.json", "transcripts.txt"),
)
