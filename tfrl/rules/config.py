"""The rule learner's settings, and the `settings.json` in which a run stores them.

Names and defaults are the original Neural-LP's.
"""

from pathlib import Path
from typing import Any

import msgspec

from tfrl.errors import InputError
from tfrl.files.documents import Format
from tfrl.files.reading import FileOptions
from tfrl.interop.neural_lp import OutputFlags
from tfrl.settings import Settings, setting

PATH_FLAGS = ("datadir", "valid_negatives", "test_negatives")
# The likelihood loss sees only the right answer's score, so it cannot train these.
CONTRASTIVE_FLAGS = ("constants", "answer_prior", "learn_sharpness", "avoid_start")


class TripleOptions(Settings):
    """How to read a table of triples."""

    TITLE = FileOptions.TITLE
    ON_RESUME = "free"  # The fingerprint of the triples guards what is read.
    files: FileOptions = FileOptions()
    head_field: str = setting("", "The heads' column, by name or by number from 1.")
    relation_field: str = setting("", "The relations' column.")
    tail_field: str = setting("", "The tails' column.")
    header: str = setting(
        "auto", "Whether tables have a header row.", choices=("auto", "yes", "no")
    )


class DataConfig(Settings):
    """Where the graph is, and how it is split."""

    TITLE = "Graph"

    datadir: str = setting(
        "", "A folder or archive of splits, or one table or RDF file.", on_resume="free"
    )
    triples: TripleOptions = TripleOptions()
    relations: str = setting(
        "",
        "Learn rules for only these relations, separated by commas. The rules' bodies can"
        " still use every relation.",
    )
    valid_fraction: float = setting(
        0.1,
        "The fraction of triples held out for validation, if there is no such file.",
        above=0,
        at_most=0.4,
    )
    test_fraction: float = setting(
        0.1,
        "The fraction of triples held out for testing, if there is no such file.",
        above=0,
        at_most=0.4,
    )
    valid_negatives: str = setting(
        "",
        "A file of false triples. Confidences are then fitted to tell the validation triples from"
        " these.",
        on_resume="free",
    )
    test_negatives: str = setting(
        "",
        "Another file of false triples. The run reports how well its confidences tell the test"
        " triples from these.",
        on_resume="free",
    )
    query_is_language: bool = setting(False, "Queries are lists of words, as in WikiMovies.")
    no_extra_facts: bool = setting(
        False, "Let rules follow only the facts, and never the training triples."
    )
    max_degree: int = setting(
        0, "Follow a sample of this many edges out of any entity; 0 follows all.", at_least=0
    )
    seed: int = setting(33, "Seed of every random choice.", at_least=0, at_most=2**31 - 1)


class ScoreConfig(Settings):
    """How attention becomes scores. With --no_train, a trained model can use other values."""

    no_norm: bool = setting(
        False, "Do not normalize the entities' scores after each step of a path."
    )
    thr: float = setting(
        1e-20,
        "The lower bound on scores and normalizers, which prevents log 0 and division by 0.",
        at_least=1e-30,
        at_most=1,
    )
    irreflexive: bool = setting(False, "An entity is never the answer to its own question.")
    avoid_start: bool = setting(
        False, "A path never returns to the entity that its question is about."
    )


class ModelConfig(Settings):
    """The network's architecture and sizes."""

    TITLE = "Model"
    ON_RESUME = "fixed"
    architecture: str = setting("neural_lp", "The model.", choices=("neural_lp", "drum"))
    rank: int = setting(3, "DRUM's number of components.", at_least=1)
    num_step: int = setting(
        3, "The maximum number of relations in a rule's body, plus one.", at_least=2, at_most=12
    )
    num_layer: int = setting(1, "LSTM layers.", at_least=1)
    rnn_state_size: int = setting(128, "LSTM width.", at_least=1)
    query_embed_size: int = setting(128, "Width of a relation's embedding.", at_least=1)
    vocab_embed_size: int = setting(128, "Width of a word's embedding.", at_least=1)
    type_check: bool = setting(False, "Limit each relation's rules to --domain_size relations.")
    domain_size: int = setting(
        128,
        "With --type_check, how many different relations may appear in one relation's rules. They"
        " come from stats/domains.txt, or else are those that share the most entities.",
        at_least=1,
    )
    constants: bool = setting(
        False, "Also use rules that name entities, like `citizen_of(X, usa) <- born_in(X, boston)`."
    )
    answer_prior: bool = setting(
        False, "Multiply an answer's score by a learned factor that depends on its relations."
    )
    learn_sharpness: bool = setting(False, "Learn a factor on --sharpness for each query.")
    scores: ScoreConfig = ScoreConfig()

    @property
    def hops(self) -> int:
        return self.num_step - 1

    @property
    def is_drum(self) -> bool:
        return self.architecture == "drum"

    @property
    def components(self) -> int:
        return self.rank if self.is_drum else 1


