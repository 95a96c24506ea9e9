"""Settings for reading, splitting and scoring text."""

from tfrl.errors import InputError
from tfrl.files.reading import FileOptions
from tfrl.settings import Settings, seed_setting, setting


class CorpusOptions(Settings):
    """How a corpus's files are decoded, and which of their columns are read."""

    TITLE = FileOptions.TITLE
    ON_RESUME = "free"  # A run stores its `column_flags` with the path of its data.

    files: FileOptions = FileOptions()
    article_field: str = setting("", "The column of the articles. By default it is detected.")
    abstract_field: str = setting("", "The column of the summaries. By default it is detected.")
    abstract_lists: str = setting(
        "auto",
        "Whether a list in the summaries' column holds one summary's sentences or alternative"
        " summaries. auto decides by the column's name.",
        choices=("auto", "sentences", "alternatives"),
    )
    prompts_only: bool = setting(
        False, "Read no reference summaries. Only RL with your own reward can train on such data."
    )

    def validate(self) -> None:
        if self.prompts_only and self.abstract_field:
            raise InputError("--prompts_only reads no --abstract_field. Give one of them.")

    def column_flags(self) -> dict[str, str]:
        """Returns the flags that override the detection of the articles and the summaries."""
        flags, usual = self.flat(), CorpusOptions().flat()
        names = "article_field", "abstract_field", "abstract_lists"
        return {name: flags[name] for name in names if flags[name] != usual[name]}


class DataOptions(Settings):
    """Where a command finds its corpus, and how it reads it."""

    TITLE = "Data"

    data_path: str = setting(
        "",
        "A prepared dataset, a folder of train, valid and test files, or a glob. The default is the"
        " run's own data.",
        on_resume="free",
    )
    reading: CorpusOptions = CorpusOptions()


class PrepareConfig(Settings):
    """How `tfrl prepare` reads a corpus and divides it into splits."""

    TITLE = "Splits"

    reading: CorpusOptions = CorpusOptions()
    abstract_file: str = setting(
        "", "A file with one summary for each line of --input.", group=FileOptions.TITLE
    )
    url_lists: str = setting("", "The folder of URL lists that assign .story files to splits.")
    group_field: str = setting("", "Rows with the same value in this column stay in one split.")
    valid_fraction: float = setting(
        0.05,
        "The fraction of rows held out for validation, if the input has no such split.",
        at_least=0,
    )
    test_fraction: float = setting(
        0.05,
        "The fraction of rows held out for testing, if the input has no such split.",
        at_least=0,
    )
    seed: int = seed_setting()

    def validate(self) -> None:
        if self.valid_fraction + self.test_fraction >= 1:
            raise InputError("--valid_fraction and --test_fraction must add up to less than 1.")


class RougeConfig(Settings):
    """How ROUGE splits texts into words, and compares them."""

    stem: bool = setting(True, "Compare words by their Porter stems.")
    tokenizer: str = setting(
        "auto",
        "How texts are split: perl keeps only a-z and 0-9, and auto chooses it for English.",
        choices=("auto", "perl", "unicode"),
    )
