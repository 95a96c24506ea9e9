"""Summarize a held-out split by beam search, and score it beside the Lead baseline."""

import dataclasses
from typing import Any

from tfrl.bin.flags import Given
from tfrl.bin.tables import rouge_table
from tfrl.run.devices import start_tensorflow
from tfrl.settings import Settings, setting
from tfrl.summarizer.config import DecodingConfig, ModelChoice
from tfrl.text.config import DataOptions

FROM_RUN = tuple(DecodingConfig().flat())


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    choice: ModelChoice = ModelChoice()
    data: DataOptions = DataOptions()
    split: str = setting("test", "What to summarize.", choices=("train", "valid", "test"))
    all_references: bool = setting(False, "Score against the best of each row's references.")
    decoding: DecodingConfig = DecodingConfig()


def run(options: Options, given: Given) -> dict[str, Any]:
    start_tensorflow()
    from tfrl.summarizer.decoding import decode
    from tfrl.summarizer.runs import Run
    from tfrl.text.dataset import Dataset

    folder = Run(options.choice.path)
    chosen = folder.choose(options.choice.prefers_best)
    dataset = Dataset(options.data.data_path or folder.data_path, options.data.reading)
    config = folder.config_with(given.values).decoding
    report = decode(folder, chosen, config, dataset, options.split, options.all_references)
    print(f"{report.examples:,} {options.split} examples; {report.scoring}.")
    print(rouge_table({f"Lead ({report.lead_rule})": report.lead, "Model": report.model}))
    print(f"Summaries are in {report.output_dir}")
    return report.model | {
        "lead": report.lead | {"rule": report.lead_rule},
        "examples": report.examples,
        "step": report.step,
        "seconds_per_article": report.seconds_per_article,
        "output_dir": str(report.output_dir),
    }
