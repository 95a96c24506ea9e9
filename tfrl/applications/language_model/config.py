"""The language model's settings, under the names that vintersnow/rnn-language-model gives them."""

import dataclasses

from tfrl.errors import InputError
from tfrl.files.reading import FileOptions
from tfrl.settings import Settings, seed_setting, setting
from tfrl.training.solo import RunKind

COMMAND = "language-model"


@dataclasses.dataclass(frozen=True)
class Tokens(Settings):
    tokenizer: str = setting(
        "words",
        "Split off punctuation, or only split at white space, which --vocab_path implies.",
        choices=("words", "whitespace"),
    )
    lowercase: bool = setting(False, "Lower-case the text.")


@dataclasses.dataclass(frozen=True)
class Preparation(Settings):
    vocab_size: int = setting(10_000, "Most words, with 4 special ones; 0 is no limit.", at_least=0)
    min_count: int = setting(2, "A new vocabulary leaves out rarer words.", at_least=1)
    test_fraction: float = setting(
        0.1, "Without a test file, hold out this last share of the lines.", above=0, at_most=0.5
    )
    valid_fraction: float = setting(
        0.05,
        "Without a validation file, hold out this share of the rest.",
        above=0,
        at_most=0.5,
    )


@dataclasses.dataclass(frozen=True)
class Architecture(Settings):
    embed_size: int = setting(256, "Width of the word embeddings.", at_least=1)
    hidden_size: int = setting(256, "Width of each GRU.", at_least=1)
    num_layers: int = setting(1, "How many GRUs are stacked.", at_least=1)
    tie_weights: bool = setting(True, "The output layer uses the embeddings as its kernel.")

    def check(self) -> None:
        """Only once a recipe or a run has filled in what the command line leaves out."""
        if self.tie_weights and self.embed_size != self.hidden_size:
            raise InputError(
                "--tie_weights needs --embed_size and --hidden_size to be equal. Make them so, or"
                " give --notie_weights."
            )


@dataclasses.dataclass(frozen=True)
class Training(Settings):
    num_iters: int = setting(2800, "The run's final step.", at_least=1)
    batch_size: int = setting(64, "Sentences per step.", at_least=1)
    dropout: float = setting(0.4, "Of embeddings and each GRU's output.", at_least=0, at_most=0.95)
    opt: str = setting("adam", "The optimizer.", choices=("adam", "adagrad"))
    init_lr: float = setting(0.004, "The first learning rate.", above=0)
    decay_rate: float = setting(0.5, "The rate's factor at each decay.", above=0, at_most=1)
    lr_decay_step: int = setting(700, "Steps between decays.", at_least=1)
    weight_decay: float = setting(0.1, "Weights shrink by this times the rate.", at_least=0)
    clip: float = setting(2.0, "Clip the gradient's norm to this.", above=0)
    summary_steps: int = setting(100, "Steps between rows of metrics.", at_least=1)
    ckpt_steps: int = setting(200, "Steps between validations, each of which saves.", at_least=1)

    def rate(self, step: int) -> float:
        return self.init_lr * self.decay_rate ** (step // self.lr_decay_step)


@dataclasses.dataclass(frozen=True)
class RunConfig(Settings):
    data_path: str = setting(
        "", "Text with a sentence per line: a file, a glob, or a folder of train, valid and test."
    )
    files: FileOptions = FileOptions()
    tokens: Tokens = Tokens()
    preparation: Preparation = Preparation()
    max_dec_steps: int = setting(
        100, "Most tokens that the model reads or writes in one passage.", at_least=1
    )
    architecture: Architecture = Architecture()
    training: Training = Training()
    seed: int = seed_setting()


RUN_KIND = RunKind(
    COMMAND,
    fixed=(*Tokens().flat(), *Preparation().flat(), *Architecture().flat(), "opt", "seed"),
    length_flag="num_iters",
    outputs=("vocab",),
)


@dataclasses.dataclass(frozen=True)
class Sampling(Settings):
    prompt: str = setting("", "The words that each generated sentence starts with.")
    samples: int = setting(5, "How many sentences to generate.", at_least=1, at_most=10_000)
    temperature: float = setting(1.0, "Lower is tamer, and 0 is greedy.", at_least=0)
    top_k: int = setting(0, "Draw among this many likeliest words; 0 is all.", at_least=0)
