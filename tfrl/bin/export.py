"""Write a summarizer or an agent's policy as a SavedModel, or a summarizer for `transformers`.

A summarizer takes raw strings, and a policy takes its environment's observations.

Each export is the next numbered folder in --output_dir, as TensorFlow Serving expects. The
pointer-generator's SavedModel needs only TensorFlow, and T5's also needs tensorflow-text. Any
pretrained model can take --format=huggingface, which merges LoRA's adapters into the weights."""

from pathlib import Path
from typing import Any

from tfrl.errors import InputError
from tfrl.flags import Given, require
from tfrl.settings import Settings, setting
from tfrl.summarizer.config import DecodingConfig, prompt_setting
from tfrl.summarizer.jobs import ModelChoice
from tfrl.training.devices import start_tensorflow

EXAMPLE = """tfrl export --model=runs/mine --output_dir=serving/mine
tfrl export --model=runs/t5 --output_dir=models/t5 --format=huggingface"""
FROM_RUN = tuple(DecodingConfig().flat())


class Options(Settings):
    choice: ModelChoice = ModelChoice()
    output_dir: str = setting("", "The folder that holds the model's numbered versions.")
    format: str = setting("savedmodel", "What to write.", choices=("savedmodel", "huggingface"))
    prompt: str = prompt_setting()
    decoding: DecodingConfig = DecodingConfig()


def run(options: Options, given: Given) -> dict[str, Any]:
    require(output_dir=options.output_dir)
    start_tensorflow()
    if (options.choice.path / "best").is_dir():  # Only agents and applications have this folder.
        return _export_policy(options, given)
    from tfrl.summarizer.export import export_for_transformers, export_saved_model
    from tfrl.summarizer.loading import load_model

    model = load_model(options.choice.name, given.values, options.choice.prefers_best)
    if options.format == "huggingface":
        version = export_for_transformers(model, Path(options.output_dir))
        print(f"Wrote {version}, for `from_pretrained`. Its tfrl.json has the prompt to use.")
    else:
        version = export_saved_model(model, Path(options.output_dir))
        print(
            f"Wrote {version}. serving_default takes `articles`, and gives `summaries`, `scores`,"
            " `truncated` and `summary_truncated`."
        )
    return {"output_dir": str(version), "version": int(version.name)}


def _export_policy(options: Options, given: Given) -> dict[str, Any]:
    from tfrl.agents.export import export_policy

    for name, value in given.values.items():
        if name not in ("model", "log_root", "exp_name", "output_dir") and value != "savedmodel":
            raise InputError(f"--{name}={value} is for summarizers. Leave it out.")
    version, inputs = export_policy(options.choice.path, Path(options.output_dir))
    print(f"Wrote {version}. serving_default takes `{'`, `'.join(inputs)}`, and gives `actions`.")
    return {"output_dir": str(version), "version": int(version.name), "inputs": inputs}
