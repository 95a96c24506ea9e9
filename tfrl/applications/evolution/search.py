"""A generation of multifactorial evolution (Gupta et al. 2016), and of random search."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tfrl.applications.evolution.config import Search
from tfrl.applications.evolution.genes import Layout
from tfrl.applications.evolution.playing import Task

_MOST_INPUT_SYMBOLS = 2**31


class Population(NamedTuple):
    genes: Any  # [N, positions]
    skills: Any  # [N] the one task that each is evaluated on.
    returns: Any  # [N]

    def rows(self, places: Any) -> "Population":
        return Population(*(part[places] for part in self))


def joined(*some: Population) -> Population:
    return Population(*map(np.concatenate, zip(*some, strict=True)))


class Evolution:
    """With one task, it is the single-task baseline."""

    def __init__(self, tasks: Sequence[Task], config: Search) -> None:
        self.tasks, self._config = tasks, config
        mains, head = np.max([(task.actions, task.head) for task in tasks], 0).tolist()
        # With the largest count instead, the modulo would favour a smaller task's first inputs.
        inputs = min(math.lcm(*(task.inputs for task in tasks)), _MOST_INPUT_SYMBOLS)
        self.layout = Layout(mains, inputs, head, config.h_adf)

    def drawn(self, per_task: int, random: np.random.Generator) -> Population:
        count = per_task * len(self.tasks)
        skills = np.arange(count) % len(self.tasks)
        return Population(self.layout.drawn(count, random), skills, np.zeros(count))

    def contestants(self, parents: Population, random: np.random.Generator) -> Population:
        """Parents play again, so that one lucky episode does not keep them."""
        count = len(parents.skills)
        pairs = np.resize(random.permutation(count), (-(-count // 2), 2))
        children = joined(*(self._mated(parents, pair, random) for pair in pairs)).rows(
            slice(count)
        )
        return joined(children._replace(genes=self.layout.mutated(children.genes, random)), parents)

    def survivors(self, played: Population, parents: Population | None) -> Population:
        """Fitness is 1 / rank in one's own task, so each task keeps its best. Children win ties."""
        ranked = played.rows(np.argsort(-played.returns, kind="stable"))
        skills, size = range(len(self.tasks)), self._config.pop_size
        return joined(*(ranked.rows(np.flatnonzero(ranked.skills == k)[:size]) for k in skills))

    def _mated(self, parents: Population, pair: Any, random: np.random.Generator) -> Population:
        skills = parents.skills
        if skills[pair[0]] != skills[pair[1]] and random.random() >= self._config.rmp:
            kin = np.flatnonzero(skills == skills[pair[0]])
            pair = np.array([pair[0], random.choice(kin[kin != pair[0]])])
        genes = self.layout.crossed(parents.genes[pair], len(set(skills[pair])) > 1, random)
        return Population(genes, random.choice(skills[pair], 2), np.zeros(2))


class RandomSearch(Evolution):
    """As many evaluations, all of new programs. The best so far stay for the playoff."""

    def contestants(self, parents: Population, random: np.random.Generator) -> Population:
        return self.drawn(2 * self._config.pop_size, random)

    def survivors(self, played: Population, parents: Population | None) -> Population:
        return super().survivors(joined(played, parents) if parents else played, None)
