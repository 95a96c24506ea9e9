"""Evolve programs for several tasks in one population, show them as formulas, or replay them.

Each instance is also searched task by task and at random, with as many episodes. Started again, a
run resumes."""

import dataclasses
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfrl.applications.evolution.config import COMMAND, RunConfig
from tfrl.bin.flags import flags_for_mode, shipped_recipe
from tfrl.bin.tables import aligned, mean_and_error
from tfrl.errors import InputError
from tfrl.flags import Given
from tfrl.settings import Settings, setting
from tfrl.training.devices import start_tensorflow
from tfrl.training.imports import require_extra
from tfrl.training.processes import processes_setting, stop_requests, workers
from tfrl.training.run_dir import RunLocation

if TYPE_CHECKING:
    from tfrl.applications.evolution.results import Outcome, Result

DEFAULT_RECIPE = "classic, unless --benchmark is given"
DEFAULTS = {"exp_name": COMMAND}
_MODES = {
    "train": tuple(RunConfig().flat()),
    "show": ("instances", "task", "method"),
    "replay": ("instances", "task", "method", "render", "seed", "test_episodes", "max_steps"),
}
_MEANT = {"task": "instances"}


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    mode: str = setting("train", "What to do.", choices=("train", "show", "replay"))
    location: RunLocation = RunLocation()
    config: RunConfig = RunConfig()
    env_module: str = setting("", "Your module that registers an environment of the benchmark.")
    processes: int = processes_setting()
    task: str = setting("", "Show or replay only this task's champions.")
    method: str = setting(
        "multi_task", "Whose champions.", choices=("multi_task", "single_task", "random_search")
    )
    render: bool = setting(False, "Replay in a window.")


def run(options: Options, given: Given) -> dict[str, Any]:
    require_extra("applications", "gymnasium", "ale_py", "yaml")
    overrides = flags_for_mode(given, options.mode, _MODES, options.location.path, _MEANT)
    if options.mode == "train":
        return _train(options, given)
    champions = []
    for path, result, task in _champions(options):
        figures = {"task": task.name, "instance": result.instance, "seed": result.seed}
        totals, formulas = task.returns[options.method], task.champions[options.method].formulas
        if options.mode == "replay":
            totals = _replayed(options, overrides, path, result, task)
        mean = statistics.fmean(totals)
        episodes = "one episode" if len(totals) == 1 else f"{len(totals)} episodes"
        print(f"{task.name}, seed {result.seed}: {mean:.1f} over {episodes}")
        lines = formulas if options.mode == "show" else [" ".join(f"{x:g}" for x in totals)]
        print("".join(f"  {line}\n" for line in lines), flush=True)
        champions.append(figures | {"return": mean, "episodes": totals, "formulas": formulas})
    return {"champions": champions}


def _train(options: Options, given: Given) -> dict[str, Any]:
    folder = options.location.path
    with stop_requests() as stop, workers(options.processes) as mapped:
        start_tensorflow()  # It only writes the checkpoints.
        from tfrl.applications.evolution.job import by_task, evolve
        from tfrl.training.solo import RunDir

        recipe = (
            {}
            if given.recipe or "benchmark" in given.values
            else shipped_recipe(COMMAND, "classic")
        )
        flags = (RunDir(folder).earlier_flags(COMMAND) or recipe) | given.values
        by_seed = by_task(evolve(folder, flags, options.env_module, mapped, stop))
    print(f"{folder}: champions' returns on fresh episodes, with the standard error over seeds.")
    print(_table(by_seed))
    means = {t: {k: statistics.fmean(x) for k, x in some.items()} for t, some in by_seed.items()}
    own = {task: some.pop("multi_task") for task, some in means.items()}
    return {"returns": own, "baselines": means, "by_seed": by_seed, "run_dir": str(folder)}


def _table(by_seed: Mapping[str, Mapping[str, Sequence[float]]]) -> str:
    titles = [name.replace("_", " ") for name in next(iter(by_seed.values()))]
    rows = [[t, *(mean_and_error(x, 1) for x in some.values())] for t, some in by_seed.items()]
    return aligned([["", *titles], *rows])


def _champions(options: Options) -> Iterator[tuple[Path, "Result", "Outcome"]]:
    from tfrl.applications.evolution.results import read_result, stored_paths

    found = {path: read_result(path) for path in stored_paths(options.location.path)}
    if wanted := options.config.instance_names():
        found = {path: result for path, result in found.items() if result.instance in wanted}
    if not (names := [task.name for result in found.values() for task in result.tasks]):
        raise InputError(
            f"{options.location.path} has no such champion yet. Check the path, or train."
        )
    if options.task not in ("", *names):
        raise InputError(f"--task={options.task} is none of {', '.join(dict.fromkeys(names))}.")
    for path, result in found.items():
        yield from ((path, result, t) for t in result.tasks if options.task in ("", t.name))


def _replayed(
    options: Options, overrides: dict[str, Any], path: Path, result: "Result", outcome: "Outcome"
) -> list[float]:
    """The test's own episodes, unless --seed, --test_episodes or --max_steps is given."""
    from tfrl.applications.evolution.benchmark import Entry
    from tfrl.applications.evolution.playing import returns, task_of
    from tfrl.applications.evolution.results import program_of
    from tfrl.applications.evolution.trial import test_match

    config = RunConfig.from_flat(result.settings | overrides)
    entry = Entry(outcome.name, outcome.env, outcome.head)
    task = task_of(entry, config.max_steps, options.env_module)
    program = program_of(outcome.champions[options.method], task, path)
    match = test_match(task, program, (config.seed, result.seed), config.search.test_episodes)
    return list(returns([match._replace(render=options.render)], map)[0][0].tolist())
