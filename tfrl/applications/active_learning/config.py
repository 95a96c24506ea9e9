"""The settings of `tfrl active-learning`."""

from tfrl.errors import InputError
from tfrl.files.reading import FileOptions
from tfrl.settings import Settings, seed_setting, setting
from tfrl.training.run_dir import RunKind

RUN_KIND = RunKind(
    "active-learning",
    length_flag="episode_train",
    path_flags=("data_path", "target_path", "embedding"),
    outputs=("vocab", "queries.json", "tagger.crfsuite"),
    implied_flags={"use_stakes": False},
)


class EpisodeConfig(Settings):
    """How many labels an episode may buy."""

    TITLE = "Episodes"
    ON_RESUME = "fixed"

    budget: int = setting(
        20,
        "How many sequences or tokens an episode may label, including the initial ones.",
        at_least=2,
    )
    cost: str = setting("sequences", "What the budget counts.", choices=("sequences", "tokens"))
    init: int = setting(5, "How many random sequences are labelled first.", at_least=1)


class ModelConfig(Settings):
    """The kind and the sizes of a `SelectionQNetwork`."""

    TITLE = "Model"
    ON_RESUME = "fixed"

    network: str = setting(
        "trellis_cnn", "The Q-network.", choices=("trellis_cnn", "trellis_rnn", "parameter_rnn")
    )
    hidden_size: int = setting(128, "Width of each branch of the network.", at_least=1)
    emb_dim: int = setting(32, "Width of the word embeddings.", at_least=1)
    max_length: int = setting(48, "The network reads this many tokens of a sequence.", at_least=1)
    use_budget: bool = setting(True, "Show the network what fraction of the budget is left.")
    use_length: bool = setting(
        True, "Show the network a candidate's length, and its number of new words."
    )
    use_stakes: bool = setting(
        True, "Show the network how many of the pool's expected errors are on a candidate's words."
    )
    branch_weight: float = setting(
        0.02,
        "The scale of the network's other inputs, relative to those of --use_length and"
        " --use_stakes.",
        above=0,
    )


class TrainingConfig(Settings):
    """The schedule and the loss of Q-learning."""

    TITLE = "Training"

    scheme: str = setting(
        "asynchronous",
        "How the Q-function is learned.",
        choices=("asynchronous", "per_horizon", "rehearsal"),
        on_resume="fixed",
    )
    episode_train: int = setting(
        60, "Train up to this episode. --scheme=rehearsal always has one episode.", at_least=1
    )
    workers: int = setting(5, "Asynchronous workers, each with its own episodes.", at_least=1)
    practice_episodes: int = setting(
        20,
        "Rehearsal's practice episodes per query. It plays 50% more for every ten sequences that"
        " are labelled.",
        at_least=1,
    )
    explore: float = setting(
        0.3, "Probability of querying the least confident sequence.", at_least=0, at_most=1
    )
    gamma: float = setting(0.5, "The discount factor.", at_least=0, at_most=1)
    lr: float = setting(0.001, "Adam's learning rate.", above=0)
    reward_scale: float = setting(30.0, "A reward is the change in accuracy times this.", above=0)
    replay_size: int = setting(200, "Transitions in each replay buffer.", at_least=1)
    batch_size: int = setting(10, "Transitions per update.", at_least=1)
    update_every: int = setting(1, "Queries between a worker's updates.", at_least=1)
    target_every: int = setting(20, "Updates between copies to the target network.", at_least=1)
    next_candidates: int = setting(8, "Candidates that a TD target maximizes over.", at_least=1)
    reweight: str = setting(
        "none", "Weigh rewards towards a target set.", choices=("none", "frequency", "ngrams")
    )
    validations: int = setting(6, "How many times the policy is validated and saved.", at_least=1)
    episode_valid: int = setting(4, "Episodes per validation.", at_least=1)


class ActiveLearningConfig(Settings):
    """Everything that a run of active learning stores."""

    data_path: str = setting("", "Labelled columns: a file, a glob or a folder.", on_resume="free")
    target_path: str = setting(
        "", "The unlabelled sequences that --reweight favors. The default is the deployment pool."
    )
    pool_format: str = setting(
        "columns",
        "Whether unlabelled files have a token or a sequence per line.",
        choices=("columns", "lines"),
    )
    embedding: str = setting(
        "", "Word vectors to start from, as GloVe or word2vec text.", on_resume="fixed"
    )
    files: FileOptions = FileOptions()
    share_size: int = setting(
        400,
        "The number of sequences for training. Deployment gets the same number.",
        at_least=8,
        on_resume="fixed",
    )
    episode: EpisodeConfig = EpisodeConfig()
    model: ModelConfig = ModelConfig()
    training: TrainingConfig = TrainingConfig()
    episode_test: int = setting(10, "Deployment episodes per method.", at_least=1, on_resume="free")
    seed: int = seed_setting("fixed")

    def check(self) -> None:
        """Refuses settings that cannot train together. Call it once they are all resolved."""
        episode, scheme = self.episode, self.training.scheme
        if not self.data_path:
            raise InputError("--data_path is required.")
        if episode.budget <= episode.init:
            raise InputError(
                f"--init={episode.init} uses the whole --budget, so no query is left. Raise"
                " --budget."
            )
        if episode.cost == "tokens" and scheme != "asynchronous":
            raise InputError(f"--scheme={scheme} counts queries, so it needs --cost=sequences.")
        if scheme == "rehearsal" and episode.budget < episode.init + 3:
            raise InputError("Rehearsal starts at the third query. Raise --budget.")
        if self.target_path and self.training.reweight == "none":
            raise InputError("--target_path needs --reweight=frequency or --reweight=ngrams.")
