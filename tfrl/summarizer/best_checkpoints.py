"""The eval job's memory: the best checkpoints so far, and how far it has come."""

import contextlib
import logging
from pathlib import Path
from typing import Any, Literal

from tfrl.files.documents import Damaged, DictFormat
from tfrl.training.checkpoints import Checkpoint, CheckpointManager, Unreadable
from tfrl.training.run_dir import run_flags

_log = logging.getLogger(__name__)

Figures = dict[str, float]
_FORMAT = DictFormat(
    "tfrl eval state",
    1,
    {
        "objective": str,
        "yardstick": str,
        "since_best": int,
        "last_step": int,
        "passed_over": dict[int, float] | None,
        "last_figures": Figures,
        "metrics": list[Literal["reward", "rougeL", "loss"]],
        "scores": dict[int, Figures],
    },
)
_KEPT = 3
_SIGNS = {"reward": -1, "rougeL": -1, "loss": 1}  # In order of precedence.


class BestModels:
    """Keeps the best three by each metric that an eval job of this run has been asked to use."""

    def __init__(self, folder: Path) -> None:
        self.keeper = CheckpointManager(folder, "bestmodel", "checkpoint_best")
        self._file = folder / "state.json"
        state = _state(self._file)
        self.objective: str = state.get("objective", "")
        self.eval_fingerprint: str = state.get("yardstick", "")  # What the scores were taken on.
        self.since_best: int = state.get("since_best", 0)  # Checkpoints scored after the best.
        self.last_step: int = state.get("last_step", -1)
        # When each checkpoint that could not be scored was saved. It may be saved again.
        self._passed_over: dict[int, float] = state.get("passed_over") or {}
        self.last_figures: Figures = state.get("last_figures", {})
        self._metrics: list[str] = state.get("metrics", [])
        self._scores: dict[int, Figures] = state.get("scores", {})

    @property
    def metric(self) -> str:
        return min(self._metrics, key=list(_SIGNS).index, default="loss")

    @property
    def steps(self) -> list[int]:
        return sorted(self._scores)

    def ranking(self, metric: str = "") -> list[int]:
        """The best steps, best first."""
        metric = metric or self.metric
        return sorted(self.steps, key=lambda s: _SIGNS[metric] * self._scores[s][metric])[:_KEPT]

    def has_tried(self, step: int, saved_at: float) -> bool:
        return self.last_step >= step or self._passed_over.get(step) == saved_at

    def pass_over(self, step: int, saved_at: float) -> None:
        """Record that a checkpoint cannot be scored, for a trainer that waits for its score."""
        self._passed_over[step] = saved_at
        self._commit()

    def keep_by(self, metric: str) -> None:
        self._metrics += [metric] * (metric not in self._metrics)
        self._commit()

    def unscored(self, eval_fingerprint: str) -> list[int]:
        """The kept checkpoints that lack such a score, as after a crash or a lost state."""
        known = self._scores if eval_fingerprint == self.eval_fingerprint else {}
        return [step for step in self.keeper.steps() if step not in known]

    def take_up(self, eval_fingerprint: str, objective: str, scores: dict[int, Figures]) -> None:
        """Scores of `unscored` ones. On other data, the latest step must be scored again."""
        if eval_fingerprint != self.eval_fingerprint:
            self._set_aside(self.keeper.steps() if self.eval_fingerprint else [])
            self.eval_fingerprint, self._scores, self.last_step, self.since_best = (
                eval_fingerprint,
                {},
                -1,
                0,
            )
        self.objective = objective
        self._scores |= scores

    def go_back_to(self, step: int) -> None:
        """Training has, so later steps will come again."""
        self.last_step, self.last_figures, self.since_best = step, self._scores[step], 0
        self._commit()

    def offer(self, checkpoint: Checkpoint, objective: str, figures: Figures) -> None:
        """A new objective starts the list afresh; the old one's best move to `earlier/`."""
        if objective != self.objective:
            self._set_aside(self.steps)
            self.objective, self._scores = objective, {}
        is_kept = self._scores.get(checkpoint.step, {}).get("loss") == figures["loss"]
        self._scores[checkpoint.step] = figures
        self.last_step, self.last_figures = checkpoint.step, figures
        self.since_best = 0 if self.ranking()[0] == checkpoint.step else self.since_best + 1
        if checkpoint.step in self._wanted() and not is_kept:
            self.keeper.write(checkpoint)
        self._commit()

    def _set_aside(self, steps: list[int]) -> None:
        """Copy kept checkpoints to `earlier/`, before a new ranking may remove them."""
        for step in steps:
            with contextlib.suppress(Unreadable):
                CheckpointManager(self.keeper.folder / "earlier", "bestmodel").write(
                    self.keeper.read(step)
                )

    def _wanted(self) -> set[int]:
        return {step for metric in self._metrics for step in self.ranking(metric)}

    def _commit(self) -> None:
        """The state names only files that exist, so it is written before any are removed."""
        self._scores = {step: self._scores[step] for step in sorted(self._wanted())}
        state = {
            "objective": self.objective,
            "yardstick": self.eval_fingerprint,
            "since_best": self.since_best,
            "last_step": self.last_step,
            "passed_over": self._passed_over,
            "last_figures": self.last_figures,
            "metrics": self._metrics,
            "scores": self._scores,
        }
        _FORMAT.write(self._file, state)
        best = self.ranking()[:1]
        self.keeper.keep([step for step in self.steps if step not in best] + best)


def _is_consistent(state: dict[str, Any]) -> bool:
    if not state["scores"]:
        return bool(state["last_step"] < 0 and not state["since_best"])
    needed = {"loss", *state["metrics"]}
    return bool(state["metrics"]) and all(needed <= set(x) for x in state["scores"].values())


def _state(file: Path) -> dict[str, Any]:
    if not file.exists():
        return {}
    with contextlib.suppress(Damaged):
        if _is_consistent(state := _FORMAT.read(file)):
            return state
    command = f"tfrl eval --once {run_flags(file.parent.parent)}"
    _log.warning("%s is damaged. `%s` ranks the best checkpoints again.", file, command)
    return {}
