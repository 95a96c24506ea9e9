"""Chooses a run's settings from its graph and from validation, within a time budget.

The search trains a first model briefly, and then tries one change at a time. It keeps a change if
that improves the validation MRR by more than the improvement's standard error. The speed of the
winner then decides how many triples the run's epochs can take.
"""

import dataclasses
import itertools
import logging
import math
import time
from typing import Any, NamedTuple

import numpy as np

from tfrl.errors import InputError
from tfrl.rules.calibration import calibration_cost
from tfrl.rules.config import CONTRASTIVE_FLAGS, RuleConfig
from tfrl.rules.dataset import GraphDataset
from tfrl.rules.graph import Floats, Questions
from tfrl.rules.model import build_model
from tfrl.rules.scores import Scorer, count_walks
from tfrl.rules.task import HUB_DEGREE, LinkPrediction
from tfrl.rules.trainer import Trainer

_log = logging.getLogger(__name__)

Flags = dict[str, Any]

_FIRST: Flags = {
    "architecture": "drum",
    "rank": 3,
    "num_step": 3,
    "rnn_state_size": 64,
    "query_embed_size": 64,
    "loss": "contrastive",
    "learning_rate": 0.01,
    "resplit": True,
    **dict.fromkeys(CONTRASTIVE_FLAGS, True),
}
_WIDER: Flags = {"rank": 8, "sharpness": 3.0}
_SLOWER: Flags = {"learning_rate": 0.005}
_MAX_NUM_STEP, _SAMPLED_DEGREE = 6, 1000
_MAX_WALKS = 100_000  # `ask` extends each of these by one more edge, for every answer.
# Shares of the budget: for one trial's steps, for the search, and for testing and writing a model.
_TRIAL_SHARE, _SEARCH_SHARE, _FINISHING_SHARE = 0.04, 0.3, 0.4
_TIMING_NOISE = 1.3  # Two timings of the same work can differ by this factor.
_PLANNED_SHARE = 0.9  # The rest is a margin for wrong estimates.
_TRIAL_STEPS, _TRIAL_TRIPLES = 200, 1000
_EPOCHS, _MAX_EPOCHS, _MIN_EVAL_TRIPLES = 10, 40, 300
_EVAL_SHARE, _LAST_RATE = 0.25, 0.1  # Of the training time, and of the first learning rate.
# Testing costs this many rankings of each test question, and weighing rules this many for a query.
_TEST_PASSES, _WEIGHED_QUESTIONS = 3, 150
_MEASURING_SECONDS = 1e-6  # To count a query's chain rules, for each edge and each further atom.


class _Trial(NamedTuple):
    """How well some settings do after a short training, and how fast they are."""

    flags: Flags
    reciprocals: Floats  # Of the validation answers' ranks.
    triple_seconds: float  # To train on one triple.
    question_seconds: float  # To rank the answers to one question.
    cost: float  # The mean of `Scorer.costs` over the questions.
    finishing_seconds: float

    def beats(self, other: "_Trial") -> bool:
        gains = self.reciprocals - other.reciprocals
        return bool(gains.mean() > gains.std() / math.sqrt(len(gains)))


