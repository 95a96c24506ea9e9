"""An episode: label one sequence after another, and be paid the change in accuracy."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfrl.applications.active_learning.config import Budget
from tfrl.applications.active_learning.reweighting import Weigh
from tfrl.applications.active_learning.sheet import Sheet
from tfrl.applications.active_learning.tagger import Tagger
from tfrl.errors import InputError
from tfrl.training.processes import Map

_POOL_PER_JUDGE = 3


@dataclasses.dataclass(frozen=True)
class Setting:
    """What episodes have in common."""

    sheet: Sheet
    spending: Budget
    weigh: Weigh
    mapped: Map = map

    @functools.cached_property
    def costs(self) -> Any:
        return self.sheet.lengths ** (self.spending.cost == "tokens")

    def start(self, share: Sequence[int], key: Sequence[int]) -> "State":
        """A quarter of the share judges, and the rest is the pool."""
        order, init = np.random.default_rng(key).permutation(share).tolist(), self.spending.init
        judges, pool = np.split(order, [len(order) // (1 + _POOL_PER_JUDGE)])
        return self.state(pool, pool[:init], judges, self.spending.budget)

    def state(self, pool: Any, labelled: Any, judges: Any, budget: int) -> "State":
        weights = self.weigh([self.sheet.sentences[place] for place in judges])
        return State(self, tuple(pool), tuple(map(int, labelled)), tuple(judges), weights, budget)

    def check(self, share: Sequence[int]) -> None:
        costs, (budget, cost, init) = np.sort(self.costs[share]), dataclasses.astuple(self.spending)
        if budget > (least := costs[: len(share) - len(share) // (1 + _POOL_PER_JUDGE)].sum()):
            raise InputError(
                f"--budget={budget} is more than a pool of {least} {cost}. Lower it, or give more"
                " sequences and a higher --share_size."
            )
        if budget < (needed := int(np.ceil((init + 1) * costs.mean()))):
            raise InputError(f"--budget={budget} {cost} leaves no query. Give at least {needed}.")


@dataclasses.dataclass(frozen=True, eq=False)
class State:
    """It never changes, and fits its tagger only when that is needed."""

    setting: Setting
    pool: tuple[int, ...]
    labelled: tuple[int, ...]
    judges: tuple[int, ...]
    weights: Any  # Of the judges.
    budget: int
    _cache: dict[str, Any] = dataclasses.field(default_factory=dict, init=False)

    @property
    def left(self) -> int:
        return int(self.budget - self.setting.costs[list(self.labelled)].sum())

    @property
    def candidates(self) -> Any:
        """Those that the budget still buys. With none, the episode is over."""
        unlabelled = np.array(self.pool)[~np.isin(self.pool, self.labelled)]
        return unlabelled[self.setting.costs[unlabelled] <= self.left]

    @property
    def tagger(self) -> Tagger:
        # Until Python 3.12, `cached_property` would make all threads wait for one lock.
        if "tagger" not in self._cache:
            self._cache["tagger"] = Tagger(self.setting.sheet, self.labelled, self.setting.mapped)
        tagger: Tagger = self._cache["tagger"]
        return tagger

    @property
    def accuracy(self) -> float:
        if "accuracy" not in self._cache:
            self._cache["accuracy"] = self.tagger.accuracies(self.judges) @ self.weights
        return float(self._cache["accuracy"])

    def after(self, place: int) -> "State":
        return dataclasses.replace(self, labelled=(*self.labelled, int(place)))