class TrainingConfig(Settings):
    """The loss, the optimizer and the length of training."""

    TITLE = "Training"

    batch_size: int = setting(64, "Triples per step, each asked in both directions.", at_least=1)
    max_epoch: int = setting(10, "The last epoch.", at_least=0)
    min_epoch: int = setting(
        5, "From this epoch on, stop when the validation scores no longer improve.", at_least=0
    )
    learning_rate: float = setting(0.001, "Adam's learning rate.", above=0, at_most=10)
    learning_rate_decay: float = setting(
        1.0, "Multiply the learning rate by this after each epoch.", above=0, at_most=1
    )
    dropout: float = setting(
        0.0,
        "The fraction of reached entities that training drops at random.",
        at_least=0,
        at_most=0.99,
    )
    loss: str = setting(
        "likelihood",
        "The loss. likelihood is the original's, and contrastive trains the right answer to"
        " outscore wrong ones.",
        choices=("likelihood", "contrastive"),
    )
    sharpness: float = setting(
        1.0, "The contrastive loss raises scores to this power.", above=0, at_most=100
    )
    resplit: bool = setting(
        False, "Divide the triples into facts and training questions again for each epoch."
    )
    epoch_triples: int = setting(
        0, "Train on a sample of this many triples in each epoch; 0 takes all.", at_least=0
    )
    eval_triples: int = setting(
        0,
        "After each epoch, rank a fixed sample of this many triples of each split; 0 takes all."
        " The final results always use the whole test set.",
        at_least=0,
    )
    no_link_percent: float = setting(
        0.0,
        "With --resplit, this applies to triples whose two entities are also linked by another"
        " triple. Such a triple is kept out of the training questions with this probability.",
        at_least=0,
        at_most=1,
    )
    step_memory: int = setting(
        1024,
        "The memory for one batch's paths, in MiB. Batches that may need more are split.",
        at_least=1,
    )
    print_per_batch: int = setting(
        3, "How many times per epoch the running loss is logged.", at_least=1, on_resume="free"
    )


class RankingConfig(Settings):
    """How ranks are reported."""

    TITLE = "Ranking"
    ON_RESUME = "free"
    top_k: int = setting(
        10, "The 'in top' metric counts answers of this rank or better.", at_least=1
    )
    accuracy: bool = setting(False, "Report how often the top-ranked answer is right.")
    adv_rank: bool = setting(False, "Rank an answer last among the entities that tie with it.")
    rand_break: bool = setting(False, "Rank an answer at random among its ties.")

    def validate(self) -> None:
        if self.accuracy and self.top_k != 1:
            raise InputError("--accuracy needs --top_k=1.")
        if self.adv_rank and self.rand_break:
            raise InputError("--adv_rank and --rand_break exclude each other. Give one.")


class RuleConfig(Settings):
    """All the settings that a run stores."""

    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    training: TrainingConfig = TrainingConfig()
    ranking: RankingConfig = RankingConfig()

    def validate(self) -> None:
        flags = self.flat()
        for first, second in (
            ("resplit", "no_extra_facts"),
            ("query_is_language", "resplit"),
            ("query_is_language", "type_check"),
            ("query_is_language", "relations"),
            ("query_is_language", "constants"),
            ("query_is_language", "answer_prior"),
            ("query_is_language", "valid_negatives"),
            ("query_is_language", "test_negatives"),
        ):
            if flags[first] and flags[second]:
                raise InputError(f"--{first} and --{second} exclude each other. Give one.")
        for name in CONTRASTIVE_FLAGS:
            if flags[name] and self.training.loss != "contrastive":
                raise InputError(f"--{name} needs --loss=contrastive. Give both, or neither.")


class JobConfig(Settings):
    """What one start of the command does. A run does not store these."""

    TITLE = "Stages and outputs"

    time_budget: float = setting(
        300.0, "With --config=auto, the seconds that the whole command should take.", above=0
    )
    from_model_ckpt: str = setting(
        "",
        "Start from a checkpoint, like RUN/ckpt/model-7. Give a run's folder to start from"
        " its best checkpoint.",
    )
    no_train: bool = setting(False, "Only evaluate, and write the outputs.")
    no_rules: bool = setting(False, "Write no rules.")
    rule_thr: float = setting(
        0.01, "List only chain rules with at least this share of all chain rules' weight.", above=0
    )
    outputs: OutputFlags = OutputFlags()
    raw: bool = setting(False, "Report ranks without filtering other known answers.")


class AnswerConfig(Settings):
    """Which answers and proofs `ask` lists."""

    TITLE = "Answers"

    top_k: int = setting(
        10,
        "The number of answers per question. 0 lists every answer, and is the default with --all."
        " With --audit, it is the number of facts, by default 100.",
        at_least=0,
    )
    min_confidence: float = setting(
        0.0,
        "List only answers with at least this confidence. With --all, the default is 0.5.",
        at_least=0,
        at_most=1,
    )
    known: bool = setting(
        True, "Also list answers that are already in the graph. With --all, this is off by default."
    )
    max_proofs: int = setting(3, "Rules and paths shown per answer; 0 shows all.", at_least=0)


class AnswerSources(Settings):
    """What replaces the graph, the rules or the names of a trained run when it answers."""

    TITLE = "A rule model's graph, rules and labels"

    graph: str = setting("", "Apply the rules to this graph instead of the run's own.")
    rules: str = setting(
        "", "Answer by the rules of this file: an edited rules.csv, or a rule file of AnyBURL's."
    )
    labels: str = setting("", "A table of ids and their labels, which are shown in their place.")
    triples: TripleOptions = TripleOptions()


class StoredSettings(msgspec.Struct):
    """The content of a run's `settings.json`."""

    flags: dict[str, Any]


SETTINGS_FORMAT = Format("tfrl rule run", 1, StoredSettings)


def read_flags(run: Path) -> dict[str, Any]:
    """Returns the flags that a run stores, or nothing if it has no settings."""
    file = run / "settings.json"
    return SETTINGS_FORMAT.read(file).flags if file.is_file() else {}
