"""Settings for reading, splitting and scoring text."""

import dataclasses

from tfrl.errors import InputError
from tfrl.files.reading import FileOptions
from tfrl.settings import Settings, seed_setting, setting


@dataclasses.dataclass(frozen=True)
class CorpusOptions(Settings):
    files: FileOptions = FileOptions()
    article_field: str = setting("", "The column of the articles, if its name is not plain.")
    abstract_field: str = setting("", "The column of the summaries, if its name is not plain.")
    abstract_lists: str = setting(
        "auto",
        "What a list in that column holds; auto goes by the column's name.",
        choices=("auto", "sentences", "alternatives"),
    )


@dataclasses.dataclass(frozen=True)
class DataOptions(Settings):
    data_path: str = setting(
        "", "A dataset, a folder of train, valid and test files, or a glob; by default the run's."
    )
    reading: CorpusOptions = CorpusOptions()


@dataclasses.dataclass(frozen=True)
class PrepareConfig(Settings):
    reading: CorpusOptions = CorpusOptions()
    abstract_file: str = setting(
        "", "A summary for each line of --input, if its name is not plain."
    )
    url_lists: str = setting("", "The folder of URL lists that split .story files.")
    group_field: str = setting("", "Rows that agree in this column stay in one split.")
    valid_fraction: float = setting(
        0.05, "Share held out for validation, if the input has no such split.", at_least=0
    )
    test_fraction: float = setting(
        0.05, "Share held out for testing, if the input has no such split.", at_least=0
    )
    seed: int = seed_setting()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.valid_fraction + self.test_fraction >= 1:
            raise InputError("--valid_fraction and --test_fraction must add up to less than 1.")


@dataclasses.dataclass(frozen=True)
class RougeConfig(Settings):
    stem: bool = setting(True, "Compare words by their Porter stems.")
    tokenizer: str = setting(
        "auto",
        "Perl ROUGE's tokens keep only a-z and 0-9; auto takes them for English.",
        choices=("auto", "perl", "unicode"),
    )
