"""Turns the flags of `neural-lp` or `tfrl.train_rules` into a training run."""

import datetime
import logging
import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfrl.errors import InputError
from tfrl.files.reading import is_collection
from tfrl.flags import Given, require
from tfrl.rules.config import JobConfig, RuleConfig
from tfrl.settings import Settings, setting
from tfrl.training.run_dir import is_same_value

if TYPE_CHECKING:
    from tfrl.rules.ranking import RuleResults
    from tfrl.rules.run import RuleRun

_log = logging.getLogger(__name__)

AUTO = "auto"
MEMORY_ADVICE = "Lower --batch_size or --num_step, or set --max_degree."


class TrainingOptions(Settings):
    """Every flag of a training run."""

    exps_dir: str = setting("runs", "The folder that holds runs.")
    log_root: str = setting("", "Another name for --exps_dir.")
    exp_name: str = setting(
        "", "The name of this run's folder, inside --exps_dir. The default is the date and time."
    )
    gpu: str = setting(
        "", "The GPU's number, or -1 for the CPU. The default is the first GPU, if there is one."
    )
    config: RuleConfig = RuleConfig()
    job: JobConfig = JobConfig()

    def validate(self) -> None:
        if not re.fullmatch(r"|-1|[0-9]+(,[0-9]+)*|(GPU|MIG)-\S+", self.gpu):
            raise InputError(f"--gpu is {self.gpu!r}. Give a GPU's number, or -1 for the CPU.")


def run_folder(given: Given) -> Path:
    """Returns the folder that the flags name, or a new one that is named after the time."""
    flags = given.values
    roots = {flags[name] for name in ("exps_dir", "log_root") if flags.get(name)}
    if len(roots) > 1:
        raise InputError("--exps_dir and --log_root are one flag. Give one of them.")
    name = flags.get("exp_name") or datetime.datetime.now().strftime("%y-%m-%d-%H-%M-%S")
    return Path(*(roots or [flags.get("exps_dir", TrainingOptions.exps_dir)]), name)


def run_training(folder: Path, given: Given, began: float, from_python: bool) -> "RuleResults":
    """Trains, resumes or evaluates the run in `folder`. TensorFlow must be set up.

    Args:
        folder: The run's folder.
        given: The flags.
        began: When --time_budget began, by `time.monotonic`.
        from_python: Whether `tfrl.train_rules` is the caller. Then a new run on a folder or an
            archive is `auto` too, and a signal that stops training goes on to the user's program.
    """
    from tfrl.rules.auto import Search
    from tfrl.rules.run import RuleRun
    from tfrl.rules.train import train

    run, job = RuleRun(folder), JobConfig.from_flat(given.values)
    if job.outputs.get_phead and job.outputs.no_preds:
        raise InputError("--get_phead and --no_preds exclude each other. Give one.")
    run.check_writable()
    start = run.find_start(job)
    stored, values = run.resumed_flags(), run.with_absolute_paths(given.values)
    datadir = given.values.get("datadir", stored.get("datadir", ""))
    require(datadir=datadir)
    is_new, is_one_file = not (stored or job.no_train), not is_collection(Path(datadir))
    by_default = not given.recipe and not start.origin and (from_python or is_one_file)
    is_auto, search = is_new and (given.recipe == AUTO or by_default), None
    if is_auto and not (stored := _choices_of_first_epoch(run, values)):
        search = Search(start.model_flags | values, job.time_budget, began)
        config = search.first_config()
    else:
        if stored and (given.recipe == AUTO or "time_budget" in values):
            _log.warning("%s keeps its settings. To choose them anew, change --exp_name.", folder)
        elif "time_budget" in values:
            raise InputError(
                "--time_budget is for training with --config=auto. Give both, or neither."
            )
        config = run.resolve(RuleConfig, values, defaults=stored or start.model_flags)
    if job.outputs.get_vocab_embed and not config.data.query_is_language:
        raise InputError("--get_vocab_embed needs --query_is_language.")
    if given.recipe in ("", AUTO):  # A flag may override a recipe's choice, and leave others idle.
        _refuse_idle_flags(config, given, RuleConfig.from_flat(stored))
    results = train(run, config, job, start, search, passes_on_signals=from_python)
    if is_new and not (is_auto or given.recipe or start.origin):
        _suggest_auto(config, given, datadir)
    results.metrics["run_dir"] = str(folder)
    return results


def _choices_of_first_epoch(run: "RuleRun", given: dict[str, Any]) -> dict[str, Any]:
    """Returns the flags of a run that stopped within its first epoch, if the given ones agree."""
    stored = run.stored_flags() if run.unfinished.steps() else {}
    agrees = all(is_same_value(x, given[name]) for name, x in stored.items() if name in given)
    return stored if agrees else {}


def _refuse_idle_flags(config: RuleConfig, given: Given, stored: RuleConfig) -> None:
    """Refuses a new value for a flag that only another architecture or loss would read."""
    for name, switch, value in (
        ("rank", "architecture", "drum"),
        ("sharpness", "loss", "contrastive"),
    ):
        is_new = name in given.values and given.values[name] != stored.flat()[name]
        if is_new and config.flat()[switch] != value:
            raise InputError(f"--{name} needs --{switch}={value}. Give both, or neither.")


def _suggest_auto(config: RuleConfig, given: Given, datadir: str) -> None:
    flags: dict[str, Any] = {k: x for k, x in given.values.items() if k in config.data.flat()}
    flags = {"datadir": datadir} | flags | {"config": AUTO}
    command = shlex.join(f"--{name}={value}" for name, value in flags.items())
    _log.info(
        "These are the original's settings. For better rules, run: tfrl neural-lp %s", command
    )
