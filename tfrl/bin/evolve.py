"""Evolve programs for several tasks in one population, show them as formulas, or replay them.

Two baselines get the same number of episodes: evolving each task alone, and random search. The same
command resumes a run."""

import dataclasses
import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfrl.applications.evolution.config import COMMAND, EvolutionConfig
from tfrl.bin.tables import aligned, mean_and_error
from tfrl.errors import InputError
from tfrl.flags import FlagParser, Given, flags_for_mode
from tfrl.settings import Settings, setting
from tfrl.training.devices import start_tensorflow
from tfrl.training.imports import require_extra
from tfrl.training.processes import processes_setting, stop_requests, workers
from tfrl.training.run_dir import RunDir, RunLocation

if TYPE_CHECKING:
    from tfrl.applications.evolution.benchmark import TaskResult, TrialResult

COMMON_FLAGS = """
    config mode json log_root exp_name benchmark repeats task method processes seed pop_size
    num_iter
"""
DEFAULT_RECIPE = "classic, unless --benchmark is given"
DEFAULTS = {"exp_name": COMMAND}
_MODES = {
    "train": tuple(EvolutionConfig().flat()),
    "show": ("instances", "task", "method"),
    "replay": ("instances", "task", "method", "render", "seed", "test_episodes", "max_steps"),
}
_MISTAKEN_FOR = {"task": "instances"}


class Options(Settings):
    mode: str = setting(
        "train",
        "Whether to evolve programs or to look at the champions.",
        choices=("train", "show", "replay"),
    )
    location: RunLocation = RunLocation()
    config: EvolutionConfig = EvolutionConfig()
    env_module: str = setting("", "Your module that registers an environment of the benchmark.")
    processes: int = processes_setting()
    task: str = setting("", "Show or replay only this task's champions.")
    method: str = setting(
        "multi_task",
        "Show or replay the champions of this search.",
        choices=("multi_task", "single_task", "random_search"),
    )
    render: bool = setting(False, "Show the replayed episodes in a window.")


def run(options: Options, given: Given) -> dict[str, Any]:
    require_extra("applications", "gymnasium", "ale_py", "yaml")
    flags = flags_for_mode(given, options.mode, _MODES, options.location.path, _MISTAKEN_FOR)
    if options.mode == "train":
        return _train(options, given)
    champions = []
    for path, trial, task in _selected_results(options):
        formulas = task.champions[options.method].formulas
        if options.mode == "replay":
            returns = _replay(options, flags, path, trial, task)
            lines = [" ".join(f"{total:g}" for total in returns)]
        else:
            returns, lines = task.returns[options.method], formulas
        mean = statistics.fmean(returns)
        episodes = "one episode" if len(returns) == 1 else f"{len(returns)} episodes"
        print(f"{task.name}, seed {trial.seed}: {mean:.1f} over {episodes}")
        print("".join(f"  {line}\n" for line in lines), flush=True)
        names = {"task": task.name, "instance": trial.instance, "seed": trial.seed}
        champions.append(names | {"return": mean, "episodes": returns, "formulas": formulas})
    return {"champions": champions}


def _train(options: Options, given: Given) -> dict[str, Any]:
    folder = options.location.path
    with stop_requests() as stop, workers(options.processes) as parallel_map:
        start_tensorflow()  # It only writes the checkpoints.
        from tfrl.applications.evolution.benchmark import mean_returns
        from tfrl.applications.evolution.train import RUN_KIND, train

        run_dir = RunDir(folder, RUN_KIND)
        config = _resolve(run_dir, given)
        by_seed = mean_returns(train(run_dir, config, options.env_module, parallel_map, stop))
    print(f"{folder}: champions' returns on fresh episodes, with the standard error over seeds.")
    print(_table(by_seed))
    baselines = {
        task: {method: statistics.fmean(means) for method, means in by_method.items()}
        for task, by_method in by_seed.items()
    }
    returns = {task: by_method.pop("multi_task") for task, by_method in baselines.items()}
    return {"returns": returns, "baselines": baselines, "by_seed": by_seed, "run_dir": str(folder)}


def _resolve(run_dir: RunDir, given: Given) -> EvolutionConfig:
    """Returns the settings to train with. A benchmark's file is stored by its absolute path."""
    from tfrl.applications.evolution.benchmark import shipped_benchmark

    is_chosen = given.recipe or "benchmark" in given.values
    defaults = {} if is_chosen else FlagParser(COMMAND, Options).read_recipe("classic")
    config = run_dir.resolve(EvolutionConfig, given.values, defaults)
    if shipped_benchmark(config.benchmark):
        return config
    return dataclasses.replace(config, benchmark=str(Path(config.benchmark).absolute()))


def _table(by_seed: Mapping[str, Mapping[str, Sequence[float]]]) -> str:
    rows = [["", *(method.replace("_", " ") for method in next(iter(by_seed.values())))]]
    for task, by_method in by_seed.items():
        rows.append([task, *(mean_and_error(means, 1) for means in by_method.values())])
    return aligned(rows)


def _selected_results(options: Options) -> Iterator[tuple[Path, "TrialResult", "TaskResult"]]:
    """Yields the run's results that match --instances and --task, each with its file and trial."""
    from tfrl.applications.evolution.benchmark import RESULT_FILES, read_result

    folder = options.location.path
    trials = {path: read_result(path) for path in sorted(folder.glob(RESULT_FILES))}
    if wanted := options.config.instance_names():
        trials = {path: trial for path, trial in trials.items() if trial.instance in wanted}
    names = [task.name for trial in trials.values() for task in trial.tasks]
    if not names:
        raise InputError(f"{folder} has no such champion yet. Check the path, or train.")
    if options.task not in ("", *names):
        raise InputError(f"--task={options.task} is none of {', '.join(dict.fromkeys(names))}.")
    for path, trial in trials.items():
        yield from ((path, trial, task) for task in trial.tasks if options.task in ("", task.name))


def _replay(
    options: Options, flags: dict[str, Any], path: Path, trial: "TrialResult", result: "TaskResult"
) -> list[float]:
    """Plays a champion again, and gives each episode's return.

    The episodes are those of its test, unless --seed, --test_episodes or --max_steps is given.
    """
    from tfrl.applications.evolution.benchmark import (
        TaskSpec,
        evaluate,
        final_evaluation,
        load_task,
    )

    config = EvolutionConfig.from_flat(trial.settings | flags)
    spec = TaskSpec(result.name, result.env, result.head)
    task = load_task(spec, config.max_steps, options.env_module)
    program = result.champions[options.method].program(task, path)
    test = final_evaluation(task, program, (config.seed, trial.seed), config.search.test_episodes)
    [returns] = evaluate([test._replace(render=options.render)], map)
    return list(returns[0].tolist())
