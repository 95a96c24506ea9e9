"""A benchmark's trials, one after another, in a run folder."""

import logging
import statistics
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tfrl.applications.evolution import results
from tfrl.applications.evolution.benchmark import read_benchmark, shipped
from tfrl.applications.evolution.config import COMMAND, RUN_KIND, RunConfig
from tfrl.applications.evolution.playing import Task, task_of
from tfrl.applications.evolution.trial import Trial
from tfrl.errors import Interrupted
from tfrl.training.checkpoints import Checkpoint
from tfrl.training.metrics import MetricsWriter, SaveSchedule, progress_bar
from tfrl.training.processes import Map
from tfrl.training.solo import RunDir, resumable

_log = logging.getLogger(__name__)

_FIRST_SAVE_SECONDS = 2


def evolve(
    folder: Path, flags: Mapping[str, Any], module: str, mapped: Map, stop: threading.Event
) -> list[results.Result]:
    run = RunDir(folder)
    config = RunConfig.from_flat(flags)
    if not shipped(config.benchmark):
        config = config.overridden({"benchmark": str(Path(config.benchmark).absolute())})
    benchmark = read_benchmark(config)
    tasks = {
        instance: [task_of(entry, config.max_steps, module) for entry in entries]
        for instance, entries in benchmark.instances.items()
    }
    trials = [(instance, seed) for seed in benchmark.seeds for instance in tasks]
    with run.owned(RUN_KIND):
        if not run.earlier_flags(COMMAND):
            for path in results.stored_paths(folder):
                path.unlink()
        note = run.data_note(COMMAND, benchmark, config.benchmark)
        run.settle(RUN_KIND, config, len(trials) * _steps(config))
        run.record_settings()
        with resumable(run):
            _finish(run, config, tasks, trials, note, mapped, stop)
        found = [results.read_result(results.path_of(folder, *trial)) for trial in trials]
        means = by_task(found).items()
        run.write_result({f"{t}/{k}": statistics.fmean(x) for t, m in means for k, x in m.items()})
    return found


def by_task(found: Sequence[results.Result]) -> dict[str, dict[str, list[float]]]:
    """For each task and method, each seed's mean return on the test episodes."""
    means: dict[str, dict[str, list[float]]] = {}
    for task in (task for result in found for task in result.tasks):
        for name in (*results.METHODS, *results.BASELINES):
            mean = statistics.fmean(task.returns[name])
            means.setdefault(task.name, {}).setdefault(name, []).append(mean)
    return means


def _steps(config: RunConfig) -> int:
    """Of one trial: the first parents, the generations, and the champions' test."""
    return config.search.num_iter + 2


def _finish(
    run: RunDir,
    config: RunConfig,
    tasks: Mapping[str, Sequence[Task]],
    trials: Sequence[tuple[str, int]],
    note: dict[str, Any],
    mapped: Map,
    stop: threading.Event,
) -> None:
    resumed, length = run.checkpoints.latest(), _steps(config)
    first, last = resumed.step if resumed else 0, len(trials) * length
    if first >= last:
        return
    if first:
        _log.info("Resuming from step %d.", first)
    metrics = MetricsWriter(run.path, run.path / "events", first)
    schedule = SaveSchedule(first_seconds=_FIRST_SAVE_SECONDS)
    with progress_bar("evolving", last, "generation", first) as bar:
        for step in range(first, last):
            (instance, seed), generation = trials[step // length], step % length
            if generation == 0 or step == first:
                trial = Trial(tasks[instance], config, seed, mapped)
                if resumed and generation:
                    trial.restore(resumed.arrays)
            if is_done := generation == length - 1:
                result = results.Result(instance, seed, config.flat(), trial.outcomes())
                results.write_result(run.path, result)
            else:
                metrics.write(step + 1, trial.advance(generation))
            bar.update()
            if (is_stopped := stop.is_set()) or is_done or schedule.is_due(step):
                run.checkpoints.save(Checkpoint(step + 1, trial.state(), note))
            if is_stopped and step + 1 < last:
                raise Interrupted("Stopped.")
