"""Testing a policy beside the baselines, on a pool that its training never met."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfrl.applications.active_learning.config import RunConfig
from tfrl.applications.active_learning.corpus import Shares
from tfrl.applications.active_learning.environment import Setting
from tfrl.applications.active_learning.selection import (
    BASELINES,
    Chooser,
    Purpose,
    Query,
    episode,
    in_threads,
)
from tfrl.applications.active_learning.tagger import write_tagger
from tfrl.files.documents import DictFormat

_QUERIES = DictFormat("tfrl active learning queries", 1)
Rows = list[dict[str, Any]]


def deploy(
    policy: Chooser,
    setting: Setting,
    shares: Shares,
    places: Sequence[int],
    config: RunConfig,
    folder: Path,
) -> dict[str, list[Rows]]:
    """For each method and episode, a row per query. `places` are the sheet's in the corpus."""
    methods = {"policy": policy, **BASELINES}

    def played(number: int) -> dict[str, Rows]:
        start = setting.start(shares.deployment, [config.seed, Purpose.DEPLOYMENT, number])
        rows = {}
        for name, choose in methods.items():
            rows[name] = [_row(x, start.accuracy, shares, places) for x in episode(start, choose)]
        return rows

    paired = in_threads(played, config.episode_test)
    by_method = {name: [rows[name] for rows in paired] for name in methods}
    _QUERIES.write(folder / "queries.json", {"methods": by_method})
    chosen = [places.index(place) for row in paired[0]["policy"] for place in row["chosen"]]
    write_tagger(setting.sheet, chosen, folder / "tagger.crfsuite")
    return by_method


def _row(query: Query, first: float, shares: Shares, places: Sequence[int]) -> dict[str, Any]:
    state, setting = query.state, query.state.setting
    chosen = [query.choice.place] if query.choice else list(state.labelled)
    return {
        "chosen": [places[place] for place in chosen],
        "cost": int(setting.costs[chosen].sum()),
        "tokens": int(setting.sheet.lengths[chosen].sum()),
        "q": query.choice and query.choice.q,
        "cumulative_reward": state.accuracy - first,
        "valid_accuracy": state.accuracy,
        "test_accuracy": float(state.tagger.accuracies(shares.test).mean()),
    }
