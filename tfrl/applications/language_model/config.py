"""The language model's settings, under the names that vintersnow/rnn-language-model gives them."""

from tfrl.errors import InputError
from tfrl.files.reading import FileOptions
from tfrl.settings import Settings, seed_setting, setting

COMMAND = "language-model"


class TokenizerConfig(Settings):
    """How a line is split into tokens."""

    TITLE = "Corpus"
    ON_RESUME = "fixed"

    tokenizer: str = setting(
        "words",
        "Whether to split off punctuation, or to split only at white space. --vocab_path implies"
        " whitespace.",
        choices=("words", "whitespace"),
    )
    lowercase: bool = setting(False, "Lower-case the text.")


class CorpusConfig(Settings):
    """How the vocabulary and the held-out splits are made."""

    TITLE = "Corpus"
    ON_RESUME = "fixed"

    vocab_size: int = setting(
        10_000, "The vocabulary's largest size, with 4 special words. 0 is no limit.", at_least=0
    )
    min_count: int = setting(2, "A new vocabulary leaves out words rarer than this.", at_least=1)
    test_fraction: float = setting(
        0.1, "Without a test file, hold out this last share of the lines.", above=0, at_most=0.5
    )
    valid_fraction: float = setting(
        0.05, "Without a validation file, hold out this share of the rest.", above=0, at_most=0.5
    )


class GRUConfig(Settings):
    """The sizes of the network."""

    TITLE = "Model"
    ON_RESUME = "fixed"

    embed_size: int = setting(256, "The width of the word embeddings.", at_least=1)
    hidden_size: int = setting(256, "Units in each GRU.", at_least=1)
    num_layers: int = setting(1, "How many GRUs are stacked.", at_least=1)
    tie_weights: bool = setting(True, "Use the embeddings as the output layer's kernel.")

    def check(self) -> None:
        """Refuses settings that conflict. Call it once a recipe or a run has supplied its own."""
        if self.tie_weights and self.embed_size != self.hidden_size:
            raise InputError(
                "--tie_weights needs --embed_size and --hidden_size to be equal. Make them so, or"
                " give --notie_weights."
            )


class OptimizationConfig(Settings):
    """The training steps, and how often they are logged and validated."""

    TITLE = "Training"

    num_iters: int = setting(2800, "Train until this step.", at_least=1)
    batch_size: int = setting(64, "Sentences per step.", at_least=1)
    dropout: float = setting(
        0.4, "The dropout rate of the embeddings and each GRU's output.", at_least=0, at_most=0.95
    )
    opt: str = setting("adam", "The optimizer.", choices=("adam", "adagrad"), on_resume="fixed")
    init_lr: float = setting(0.004, "The initial learning rate.", above=0)
    decay_rate: float = setting(
        0.5, "Each decay multiplies the learning rate by this.", above=0, at_most=1
    )
    lr_decay_step: int = setting(700, "Steps between decays of the learning rate.", at_least=1)
    weight_decay: float = setting(
        0.1, "At each step, weights shrink by this times the learning rate.", at_least=0
    )
    clip: float = setting(2.0, "Clip the gradient's norm to this.", above=0)
    summary_steps: int = setting(100, "Steps between rows of metrics.", at_least=1)
    ckpt_steps: int = setting(200, "Steps between validations, each of which saves.", at_least=1)

    def learning_rate(self, step: int) -> float:
        """Returns the learning rate after `step` steps."""
        return self.init_lr * self.decay_rate ** (step // self.lr_decay_step)


class LanguageModelConfig(Settings):
    """Everything that a run of the language model stores."""

    data_path: str = setting(
        "",
        "Text with a sentence per line: a file, a glob, or a folder of train, valid and test.",
        on_resume="free",
    )
    files: FileOptions = FileOptions()
    tokens: TokenizerConfig = TokenizerConfig()
    corpus: CorpusConfig = CorpusConfig()
    max_dec_steps: int = setting(
        100, "The most tokens that the model reads or writes in one passage.", at_least=1
    )
    network: GRUConfig = GRUConfig()
    training: OptimizationConfig = OptimizationConfig()
    seed: int = seed_setting("fixed")


class GenerationConfig(Settings):
    """How --mode=generate samples sentences."""

    TITLE = "Generation"

    prompt: str = setting("", "The words that each generated sentence starts with.")
    samples: int = setting(5, "How many sentences to generate.", at_least=1, at_most=10_000)
    temperature: float = setting(
        1.0, "The sampling temperature. Lower favors likelier words, and 0 is greedy.", at_least=0
    )
    top_k: int = setting(0, "Sample among this many likeliest words. 0 means all.", at_least=0)
