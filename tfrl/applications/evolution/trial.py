"""One instance with one seed: the shared search and its baselines, generation by generation."""

import enum
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfrl.applications.evolution.config import RunConfig
from tfrl.applications.evolution.playing import Match, Player, Task, returns
from tfrl.applications.evolution.results import (
    BASELINES,
    MULTI_TASK,
    RANDOM_SEARCH,
    SINGLE_TASK,
    Champion,
    Outcome,
)
from tfrl.applications.evolution.search import Evolution, Population, RandomSearch
from tfrl.training.processes import Map

_COLUMNS = "best", "mean", "std", "evaluations"


class _Purpose(enum.IntEnum):
    SEARCH = 1
    PLAYOFF = 2
    TEST = 3


def test_match(task: Task, player: Player, seeds: Sequence[int], episodes: int) -> Match:
    """Every player starts from the same seed, which no search or playoff meets."""
    return Match(task, [player], episodes, [*seeds, _Purpose.TEST])


class _Line:
    """One search, and how far it has come."""

    def __init__(self, method: str, search: Evolution) -> None:
        self.method, self.search = method, search
        self.parents: Population | None = None
        self.history = np.zeros((0, len(search.tasks), len(_COLUMNS)))

    def matches(self, population: Population, episodes: int, key: Sequence[int]) -> list[Match]:
        layout, matches = self.search.layout, []
        for skill, task in enumerate(self.search.tasks):
            own = [task.program(layout, x) for x in population.genes[population.skills == skill]]
            matches.append(Match(task, own, episodes, [*key, skill]))
        return matches

    def select(self, population: Population, played: Sequence[Any]) -> None:
        for skill, totals in enumerate(played):
            population.returns[population.skills == skill] = totals[:, 0]
        self.parents = self.search.survivors(population, self.parents)
        kept = self.parents.returns.reshape(len(played), -1)
        row = kept.max(1), kept.mean(1), kept.std(1), [len(totals) for totals in played]
        self.history = np.concatenate([self.history, np.transpose(row)[None]])

    def champions(self, key: Sequence[int], episodes: int, mapped: Map) -> list[Champion]:
        assert self.parents
        champions, layout = [], self.search.layout
        for skill, totals in enumerate(returns(self.matches(self.parents, episodes, key), mapped)):
            genes = self.parents.genes[self.parents.skills == skill][totals.mean(1).argmax()]
            history = dict(zip(_COLUMNS, self.history[:, skill].T.tolist(), strict=True))
            formulas = self.search.tasks[skill].program(layout, genes).formulas()
            count = int(sum(history.pop("evaluations")))
            champions.append(Champion(layout, genes.tolist(), formulas, count, history))
        return champions


class Trial:
    def __init__(self, tasks: Sequence[Task], config: RunConfig, seed: int, mapped: Map) -> None:
        self._tasks, self._config, self._mapped = tasks, config.search, mapped
        self._seeds = config.seed, seed
        self._lines = [_Line(MULTI_TASK, Evolution(tasks, config.search))]
        if len(tasks) > 1:
            self._lines += [_Line(SINGLE_TASK, Evolution([t], config.search)) for t in tasks]
        self._lines += [_Line(RANDOM_SEARCH, RandomSearch([t], config.search)) for t in tasks]

    def advance(self, generation: int) -> dict[str, float]:
        """Generation 0 draws the first parents."""
        populations, matches = [], []
        for number, line in enumerate(self._lines):
            key = [*self._seeds, _Purpose.SEARCH, number, generation]
            random, search, size = np.random.default_rng(key), line.search, self._config.pop_size
            new = (
                search.contestants(line.parents, random)
                if line.parents
                else search.drawn(size, random)
            )
            populations.append(new)
            matches += line.matches(new, 1, [*key, 1])
        played, figures = iter(returns(matches, self._mapped)), dict[str, float]()
        for line, population in zip(self._lines, populations, strict=True):
            line.select(population, [next(played) for _ in line.search.tasks])
            for task, row in zip(line.search.tasks, line.history[-1].tolist(), strict=True):
                named = zip(_COLUMNS[:2], row, strict=False)
                figures |= {f"{task.name}/{line.method}/{name}": x for name, x in named}
        return figures

    def outcomes(self) -> list[Outcome]:
        by_task: dict[Task, dict[str, Champion]] = {task: {} for task in self._tasks}
        key, episodes = [*self._seeds, _Purpose.PLAYOFF], self._config.playoff_episodes
        for line in self._lines:
            champions = line.champions(key, episodes, self._mapped)
            for task, champion in zip(line.search.tasks, champions, strict=True):
                by_task[task][line.method] = champion
        return [self._tested(task, champions) for task, champions in by_task.items()]

    def state(self) -> dict[str, Any]:
        return {
            f"{number}/{name}": array
            for number, line in enumerate(self._lines)
            if line.parents
            for name, array in {**line.parents._asdict(), "history": line.history}.items()
        }

    def restore(self, state: dict[str, Any]) -> None:
        for number, line in enumerate(self._lines):
            line.parents = Population(*(state[f"{number}/{name}"] for name in Population._fields))
            line.history = state[f"{number}/history"]

    def _tested(self, task: Task, champions: dict[str, Champion]) -> Outcome:
        config, key = self._config, [*self._seeds, _Purpose.PLAYOFF]
        champions.setdefault(SINGLE_TASK, champions[MULTI_TASK])
        playoff = Match(task, range(task.actions), config.playoff_episodes, key)
        constant = int(returns([playoff], self._mapped)[0].mean(1).argmax())
        players: dict[str, Player] = {
            method: task.program(champion.layout, np.array(champion.genes))
            for method, champion in champions.items()
        }
        players |= zip(BASELINES, (constant, None), strict=True)
        tests = [test_match(task, x, self._seeds, config.test_episodes) for x in players.values()]
        totals = dict(
            zip(players, (x[0].tolist() for x in returns(tests, self._mapped)), strict=True)
        )
        return Outcome(task.name, task.env, task.head, champions, constant, totals)
