"""A rule run's figures on its test split, as `results.json` stores them."""

from pathlib import Path
from typing import Any, NamedTuple

from tfrl.files.documents import DictFormat

_FORMAT = DictFormat(
    "tfrl rule results", 1, {"figures": dict[str, Any], "per_relation": dict[str, dict[str, float]]}
)
_FILE = "results.json"
_RANKS = ("mrr", "hits@1", "hits@3", "hits@10")


class Result(NamedTuple):
    figures: dict[str, Any]
    per_relation: dict[str, dict[str, float]]

    def write(self, run: Path) -> None:
        _FORMAT.write(run / _FILE, self._asdict())

    @staticmethod
    def read(run: Path) -> "Result":
        content = _FORMAT.read(run / _FILE)
        for figures in (content["figures"], *content["per_relation"].values()):
            if missing := [name for name in _RANKS if not isinstance(figures.get(name), float)]:
                raise _FORMAT.damaged(run / _FILE, f"no {missing[0]}")
        return Result(*(content[name] for name in Result._fields))
