"""Multifactorial evolution (Gupta et al. 2016) and its baselines, on each trial of a benchmark.

A trial is one instance of the benchmark with one seed. It runs the multi-task search beside a
single-task search and a random search for each task, and then tests the champion of each.
"""

import math
import statistics
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tfrl.applications.evolution import benchmark
from tfrl.applications.evolution.benchmark import (
    MULTI_TASK,
    RANDOM_SEARCH,
    SINGLE_TASK,
    Champion,
    Evaluation,
    EvolutionTask,
    Phase,
    TaskResult,
)
from tfrl.applications.evolution.config import COMMAND, EvolutionConfig, SearchConfig
from tfrl.applications.evolution.programs import ChromosomeLayout, Genes
from tfrl.training.checkpoints import Arrays, Checkpoint
from tfrl.training.loop import Learner, LoopConfig, StepResult, train_loop
from tfrl.training.processes import Map
from tfrl.training.run_dir import RunDir, RunKind

RUN_KIND = RunKind(COMMAND, outputs=(benchmark.RESULT_FILES,))
_FIRST_SAVE_SECONDS = 2
_HISTORY_COLUMNS = "best", "mean", "std", "evaluations"
_MAX_INPUT_SYMBOLS = 2**31


class Population(NamedTuple):
    """N chromosomes of L positions."""

    genes: Genes  # [N, L]
    skills: NDArray[np.int64]  # [N] each one's skill factor: the only task that it is evaluated on.
    returns: NDArray[np.float64]  # [N]

    def take(self, indices: Sequence[int] | NDArray[np.int64]) -> "Population":
        """Returns the chromosomes with these indices."""
        return Population(self.genes[indices], self.skills[indices], self.returns[indices])


def _concatenate(populations: Sequence[Population]) -> Population:
    return Population(*map(np.concatenate, zip(*populations, strict=True)))


class MFEA:
    """The multifactorial evolutionary algorithm. With one task, it is the single-task baseline."""

    def __init__(self, tasks: Sequence[EvolutionTask], config: SearchConfig) -> None:
        self.tasks, self._config = tasks, config
        mains, head = max(task.actions for task in tasks), max(task.head for task in tasks)
        # With the largest count instead, the modulo would favor a smaller task's first inputs.
        inputs = min(math.lcm(*(task.inputs for task in tasks)), _MAX_INPUT_SYMBOLS)
        self.layout = ChromosomeLayout(mains, inputs, head, config.h_adf)
        self.parents: Population | None = None
        self.history = np.zeros((0, len(tasks), len(_HISTORY_COLUMNS)))  # A row per generation.

    def sample(self, per_task: int, rng: np.random.Generator) -> Population:
        """Returns random chromosomes, `per_task` for each task."""
        count = per_task * len(self.tasks)
        skills = np.arange(count) % len(self.tasks)
        return Population(self.layout.sample(count, rng), skills, np.zeros(count))

    def candidates(self, parents: Population, rng: np.random.Generator) -> Population:
        """Returns what the next generation evaluates: the children, and then their parents.

        The parents play again, so that one lucky episode does not keep them.
        """
        count = len(parents.skills)
        pairs = np.resize(rng.permutation(count), (math.ceil(count / 2), 2))
        children = _concatenate([self._mate(parents, pair, rng) for pair in pairs])
        children = children.take(np.arange(count))
        mutated = children._replace(
            genes=self.layout.mutate(children.genes, self._config.mutations, rng)
        )
        return _concatenate([mutated, parents])

    def survivors(self, evaluated: Population, parents: Population | None) -> Population:
        """Returns the next parents. Children win ties.

        Fitness is 1 / rank within one's own task, so each task keeps its best.
        """
        ranked = evaluated.take(np.argsort(-evaluated.returns, kind="stable"))
        by_task = [np.flatnonzero(ranked.skills == skill) for skill in range(len(self.tasks))]
        return _concatenate([ranked.take(indices[: self._config.pop_size]) for indices in by_task])

    def evaluations(
        self, population: Population, episodes: int, seed_key: Sequence[int]
    ) -> list[Evaluation]:
        """Returns for each task the evaluation of the chromosomes whose skill factor it is."""
        evaluations = []
        for skill, task in enumerate(self.tasks):
            chromosomes = population.genes[population.skills == skill]
            programs = [task.program(self.layout, genes) for genes in chromosomes]
            evaluations.append(Evaluation(task, programs, episodes, [*seed_key, skill]))
        return evaluations

    def select(self, population: Population, returns: Sequence[NDArray[np.float64]]) -> None:
        """Ends a generation, given each task's returns [chromosomes, 1] from `evaluations`."""
        for skill, task_returns in enumerate(returns):
            population.returns[population.skills == skill] = task_returns[:, 0]
        self.parents = self.survivors(population, self.parents)
        kept = self.parents.returns.reshape(len(self.tasks), -1)
        columns = kept.max(1), kept.mean(1), kept.std(1), [len(each) for each in returns]
        self.history = np.concatenate([self.history, np.transpose(columns)[None]])

    def champions(self, seed_key: Sequence[int], parallel_map: Map) -> list[Champion]:
        """Holds a playoff among the parents, and returns each task's winner."""
        assert self.parents
        playoffs = self.evaluations(self.parents, self._config.playoff_episodes, seed_key)
        champions = []
        for skill, returns in enumerate(benchmark.evaluate(playoffs, parallel_map)):
            genes = self.parents.genes[self.parents.skills == skill][returns.mean(1).argmax()]
            history = dict(zip(_HISTORY_COLUMNS, self.history[:, skill].T.tolist(), strict=True))
            formulas = self.tasks[skill].program(self.layout, genes).formulas()
            count = int(sum(history.pop("evaluations")))
            champions.append(Champion(self.layout, genes.tolist(), formulas, count, history))
        return champions

    def _mate(
        self, parents: Population, pair: NDArray[np.int64], rng: np.random.Generator
    ) -> Population:
        """Returns two children. Parents of different tasks exchange only ADFs."""
        skills = parents.skills
        if skills[pair[0]] != skills[pair[1]] and rng.random() >= self._config.rmp:
            same_task = np.flatnonzero(skills == skills[pair[0]])
            pair = np.array([pair[0], rng.choice(same_task[same_task != pair[0]])])
        genes = self.layout.crossover(parents.genes[pair], skills[pair[0]] != skills[pair[1]], rng)
        return Population(genes, rng.choice(skills[pair], 2), np.zeros(2))


