"""The settings of `tfrl text-games`."""

from tfrl.errors import InputError
from tfrl.files.reading import FileOptions
from tfrl.settings import Settings, seed_setting, setting
from tfrl.training.run_dir import RunKind

RUN_KIND = RunKind(
    "text-games",
    length_flag="epochs",
    path_flags=("games_dir", "embedding"),
    outputs=("vocab", "plays.json", "transcripts.txt"),
)


class GenerationConfig(Settings):
    """The games that a run without --games_dir generates."""

    TITLE = "Games"
    ON_RESUME = "fixed"

    train_games: int = setting(40, "How many games to generate for training.", at_least=1)
    valid_games: int = setting(
        10,
        "How many games to generate for validation. Their foods differ from the training games'.",
        at_least=1,
    )
    test_games: int = setting(
        20,
        "How many games to generate for the test. Their foods differ from both other splits'.",
        at_least=1,
    )
    rooms: int = setting(1, "The number of rooms in a generated game: 1, 6, 9 or 12.")
    ingredients: int = setting(
        2, "The maximum number of ingredients in a game's recipe.", at_least=1, at_most=5
    )

    def validate(self) -> None:
        if self.rooms not in (1, 6, 9, 12):
            raise InputError(f"--rooms must be 1, 6, 9 or 12, but is {self.rooms}.")


class EnvConfig(Settings):
    """What the agent is told, and how long it may play."""

    TITLE = "Games"

    hcp: int = setting(
        0,
        "The handicap. From 1 the agent is told the room and inventory, from 4 the recipe, and at"
        " 5 the admissible commands.",
        at_least=0,
        at_most=5,
        on_resume="fixed",
    )
    max_steps: int = setting(50, "End an episode after this many game commands.", at_least=1)


class ModelConfig(Settings):
    """The sizes of a `TextGameNetwork`."""

    TITLE = "Model"
    ON_RESUME = "fixed"

    emb_dim: int = setting(100, "Width of the word embeddings.", at_least=1)
    text_size: int = setting(16, "Width of each direction of a text's GRU.", at_least=1)
    hidden_size: int = setting(256, "Width of the GRU that runs across decisions.", at_least=1)


class TrainingConfig(Settings):
    """The schedule and the loss of advantage actor-critic."""

    TITLE = "Training"

    epochs: int = setting(15, "Train up to this many passes over the games.", at_least=1)
    batch_size: int = setting(4, "How many games are played side by side.", at_least=1)
    update_every: int = setting(20, "Update after this many decisions.", at_least=1)
    gamma: float = setting(0.9, "The discount factor.", at_least=0, at_most=1)
    lr: float = setting(0.002, "Adam's learning rate.", above=0)
    value_weight: float = setting(0.5, "Weight of the value loss.", at_least=0)
    entropy_weight: float = setting(0.1, "Weight of the entropy per candidate.", at_least=0)
    max_grad_norm: float = setting(40.0, "Clip the gradient's norm to this.", above=0)
    validations: int = setting(5, "How many times the agent is validated and saved.", at_least=1)


class TextGamesConfig(Settings):
    """Everything that a run of the text-game agent stores."""

    games_dir: str = setting(
        "", "A folder of .z8 and .json files. If unset, games are generated.", on_resume="free"
    )
    generation: GenerationConfig = GenerationConfig()
    env: EnvConfig = EnvConfig()
    model: ModelConfig = ModelConfig()
    embedding: str = setting(
        "", "Word vectors to start from, as GloVe or word2vec text.", on_resume="fixed"
    )
    files: FileOptions = FileOptions()
    training: TrainingConfig = TrainingConfig()
    plays: int = setting(3, "Episodes per validation or test game.", at_least=1, on_resume="free")
    seed: int = seed_setting("fixed")
