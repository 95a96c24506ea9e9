"""Multifactorial evolution (Gupta et al. 2016), its baselines, and the results that a run stores.

A trial is one instance of the benchmark with one seed. It runs the multi-task search beside a
single-task search and a random search for each task, and then tests the champion of each.
"""

import enum
import math
import statistics
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from tfrl.applications.evolution.config import EvolutionConfig, SearchConfig
from tfrl.applications.evolution.programs import ChromosomeLayout, Genes, Program
from tfrl.applications.evolution.tasks import Controller, Evaluation, EvolutionTask, evaluate
from tfrl.errors import InputError
from tfrl.files.documents import Count, Format
from tfrl.training.checkpoints import Arrays
from tfrl.training.processes import Map

MULTI_TASK, SINGLE_TASK, RANDOM_SEARCH = METHODS = "multi_task", "single_task", "random_search"
CONSTANT_ACTION, RANDOM_PLAY = BASELINES = "constant_action", "random_play"
RESULT_FILES = "results/*-seed*.json"  # A glob, within the run's folder.
_HISTORY_COLUMNS = "best", "mean", "std", "evaluations"
_MAX_INPUT_SYMBOLS = 2**31
_NOT_EMPTY = msgspec.Meta(min_length=1)


class Champion(msgspec.Struct):
    """The best program that one search found for one task."""

    layout: ChromosomeLayout
    genes: list[Count]
    formulas: list[str]
    evaluations: int  # Episodes of the search, without the playoff.
    history: dict[str, list[float]]  # The best, mean and std of each generation's parents.

    def program(self, task: EvolutionTask, origin: Path) -> Program:
        """Returns the program of a champion that was read from the file `origin`, if it fits."""
        layout, genes = self.layout, np.array(self.genes)
        has_heads = layout.adf_head > 0 and 0 < task.head <= layout.head
        has_genes = len(genes) == layout.length and layout.mains >= task.actions
        if not (has_heads and has_genes) or (genes >= layout.limits).any():
            raise InputError(
                f"{origin}: the champion's genes do not fit {task.env}. Restore the file."
            )
        return task.program(layout, genes)


class TaskResult(msgspec.Struct):
    """What a trial found for one of its tasks."""

    name: str
    env: str
    head: int
    champions: dict[str, Champion]  # By method.
    constant_action: int  # The one that did best in a playoff.
    returns: dict[str, Annotated[list[float], _NOT_EMPTY]]  # Of the test, by method and baseline.


class TrialResult(msgspec.Struct):
    """What a finished trial stores."""

    instance: str
    seed: Count
    settings: dict[str, Any]
    tasks: Annotated[list[TaskResult], _NOT_EMPTY]


class _ResultFile(msgspec.Struct):
    result: TrialResult


_FORMAT = Format("tfrl evolution result", 1, _ResultFile)


def result_path(run_folder: Path, instance: str, seed: int) -> Path:
    return run_folder / "results" / f"{urllib.parse.quote(instance, safe='')}-seed{seed}.json"


def write_result(run_folder: Path, result: TrialResult) -> None:
    _FORMAT.write(result_path(run_folder, result.instance, result.seed), _ResultFile(result))


def read_result(path: Path) -> TrialResult:
    result = _FORMAT.read(path).result
    for task in result.tasks:
        if task.champions.keys() != {*METHODS} or task.returns.keys() != {*METHODS, *BASELINES}:
            raise _FORMAT.damaged(path, "a method is missing")
    return result


def mean_returns(results: Sequence[TrialResult]) -> dict[str, dict[str, list[float]]]:
    """Gives each seed's mean return on the test episodes, by task and then by method."""
    means: dict[str, dict[str, list[float]]] = {}
    for task in (task for result in results for task in result.tasks):
        for method in (*METHODS, *BASELINES):
            mean = statistics.fmean(task.returns[method])
            means.setdefault(task.name, {}).setdefault(method, []).append(mean)
    return means


class Population(NamedTuple):
    """N chromosomes of L positions."""

    genes: Genes  # [N, L]
    skills: NDArray[np.int64]  # [N] each one's skill factor: the only task that it is evaluated on.
    returns: NDArray[np.float64]  # [N]

    def take(self, indices: Sequence[int] | NDArray[np.int64]) -> "Population":
        return Population(self.genes[indices], self.skills[indices], self.returns[indices])


def _concatenate(populations: Sequence[Population]) -> Population:
    return Population(*map(np.concatenate, zip(*populations, strict=True)))


class MFEA:
    """The multifactorial evolutionary algorithm. With one task, it is the single-task baseline."""

    def __init__(self, tasks: Sequence[EvolutionTask], config: SearchConfig) -> None:
        self.tasks, self._config = tasks, config
        mains, head = max(task.actions for task in tasks), max(task.head for task in tasks)
        # With the largest count instead, the modulo would favour a smaller task's first inputs.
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
        mutated = children._replace(genes=self.layout.mutate(children.genes, rng))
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
        for skill, returns in enumerate(evaluate(playoffs, parallel_map)):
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


class _Phase(enum.IntEnum):
    """What an episode is played for. It is part of the episode's seed."""

    SEARCH = 1
    PLAYOFF = 2
    TEST = 3


def final_evaluation(
    task: EvolutionTask, controller: Controller, seeds: Sequence[int], episodes: int
) -> Evaluation:
    """Returns a controller's test. All start from the same seed, which no search or playoff has."""
    return Evaluation(task, [controller], episodes, [*seeds, _Phase.TEST])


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
            key = [*self._seeds, _Phase.SEARCH, number, generation]
            rng = np.random.default_rng(key)
            if search.parents:
                populations.append(search.candidates(search.parents, rng))
            else:
                populations.append(search.sample(self._config.pop_size, rng))
            evaluations += search.evaluations(populations[-1], 1, [*key, 1])
        returns, metrics = iter(evaluate(evaluations, self._map)), {}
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
            champions = search.champions([*self._seeds, _Phase.PLAYOFF], self._map)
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
        config, key = self._config, [*self._seeds, _Phase.PLAYOFF]
        playoff = Evaluation(task, range(task.actions), config.playoff_episodes, key)
        best_action = int(evaluate([playoff], self._map)[0].mean(1).argmax())
        controllers: dict[str, Controller] = {
            method: task.program(champion.layout, np.array(champion.genes))
            for method, champion in champions.items()
        }
        controllers |= {CONSTANT_ACTION: best_action, RANDOM_PLAY: None}
        tests = [
            final_evaluation(task, controller, self._seeds, config.test_episodes)
            for controller in controllers.values()
        ]
        rows = [returns[0].tolist() for returns in evaluate(tests, self._map)]
        by_method = dict(zip(controllers, rows, strict=True))
        return TaskResult(task.name, task.env, task.head, champions, best_action, by_method)