@dataclasses.dataclass(frozen=True)
class Search:
    """Chooses every setting that is not `given`, so that a command ends after `budget` seconds."""

    given: Flags
    budget: float
    began: float  # By `time.monotonic`.

    def first_config(self) -> RuleConfig:
        """Returns the settings that the search starts from, before it has seen the graph."""
        return self._config(_FIRST)

    def choose(self, data: GraphDataset) -> RuleConfig:
        """Runs the search, and returns the settings to train with."""
        _log.info("Choosing settings, to finish in about %.0f s.", self.budget)
        best = self._first_trial(data)
        # A wider, slower model is behind at first, and ahead after a long training. So it need
        # only keep up in its trial, if there is time for many passes over the graph.
        is_small = _EPOCHS * len(data.splits["train"]) * best.triple_seconds < self.budget
        if is_small:
            best = self._better(data, best, _WIDER | _SLOWER, wins_tie=True)
        if (longer := self._lengthen(data, best)) is best:
            best = self._better(data, best, {"num_step": 2})
        else:
            best = longer
        best = self._better(data, best, {"no_norm": True})
        if not is_small:
            best = self._better(data, best, _WIDER)
        best = self._better(data, best, {"constants": False})
        if "rank" not in self.given:
            best = self._better(data, best, {"architecture": "neural_lp"})
        if "sharpness" not in self.given:
            best = self._better(data, best, {"loss": "likelihood"})
        config = self._config(best.flags | self._schedule(data, best))
        defaults = RuleConfig().flat() | self.given
        chosen = [f"--{name}={x}" for name, x in config.flat().items() if x != defaults[name]]
        _log.info("Chosen: %s", " ".join(chosen))
        return config

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - self.began

    def _config(self, flags: Flags) -> RuleConfig:
        """Puts the given flags over these, and turns off what those rule out."""
        flags = flags | self.given
        if flags["loss"] != "contrastive":
            flags |= dict.fromkeys(CONTRASTIVE_FLAGS, False)
        if flags.get("query_is_language"):
            flags |= {"constants": False, "answer_prior": False, "resplit": False}
        if flags.get("no_extra_facts"):
            flags["resplit"] = False
        return RuleConfig.from_flat(flags | self.given)

    def _first_trial(self, data: GraphDataset) -> _Trial:
        """Tries the first settings, and cheaper ones if the graph is too large for those."""
        flags, label = _FIRST | _from_graph(data), "The first settings"
        for cheaper in ({"max_degree": _SAMPLED_DEGREE}, {"num_step": 2}):
            try:
                return self._try(data, flags, label)
            except InputError:
                flags |= cheaper
        return self._try(data, flags, label)

    def _lengthen(self, data: GraphDataset, best: _Trial) -> _Trial:
        """Adds one atom after another to the rules, for as long as that helps."""
        for num_step in range(best.flags["num_step"] + 1, _MAX_NUM_STEP + 1):
            if (longer := self._better(data, best, {"num_step": num_step})) is best:
                break
            best = longer
        return best

    def _better(
        self, data: GraphDataset, best: _Trial, change: Flags, wins_tie: bool = False
    ) -> _Trial:
        """Tries a change if there is time for it, and returns the better of the two trials."""
        change = {name: value for name, value in change.items() if name not in self.given}
        is_late = self._elapsed > _SEARCH_SHARE * self.budget
        if is_late or best.reciprocals.min() == 1:
            return best
        label = " ".join(f"--{name}={value}" for name, value in change.items())
        try:
            if self._config(best.flags | change) == self._config(best.flags):
                return best
            trial = self._try(data, best.flags | change, label, best)
        except InputError as error:  # It does not fit the given flags, the memory or the time.
            _log.info("%s is not tried. %s", label, error)
            return best
        is_affordable = trial.finishing_seconds < self._finishing_limit(best)
        wins = not best.beats(trial) if wins_tie else trial.beats(best)
        return trial if is_affordable and wins else best

    def _finishing_limit(self, best: _Trial) -> float:
        return max(_FINISHING_SHARE * self.budget, _TIMING_NOISE * best.finishing_seconds)

    def _try(
        self, data: GraphDataset, flags: Flags, label: str, best: _Trial | None = None
    ) -> _Trial:
        config = self._config(flags)
        task = LinkPrediction(data, config)
        model = build_model(task.describe_model(), data.topics, config.data.seed)
        asked = task.questions("valid", _TRIAL_TRIPLES)
        scorer = task.scorer("valid", model.attention())
        cost = float(scorer.costs[asked.starts].mean())
        if best:
            walks = count_walks(task.graph, config.model.hops - 1)[-1][asked.starts].mean()
            if walks > _MAX_WALKS and config.model.num_step > best.flags["num_step"]:
                raise InputError("Its answers would have too many paths to list.")
            # Costs are upper bounds, which overstate longer rules most. So only a root is trusted.
            seconds = best.question_seconds * math.sqrt(cost / best.cost)
            if _finishing_seconds(data, scorer, seconds) > self._finishing_limit(best):
                raise InputError("It would need a higher --time_budget.")

        trainer = Trainer(model, config, task.subgraph_builder(), data.hides_answers)
        batches, ends, triples = _first_batches(task), [], 0.0
        for losses, _ in trainer.epoch(1, batches):
            ends.append(time.monotonic())
            triples += (len(ends) > 1) * len(losses) / (1 if data.vocabulary else 2)
            if ends[-1] - ends[0] > _TRIAL_SHARE * self.budget:
                break
        began = time.monotonic()
        ranks = task.evaluate("valid", model.attention(), _TRIAL_TRIPLES).filtered.reciprocal()
        seconds = (time.monotonic() - began) / len(ranks)
        _log.info("%s: validation MRR %.3f after %d steps.", label, ranks.mean(), len(ends))
        speeds = (ends[-1] - ends[0]) / triples, seconds
        return _Trial(flags, ranks, *speeds, cost, _finishing_seconds(data, scorer, seconds))

    def _schedule(self, data: GraphDataset, best: _Trial) -> Flags:
        """Returns the epochs that fit the rest of the budget."""
        available = len(data.splits["train"])
        seconds = _PLANNED_SHARE * self.budget - self._elapsed - best.finishing_seconds
        if seconds < (least := 3 * _TRIAL_SHARE * self.budget):
            total = self._elapsed + least + best.finishing_seconds
            _log.warning(
                "This graph needs about %.0f s. Raise --time_budget for better rules.", total
            )
            seconds = least
        planned = max(self.given.get("max_epoch", _EPOCHS), 1)
        # An epoch's evaluation asks two questions about each triple of three splits.
        affordable = int(_EVAL_SHARE * seconds / (planned * 6 * best.question_seconds))
        sample = self.given.get("eval_triples", max(affordable, _MIN_EVAL_TRIPLES))
        ranked = sum(len(data.splits[split][: sample or None]) for split in ("valid", "test"))
        eval_seconds = 3 * ranked * best.question_seconds
        triples = max(seconds / planned - eval_seconds, eval_seconds) / best.triple_seconds
        size = min(self.given.get("epoch_triples", math.ceil(triples)) or available, available)
        fitting = int(seconds / (size * best.triple_seconds + eval_seconds) + 0.5)
        epochs = self.given.get("max_epoch", min(max(fitting, 2), _MAX_EPOCHS))
        largest = max(len(data.splits[split]) for split in ("valid", "test"))
        return {
            "max_epoch": epochs,
            "min_epoch": epochs,
            "learning_rate_decay": round(_LAST_RATE ** (1 / max(epochs - 1, 1)), 3),
            "epoch_triples": size if size < available else 0,
            "eval_triples": sample if sample < largest else 0,
        }