class RandomSearch(MFEA):
    """Evaluates as many programs as MFEA, all of them new. The best so far stay for the playoff."""

    def candidates(self, parents: Population, rng: np.random.Generator) -> Population:
        return self.sample(2 * self._config.pop_size, rng)

    def survivors(self, evaluated: Population, parents: Population | None) -> Population:
        return super().survivors(_concatenate([evaluated, parents]) if parents else evaluated, None)


class Trial:
    """Runs all the searches of one instance and seed together, a generation at a time."""

    def __init__(
        self, tasks: Sequence[EvolutionTask], config: EvolutionConfig, seed: int, parallel_map: Map
    ) -> None:
        self._tasks, self._config, self._map = tasks, config.search, parallel_map
        self._seeds = config.seed, seed
        self._searches = [(MULTI_TASK, MFEA(tasks, config.search))]
        if len(tasks) > 1:
            self._searches += [(SINGLE_TASK, MFEA([task], config.search)) for task in tasks]
        self._searches += [(RANDOM_SEARCH, RandomSearch([task], config.search)) for task in tasks]

    def evolve(self, generation: int) -> dict[str, float]:
        """Runs one generation and returns its metrics. Generation 0 draws the first parents."""
        populations, evaluations = [], []
        for number, (_, search) in enumerate(self._searches):
            key = [*self._seeds, Phase.SEARCH, number, generation]
            rng = np.random.default_rng(key)
            if search.parents:
                populations.append(search.candidates(search.parents, rng))
            else:
                populations.append(search.sample(self._config.pop_size, rng))
            evaluations += search.evaluations(populations[-1], 1, [*key, 1])
        returns, metrics = iter(benchmark.evaluate(evaluations, self._map)), {}
        for (method, search), population in zip(self._searches, populations, strict=True):
            search.select(population, [next(returns) for _ in search.tasks])
            for task, (best, mean, _, _) in zip(search.tasks, search.history[-1], strict=True):
                metrics[f"{task.name}/{method}/best"] = float(best)
                metrics[f"{task.name}/{method}/mean"] = float(mean)
        return metrics

    def finish(self) -> list[TaskResult]:
        """Chooses each search's champions, and tests them and the baselines on fresh episodes."""
        by_task: dict[EvolutionTask, dict[str, Champion]] = {task: {} for task in self._tasks}
        for method, search in self._searches:
            champions = search.champions([*self._seeds, Phase.PLAYOFF], self._map)
            for task, champion in zip(search.tasks, champions, strict=True):
                by_task[task][method] = champion
        return [self._test(task, champions) for task, champions in by_task.items()]

    def state(self) -> Arrays:
        """Returns each search's parents and history, for a checkpoint."""
        return {
            f"{number}/{name}": array
            for number, (_, search) in enumerate(self._searches)
            if search.parents
            for name, array in {**search.parents._asdict(), "history": search.history}.items()
        }

    def restore(self, state: Arrays) -> None:
        for number, (_, search) in enumerate(self._searches):
            search.parents = Population(*(state[f"{number}/{name}"] for name in Population._fields))
            search.history = state[f"{number}/history"]

    def _test(self, task: EvolutionTask, champions: dict[str, Champion]) -> TaskResult:
        champions.setdefault(SINGLE_TASK, champions[MULTI_TASK])  # If the instance has one task.
        config, key = self._config, [*self._seeds, Phase.PLAYOFF]
        playoff = Evaluation(task, range(task.actions), config.playoff_episodes, key)
        best_action = int(benchmark.evaluate([playoff], self._map)[0].mean(1).argmax())
        controllers: dict[str, benchmark.Controller] = {
            method: task.program(champion.layout, np.array(champion.genes))
            for method, champion in champions.items()
        }
        controllers |= {benchmark.CONSTANT_ACTION: best_action, benchmark.RANDOM_PLAY: None}
        tests = [
            benchmark.final_evaluation(task, controller, self._seeds, config.test_episodes)
            for controller in controllers.values()
        ]
        rows = [returns[0].tolist() for returns in benchmark.evaluate(tests, self._map)]
        by_method = dict(zip(controllers, rows, strict=True))
        return TaskResult(task.name, task.env, task.head, champions, best_action, by_method)


