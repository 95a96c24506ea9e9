"""Write a summarizer as a SavedModel that needs only TensorFlow: raw strings in, summaries out.

Each export is the next numbered folder in --output_dir, as TensorFlow Serving expects."""

from pathlib import Path
from typing import Any

from tfrl.flags import Given, require
from tfrl.settings import Settings, setting
from tfrl.summarizer.config import DecodingConfig, ModelChoice
from tfrl.training.devices import start_tensorflow

EXAMPLE = "tfrl export --model=runs/mine --output_dir=serving/mine"
FROM_RUN = tuple(DecodingConfig().flat())


class Options(Settings):
    choice: ModelChoice = ModelChoice()
    output_dir: str = setting("", "The folder that holds the model's numbered versions.")
    decoding: DecodingConfig = DecodingConfig()


def run(options: Options, given: Given) -> dict[str, Any]:
    require(output_dir=options.output_dir)
    start_tensorflow()
    from tfrl.summarizer.export import export
    from tfrl.summarizer.run import SummarizerRun

    run_dir = SummarizerRun(options.choice.path)
    config = run_dir.config_with(given.values).decoding
    checkpoint = run_dir.choose(options.choice.prefers_best).checkpoint
    version = export(run_dir, checkpoint, config, Path(options.output_dir))
    print(
        f"Wrote {version}. serving_default takes `articles`, and gives `summaries`, `scores`,"
        " `truncated` and `summary_truncated`."
    )
    return {"output_dir": str(version), "version": int(version.name)}
