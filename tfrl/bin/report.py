"""Show any run as one HTML page that needs nothing else.

For a summarizer, it first runs `decode` with the run's own settings, unless that has been done."""

from pathlib import Path
from typing import Any

from tfrl.critic.config import CriticAddress
from tfrl.errors import InputError
from tfrl.files.writing import write_text
from tfrl.flags import Given
from tfrl.settings import Settings, setting
from tfrl.summarizer.config import RewardConfig
from tfrl.summarizer.jobs import DecodeJob, ModelChoice
from tfrl.text.config import DataOptions
from tfrl.training.devices import gpu_setting, start_tensorflow

COMMON_FLAGS = "model output examples split json data_path reward_function critic_address"


class Options(Settings):
    choice: ModelChoice = ModelChoice()
    output: str = setting("", "The page to write; by default report.html in the run's folder.")
    examples: int = setting(10, "How many summaries or proofs to show.", at_least=1, at_most=200)
    labels: str = setting("", "For a rule model, a table of ids and the labels to show for them.")
    env: str = setting("", "For an agent, its environment's id, if that names a module of yours.")
    data: DataOptions = DataOptions()
    split: str = setting(
        "test", "The split that a summarizer is scored on.", choices=("train", "valid", "test")
    )
    critic: CriticAddress = CriticAddress()
    reward: RewardConfig = RewardConfig()
    gpu_num: int = gpu_setting()


def run(options: Options, given: Given) -> dict[str, Any]:
    folder = options.choice.path
    output = Path(options.output) if options.output else folder / "report.html"
    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError("--output must end in .html.")
    has_rules = (folder / "option.txt").exists()  # Only the rule learner has this file.
    if options.labels and not has_rules:
        raise InputError(f"--labels is for runs of `tfrl neural-lp`, and {folder} is none.")
    if has_rules:
        from tfrl.report.rules import rules_page

        page = rules_page(folder, options.examples, options.labels)
    elif (folder / "best").is_dir():  # Only agents and applications have this folder.
        start_tensorflow()  # It only reads an agent's checkpoint.
        from tfrl.report.page import training_page

        page = training_page(folder, options.env)
    else:
        start_tensorflow(options.gpu_num)
        from tfrl.report.summarizer import summarizer_page

        job = DecodeJob(options.choice, options.data, options.split, critic=options.critic)
        rewards = {k: x for k, x in given.values.items() if k in options.reward.flat()}
        page = summarizer_page(job, options.examples, rewards)
    write_text(output, page)
    print(f"Wrote {output}")
    return {"output": str(output)}
