"""Active learning's settings."""

import dataclasses

from tfrl.errors import InputError
from tfrl.files.reading import FileOptions
from tfrl.settings import Settings, seed_setting, setting
from tfrl.training.solo import RunKind

COMMAND = "active-learning"


@dataclasses.dataclass(frozen=True)
class Budget(Settings):
    budget: int = setting(20, "What an episode may spend, with the initial labels.", at_least=2)
    cost: str = setting("sequences", "What the budget counts.", choices=("sequences", "tokens"))
    init: int = setting(5, "Sequences that are labelled at random first.", at_least=1)


@dataclasses.dataclass(frozen=True)
class Architecture(Settings):
    network: str = setting(
        "trellis_cnn", "The Q-network.", choices=("trellis_cnn", "trellis_rnn", "parameter_rnn")
    )
    hidden_size: int = setting(128, "Width of each branch.", at_least=1)
    emb_dim: int = setting(32, "Width of the word embeddings.", at_least=1)
    max_length: int = setting(48, "The network reads this many tokens; the tagger all.", at_least=1)
    use_budget: bool = setting(True, "The network sees what share of the budget is left.")
    use_length: bool = setting(True, "It sees a candidate's length and its count of new words.")
    branch_weight: float = setting(0.02, "Scales the branches beside those counts.", above=0)


@dataclasses.dataclass(frozen=True)
class Training(Settings):
    scheme: str = setting(
        "asynchronous", "How Q is learnt.", choices=("asynchronous", "per_horizon", "rehearsal")
    )
    episode_train: int = setting(60, "The run's final episode; rehearsal has one.", at_least=1)
    workers: int = setting(5, "Asynchronous learners, each with its own episodes.", at_least=1)
    practice_episodes: int = setting(
        20, "Rehearsals per query; more follow with labels.", at_least=1
    )
    explore: float = setting(0.3, "How often the least confident is taken.", at_least=0, at_most=1)
    gamma: float = setting(0.5, "The discount.", at_least=0, at_most=1)
    lr: float = setting(0.001, "Adam's rate.", above=0)
    reward_scale: float = setting(30.0, "Multiplies a change in accuracy.", above=0)
    replay_size: int = setting(200, "Transitions in each replay.", at_least=1)
    batch_size: int = setting(10, "Transitions per update.", at_least=1)
    update_every: int = setting(1, "Queries between a worker's gradients.", at_least=1)
    target_every: int = setting(20, "Updates between copies to the target network.", at_least=1)
    next_candidates: int = setting(8, "How many of them a target's maximum is over.", at_least=1)
    reweight: str = setting(
        "none", "Weigh rewards towards a target set.", choices=("none", "frequency", "ngrams")
    )
    validations: int = setting(6, "How often the policy is validated and saved.", at_least=1)
    episode_valid: int = setting(4, "Episodes in a validation.", at_least=1)


@dataclasses.dataclass(frozen=True)
class RunConfig(Settings):
    data_path: str = setting("", "Labelled columns: a file, a glob, or a folder.")
    target_path: str = setting("", "Unlabelled sequences for --reweight; else the deployment pool.")
    pool_format: str = setting(
        "columns",
        "Of unlabelled files: a token or a sequence per line.",
        choices=("columns", "lines"),
    )
    embedding: str = setting("", "Word vectors to start from, as GloVe or word2vec text.")
    files: FileOptions = FileOptions()
    share_size: int = setting(400, "Sequences for training, and for deployment.", at_least=8)
    spending: Budget = Budget()
    architecture: Architecture = Architecture()
    training: Training = Training()
    episode_test: int = setting(10, "Deployment episodes of each method.", at_least=1)
    seed: int = seed_setting()

    def check(self) -> None:
        """Only once a recipe or a run has filled in what the command line leaves out."""
        spending, scheme = self.spending, self.training.scheme
        if not self.data_path:
            raise InputError("--data_path is required.")
        if spending.budget <= spending.init:
            raise InputError(f"--init={spending.init} spends all of --budget. Raise the budget.")
        if spending.cost == "tokens" and scheme != "asynchronous":
            raise InputError(f"--scheme={scheme} counts queries, so it needs --cost=sequences.")
        if scheme == "rehearsal" and spending.budget < spending.init + 3:
            raise InputError("Rehearsal starts at the third query. Raise --budget.")
        if self.target_path and self.training.reweight == "none":
            raise InputError("--target_path needs --reweight=frequency or --reweight=ngrams.")


RUN_KIND = RunKind(
    COMMAND,
    fixed=(*Budget().flat(), *Architecture().flat(), "scheme", "share_size", "embedding", "seed"),
    length_flag="episode_train",
    test_flags=("episode_test",),
    outputs=("vocab", "queries.json", "tagger.crfsuite"),
)
