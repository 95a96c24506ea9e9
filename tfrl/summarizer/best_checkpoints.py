"""Choosing a summarizer's best checkpoints from the scores that the eval job gives them."""

import contextlib
import logging
from pathlib import Path

import msgspec

from tfrl.files.documents import Damaged, Format
from tfrl.summarizer.config import Metric
from tfrl.training.checkpoints import Checkpoint, CheckpointManager, Unreadable
from tfrl.training.run_dir import run_flags

_log = logging.getLogger(__name__)

Scores = dict[str, float]

KL_EXCESS, ROUGE_EXCESS = "kl_excess", "rouge_drop_excess"
# The scores that say by how much a checkpoint is beyond a limit, with the flags that set those.
LIMITS = {KL_EXCESS: "kl_target", ROUGE_EXCESS: "max_rouge_drop"}
_KEPT = 3
_PRECEDENCE: tuple[Metric, ...] = ("reward", "rougeL", "loss")


class _State(msgspec.Struct, kw_only=True):
    """What the eval job remembers, in `eval/state.json`."""

    objective: str  # Checkpoints that were trained by another objective are not ranked with these.
    eval_fingerprint: str = msgspec.field(name="yardstick")  # Of the data and decoding settings.
    since_best: int  # How many checkpoints have been scored after the best one.
    last_step: int  # The last step that was scored, or -1.
    # When each checkpoint that could not be scored was saved. If it is saved again, it is retried.
    passed_over: dict[int, float] | None = None
    last_scores: Scores = msgspec.field(name="last_figures")
    metrics: list[Metric]  # All that an eval job of this run has been asked to rank by.
    scores: dict[int, Scores]  # Of the kept checkpoints, by step.

    def is_consistent(self) -> bool:
        if not self.scores:
            return self.last_step < 0 and not self.since_best
        needed = set(self.metrics)
        return bool(self.metrics) and all(needed <= set(each) for each in self.scores.values())


_FORMAT = Format("tfrl eval state", 1, _State)


