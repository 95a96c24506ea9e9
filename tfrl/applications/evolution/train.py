"""Running a benchmark's trials one after another, in a run folder that can be resumed."""

import statistics
import threading
from pathlib import Path

from tfrl.applications.evolution import search
from tfrl.applications.evolution.config import COMMAND, EvolutionConfig
from tfrl.applications.evolution.tasks import Benchmark, load_task, read_benchmark
from tfrl.training.checkpoints import Arrays, Checkpoint
from tfrl.training.loop import Learner, LoopConfig, StepResult, train_loop
from tfrl.training.processes import Map
from tfrl.training.run_dir import RunDir, RunKind

RUN_KIND = RunKind(COMMAND, outputs=(search.RESULT_FILES,))
_FIRST_SAVE_SECONDS = 2


class BenchmarkLearner(Learner):
    """Takes one generation of one trial per step. A trial's last step tests its champions."""

    def __init__(
        self,
        folder: Path,
        config: EvolutionConfig,
        benchmark: Benchmark,
        env_module: str,
        parallel_map: Map,
    ) -> None:
        self._folder, self._config, self._map = folder, config, parallel_map
        self._tasks = {
            instance: [load_task(spec, config.max_steps, env_module) for spec in specs]
            for instance, specs in benchmark.instances.items()
        }
        self.trials = [(instance, seed) for seed in benchmark.seeds for instance in self._tasks]
        self._trial_steps = config.search.num_iter + 2  # With the first parents, and the test.
        self.total_steps = len(self.trials) * self._trial_steps

    def step(self, step: int) -> StepResult:
        number, generation = divmod(step, self._trial_steps)
        if generation == 0:
            self._start_trial(number)
        if generation < self._trial_steps - 1:
            return StepResult({}, rows=[self._trial.evolve(generation)])
        instance, seed = self.trials[number]
        result = search.TrialResult(instance, seed, self._config.flat(), self._trial.finish())
        search.write_result(self._folder, result)
        return StepResult({}, ends_epoch=True)

    def state(self) -> Arrays:
        return self._trial.state()

    def restore(self, checkpoint: Checkpoint) -> None:
        number, generation = divmod(checkpoint.step, self._trial_steps)
        if generation > 0:  # Otherwise the checkpoint holds a trial that is over.
            self._start_trial(number)
            self._trial.restore(checkpoint.arrays)

    def _start_trial(self, number: int) -> None:
        instance, seed = self.trials[number]
        self._trial = search.Trial(self._tasks[instance], self._config, seed, self._map)


def train(
    run: RunDir, config: EvolutionConfig, env_module: str, parallel_map: Map, stop: threading.Event
) -> list[search.TrialResult]:
    """Runs or resumes every trial of the benchmark, and returns their results.

    Args:
        run: The run's folder, of `RUN_KIND`.
        config: The resolved settings.
        env_module: The user's module that registers an environment of the benchmark, or "".
        parallel_map: The `map` that plays batches of episodes.
        stop: Once it is set, the run is saved and `Interrupted` is raised.
    """
    benchmark = read_benchmark(config)
    learner = BenchmarkLearner(run.path, config, benchmark, env_module, parallel_map)
    loop_config = LoopConfig(
        learner.total_steps, save_seconds=_FIRST_SAVE_SECONDS, label="evolving", unit="generation"
    )
    with run.lock():
        if not run.is_resumed:
            for path in sorted(run.path.glob(search.RESULT_FILES)):
                path.unlink()
        run.check_data(benchmark, config.benchmark)
        run.save_config(config, learner.total_steps)
        train_loop(run, learner, loop_config, stop=stop)
        paths = [search.result_path(run.path, instance, seed) for instance, seed in learner.trials]
        results = [search.read_result(path) for path in paths]
        metrics = {
            f"{task}/{method}": statistics.fmean(by_seed)
            for task, by_method in search.mean_returns(results).items()
            for method, by_seed in by_method.items()
        }
        run.write_result(metrics)
    return results