class BenchmarkLearner(Learner):
    """Takes one generation of one trial per step. A trial's last step tests its champions."""

    def __init__(
        self,
        folder: Path,
        config: EvolutionConfig,
        suite: benchmark.Benchmark,
        env_module: str,
        parallel_map: Map,
    ) -> None:
        self._folder, self._config, self._map = folder, config, parallel_map
        self._tasks = {
            instance: [benchmark.load_task(spec, config.max_steps, env_module) for spec in specs]
            for instance, specs in suite.instances.items()
        }
        self.trials = [(instance, seed) for seed in suite.seeds for instance in self._tasks]
        self._trial_steps = config.search.num_iter + 2  # With the first parents, and the test.
        self.total_steps = len(self.trials) * self._trial_steps

    def step(self, step: int) -> StepResult:
        number, generation = divmod(step, self._trial_steps)
        if generation == 0:
            self._start_trial(number)
        if generation < self._trial_steps - 1:
            return StepResult({}, rows=[self._trial.evolve(generation)])
        instance, seed = self.trials[number]
        result = benchmark.TrialResult(instance, seed, self._config.flat(), self._trial.finish())
        benchmark.write_result(self._folder, result)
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
        self._trial = Trial(self._tasks[instance], self._config, seed, self._map)


def train(
    run: RunDir, config: EvolutionConfig, env_module: str, parallel_map: Map, stop: threading.Event
) -> list[benchmark.TrialResult]:
    """Runs or resumes every trial of the benchmark, and returns their results.

    Args:
        run: The run's folder, of `RUN_KIND`.
        config: The resolved settings.
        env_module: The user's module that registers an environment of the benchmark, or "".
        parallel_map: The `map` that plays batches of episodes.
        stop: Once it is set, the run is saved and `Interrupted` is raised.
    """
    suite = benchmark.read_benchmark(config)
    learner = BenchmarkLearner(run.path, config, suite, env_module, parallel_map)
    loop_config = LoopConfig(
        learner.total_steps, save_seconds=_FIRST_SAVE_SECONDS, label="evolving", unit="generation"
    )
    with run.lock():
        if not run.is_resumed:
            for path in sorted(run.path.glob(benchmark.RESULT_FILES)):
                path.unlink()
        run.check_data(suite, config.benchmark)
        run.save_config(config, learner.total_steps)
        train_loop(run, learner, loop_config, stop=stop)
        paths = [benchmark.result_path(run.path, *trial) for trial in learner.trials]
        results = [benchmark.read_result(path) for path in paths]
        metrics = {
            f"{task}/{method}": statistics.fmean(by_seed)
            for task, by_method in benchmark.mean_returns(results).items()
            for method, by_seed in by_method.items()
        }
        run.write_result(metrics)
    return results
