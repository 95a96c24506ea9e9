"""The settings of `tfrl recursive-learner`."""

from tfrl.errors import InputError
from tfrl.files.reading import FileOptions
from tfrl.settings import Settings, seed_setting, setting
from tfrl.training.run_dir import RunKind

RUN_KIND = RunKind(
    "recursive-learner",
    length_flag="max_episodes",
    path_flags=("data_path",),
    implied_flags={"translate_last": False, "translator_gain": 1.0},
)
MAX_TERMS = 200


class ProblemConfig(Settings):
    """Which arithmetic problems the learner trains on."""

    TITLE = "Problems"
    ON_RESUME = "fixed"

    nlang: int = setting(
        1, "The number of languages: 1 for numerals alone, or 4 to 7.", at_least=1, at_most=7
    )
    maxterms: int = setting(
        5, "Train on expressions of 2 to this many terms.", at_least=2, at_most=MAX_TERMS
    )
    expressions: int = setting(
        1000, "Generate at most this many expressions of each length.", at_least=10
    )

    def validate(self) -> None:
        if self.nlang in (2, 3):
            raise InputError(
                f"--nlang={self.nlang} has too few pairs to hold out. Give 1, or 4 to 7."
            )


class ModelConfig(Settings):
    """The sizes of a `RecursiveLearner`."""

    TITLE = "Model"
    ON_RESUME = "fixed"

    reducers: int = setting(3, "How many modules turn three tokens into one.", at_least=1)
    translators: int = setting(
        0,
        "The number of learned translators, which are modules that change every token.",
        at_least=0,
    )
    hidden_size: int = setting(32, "Width of each direction of the controller's GRU.", at_least=1)
    translate_last: bool = setting(
        True,
        "With translators and several languages, hide the answer's language until one token is"
        " left, and learn only from episodes that then translate it.",
    )
    translator_gain: float = setting(5.0, "A translator's kernel is multiplied by this.", above=0)


class TrainingConfig(Settings):
    """The curriculum, and how the modules and the controller are optimized."""

    TITLE = "Training"

    max_episodes: int = setting(300_000, "Train up to this many episodes in all.", at_least=1)
    curr_every: int = setting(50_000, "Allow one more term after this many episodes.", at_least=1)
    module_episodes: int = setting(256, "Episodes per update of the modules.", at_least=1)
    module_updates: int = setting(4, "Module updates per PPO round of the controller.", at_least=1)
    module_lr: float = setting(0.003, "Learning rate of the modules and the baseline.", above=0)
    lr: float = setting(0.001, "Learning rate of the controller and its critic.", above=0)
    gamma: float = setting(0.99, "The discount factor.", at_least=0, at_most=1)
    gae_lambda: float = setting(0.95, "λ of the advantage estimate (GAE).", at_least=0, at_most=1)
    clip: float = setting(0.1, "PPO's clipping range ε.", above=0)
    epochs: int = setting(1, "PPO's passes over the steps of a round.", at_least=1)
    minibatch: int = setting(256, "Steps per PPO update.", at_least=1)
    entropy_weight: float = setting(0.01, "Weight of the policy's entropy bonus.", at_least=0)
    critic_l2: float = setting(0.001, "Weight of the critic's L2 penalty.", at_least=0)
    step_cost: float = setting(
        0.01, "The penalty for every step, except for stopping with one token left.", at_least=0
    )
    valid_every: int = setting(20_480, "Validate and save after this many episodes.", at_least=1)


class RecursiveLearnerConfig(Settings):
    """Everything that a run of the recursive learner stores."""

    data_path: str = setting(
        "", "Files of lines like 8+8*5-8=0. If unset, expressions are generated.", on_resume="free"
    )
    files: FileOptions = FileOptions()
    problems: ProblemConfig = ProblemConfig()
    test_terms: int = setting(
        10, "Generate tests of up to this length.", at_least=2, at_most=MAX_TERMS, on_resume="free"
    )
    model: ModelConfig = ModelConfig()
    training: TrainingConfig = TrainingConfig()
    seed: int = seed_setting("fixed")