class BestCheckpoints:
    """Keeps the best three checkpoints by each metric that the run has been ranked by.

    It reads its state from the run's `eval` folder, and writes each change back at once.
    """

    def __init__(self, folder: Path) -> None:
        self.checkpoints = CheckpointManager(folder, "bestmodel", "checkpoint_best")
        self._file = folder / "state.json"
        self.state = _read_state(self._file)

    @property
    def deciding_metric(self) -> Metric:
        """The metric that decides which checkpoint is used: reward, else ROUGE-L, else loss."""
        return next((metric for metric in _PRECEDENCE if metric in self.state.metrics), "loss")

    @property
    def steps(self) -> list[int]:
        return sorted(self.state.scores)

    def ranking(self, metric: Metric | None = None) -> list[int]:
        """Returns the best three steps, best first. Of two equal ones, the earlier is better.

        Those beyond one of the `LIMITS` come last, with the nearest first.
        """
        metric = metric or self.deciding_metric
        sign, scores = 1 if metric == "loss" else -1, self.state.scores

        def badness(step: int) -> tuple[float, ...]:
            return *(scores[step].get(name, 0.0) for name in LIMITS), sign * scores[step][metric]

        return sorted(self.steps, key=badness)[:_KEPT]

    def warn_if_beyond_limits(self, step: int) -> None:
        """Warns that a checkpoint which is to be used has moved too far from the starting model."""
        for name, flag in LIMITS.items():
            if excess := self.state.scores[step].get(name):
                _log.warning(
                    "Even the best checkpoint, of step %d, is beyond --%s by %.2f. Read its"
                    " summaries, and if they are poor, train again with a lower --kl_target.",
                    *(step, flag, excess),
                )

    def rank_by(self, metric: Metric) -> None:
        """Keeps the best checkpoints by this metric too, from now on."""
        if metric not in self.state.metrics:
            self.state.metrics.append(metric)
        self._commit()

    def offer(self, checkpoint: Checkpoint, objective: str, scores: Scores) -> None:
        """Records a checkpoint's scores, and keeps a copy of it if it is among the best.

        A new objective starts the ranking afresh, and the old one's best move to `earlier/`.
        """
        state, step = self.state, checkpoint.step
        if objective != state.objective:
            self._set_aside(self.steps)
            state.objective, state.scores = objective, {}
        telling = "loss" if "loss" in scores else "reward"  # Prompts alone give no loss.
        is_kept = state.scores.get(step, {}).get(telling) == scores[telling]
        state.scores[step] = scores
        self._forget_unscored_metrics()
        state.last_step, state.last_scores = step, scores
        state.since_best = 0 if self.ranking()[0] == step else state.since_best + 1
        if step in self._wanted() and not is_kept:
            self.checkpoints.write(checkpoint)
        self._commit()

    def pass_over(self, step: int, saved_at: float) -> None:
        """Records that a checkpoint cannot be scored, for a trainer that waits for its score."""
        self.state.passed_over = (self.state.passed_over or {}) | {step: saved_at}
        self._commit()

    def has_tried(self, step: int, saved_at: float) -> bool:
        """Tells whether that checkpoint has been scored or passed over."""
        return self.state.last_step >= step or (self.state.passed_over or {}).get(step) == saved_at

    def unscored(self, eval_fingerprint: str) -> list[int]:
        """Returns the kept steps that lack a score on this data, as after a crash."""
        known = self.state.scores if eval_fingerprint == self.state.eval_fingerprint else {}
        return [step for step in self.checkpoints.steps() if step not in known]

    def rescore(self, eval_fingerprint: str, objective: str, scores: dict[int, Scores]) -> None:
        """Takes the scores of the `unscored` steps. On other data, the ranking starts over."""
        state = self.state
        if eval_fingerprint != state.eval_fingerprint:
            self._set_aside(self.checkpoints.steps() if state.eval_fingerprint else [])
            state.eval_fingerprint, state.scores = eval_fingerprint, {}
            state.last_step, state.since_best = -1, 0
        state.objective = objective
        state.scores |= scores
        self._forget_unscored_metrics()

    def _forget_unscored_metrics(self) -> None:
        """Stops ranking by a metric that the data cannot give, as prompts alone give no loss."""
        state = self.state
        state.metrics = [m for m in state.metrics if all(m in x for x in state.scores.values())]

    def go_back_to(self, step: int) -> None:
        """Records that training goes on from a kept step, so that later steps will come again."""
        state = self.state
        state.last_step, state.last_scores, state.since_best = step, state.scores[step], 0
        self._commit()

    def _set_aside(self, steps: list[int]) -> None:
        """Copies kept checkpoints to `earlier/`, before a new ranking may remove them."""
        earlier = CheckpointManager(self.checkpoints.folder / "earlier", "bestmodel")
        for step in steps:
            with contextlib.suppress(Unreadable):
                earlier.write(self.checkpoints.read(step))

    def _wanted(self) -> set[int]:
        return {step for metric in self.state.metrics for step in self.ranking(metric)}

    def _commit(self) -> None:
        """Writes the state before removing checkpoints, so that it names only files that exist."""
        self.state.scores = {step: self.state.scores[step] for step in sorted(self._wanted())}
        _FORMAT.write(self._file, self.state)
        self.checkpoints.keep_best(self.ranking(), also=self.steps)


def _read_state(file: Path) -> _State:
    if file.exists():
        with contextlib.suppress(Damaged):
            if (state := _FORMAT.read(file)).is_consistent():
                return state
        command = f"tfrl eval --once {run_flags(file.parent.parent)}"
        _log.warning("%s is damaged. `%s` ranks the best checkpoints again.", file, command)
    return _State(
        objective="",
        eval_fingerprint="",
        since_best=0,
        last_step=-1,
        passed_over={},
        last_scores={},
        metrics=[],
        scores={},
    )