def _from_graph(data: GraphDataset) -> Flags:
    """Returns the settings that need no trial."""
    triples = np.concatenate([data.edges, data.splits["train"]])
    has_hub = np.bincount(data.edges[:, ::2].ravel()).max(initial=0) > HUB_DEGREE
    return {
        "irreflexive": bool((triples[:, 0] != triples[:, 2]).all()),
        "max_degree": _SAMPLED_DEGREE if has_hub else 0,
        "resplit": data.hides_answers,
        # A batch is hidden from the graph, so it must be a small part of it.
        "batch_size": int(np.clip(len(data.splits["train"]) // 8, 4, 32)),
    }


def _first_batches(task: LinkPrediction) -> list[Questions]:
    batches = itertools.chain.from_iterable(map(task.batches, itertools.count(1)))
    return list(itertools.islice(batches, _TRIAL_STEPS))


def _finishing_seconds(data: GraphDataset, scorer: Scorer, question_seconds: float) -> float:
    """Estimates how long a run takes after its last epoch."""
    valid, test = (data.questions(data.splits[split]) for split in ("valid", "test"))
    calibrated = calibration_cost(scorer, valid) / scorer.costs[valid.starts].mean()
    queries = len(np.unique(valid.queries))
    questions = _TEST_PASSES * len(test.starts) + calibrated + _WEIGHED_QUESTIONS * queries
    edges = len(scorer.graph.targets) * (scorer.attention.hops - 1)
    return float(questions * question_seconds + _MEASURING_SECONDS * edges * queries)
