"""A trained policy on the user's own pool: which sequences to label next."""

import collections
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfrl.applications.active_learning import corpus
from tfrl.applications.active_learning.config import COMMAND, Budget, RunConfig
from tfrl.applications.active_learning.environment import Setting, State
from tfrl.applications.active_learning.inputs import Encoder
from tfrl.applications.active_learning.network import QNetwork
from tfrl.applications.active_learning.q_function import QFunction
from tfrl.applications.active_learning.reweighting import weigher
from tfrl.applications.active_learning.selection import Policy
from tfrl.applications.active_learning.sheet import Sentence, Sheet, ranked_labels
from tfrl.errors import InputError
from tfrl.text.vocabulary import Vocabulary
from tfrl.training.solo import RunDir

_log = logging.getLogger(__name__)

# A run's values describe the files that it was trained on, and say nothing about the user's pool.
_FILE_FLAGS = ("encoding", "pool_format")


def pick(
    folder: Path, overrides: Mapping[str, Any], pool_path: str, labelled_path: str, count: int
) -> list[dict[str, Any]]:
    """The best first. Repeats, and sequences that are labelled already, are passed over."""
    run = RunDir(folder)
    stored = {name: x for name, x in run.flags(COMMAND).items() if name not in _FILE_FLAGS}
    config, best = RunConfig.from_flat({**stored, **overrides}), run.best()
    labelled = corpus.read_labelled(labelled_path, config.files.encoding) if labelled_path else []
    indices: dict[tuple[str, ...], int] = {}
    for index, sentence in enumerate(corpus.read_unlabelled(pool_path, config)):
        indices.setdefault(sentence.tokens, index)
    done = {sentence.tokens for sentence in labelled}
    if not (pool := [Sentence(tokens) for tokens in indices if tokens not in done]):
        raise InputError(f"Every sequence of {pool_path} is labelled already. Give another pool.")
    if not labelled:
        _log.info("With nothing labelled there is no tagger yet, so these are drawn at random.")
        drawn = np.random.default_rng(config.seed).permutation(len(pool))
        ranked = [(place, None) for place in drawn[: count or config.spending.init]]
    else:
        vocabulary, trained = Vocabulary.read(folder / "vocab", "utf-8"), best.metadata["labels"]
        sheet = Sheet(pool + labelled, _columns(trained, ranked_labels(labelled)))
        q = QFunction(QNetwork(config.architecture, len(vocabulary), len(trained)), 0)
        encoder = Encoder(sheet, vocabulary, len(trained), config.architecture)
        state = _state(sheet, len(pool), config.spending)
        values = Policy(q, encoder, q.stored(best)).values(state)
        order = np.argsort(-values, kind="stable")[: count or 1]
        ranked = [(state.candidates[n], values[n].item()) for n in order]
    return [{"index": indices[pool[n].tokens], "tokens": pool[n].tokens, "q": x} for n, x in ranked]


def _state(sheet: Sheet, pool: int, spending: Budget) -> State:
    """Once the budget is spent, each query is taken for the last."""
    setting, labelled = Setting(sheet, spending, weigher("none", [])), range(pool, len(sheet.words))
    spent, costs = setting.costs[pool:].sum(), setting.costs[:pool]
    budget = spending.budget if spending.budget >= spent + costs.min() else spent + costs.max()
    return State(setting, tuple(range(pool)), tuple(labelled), (), None, budget)


def _columns(trained: Sequence[str], own: Sequence[str]) -> list[str]:
    """A label keeps its column of the trellis. New ones take unused columns, in order."""
    new = collections.deque(label for label in own if label not in trained)
    if new:
        _log.warning("The policy was trained without the labels %s.", ", ".join(new))
    return [x if x in own or not new else new.popleft() for x in trained] + list(new)
