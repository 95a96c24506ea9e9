"""The epoch in progress, which can be saved after any step and taken up again."""

import dataclasses
import hashlib
import json
import logging
import time
from typing import Any

import numpy as np

from tfrl.rules.config import RunConfig
from tfrl.rules.data.graph import Floats
from tfrl.training.checkpoints import Checkpoint, CheckpointManager, Unreadable, values

_log = logging.getLogger(__name__)

_LOSSES = "epoch/losses"
_FREE = ("datadir", "max_epoch", "min_epoch", "print_per_batch")  # These change no step.


@dataclasses.dataclass
class Tally:
    step: int  # Of the run.
    batches: int = 0
    skipped_steps: int = 0
    seconds: float = 0.0


class Epoch:
    def __init__(
        self,
        keeper: CheckpointManager,
        variables: dict[str, Any],
        step: int,
        config: RunConfig,
        data: str,
    ) -> None:
        """A saved part is taken up only if it began with these weights, settings and data."""
        self._keeper, self._variables = keeper, variables
        settings = {name: x for name, x in config.flat().items() if name not in _FREE}
        digest = hashlib.sha256(json.dumps([step, data, settings], sort_keys=True).encode())
        for array in values(variables).values():
            digest.update(array.tobytes())
        self._start = digest.hexdigest()
        self.tally, self._losses = Tally(step), [np.zeros(0, np.float32)]
        self.saved = 0  # Batches.
        self._take_up()
        self._last = time.perf_counter()

    @property
    def losses(self) -> Floats:
        """Of each question so far, except those of skipped steps."""
        return np.concatenate(self._losses)

    def add(self, losses: Floats) -> bool:
        """Returns whether the step was applied."""
        tally, is_finite = self.tally, bool(np.isfinite(losses).all())
        began, self._last = self._last, time.perf_counter()
        tally.step += 1
        tally.batches += 1
        tally.skipped_steps += not is_finite
        tally.seconds += self._last - began
        self._losses += [losses] * is_finite
        return is_finite

    def save(self) -> None:
        arrays = values(self._variables) | {_LOSSES: self.losses}
        note = {"start": self._start, "tally": vars(self.tally)}
        self._keeper.save(Checkpoint(self.tally.step, arrays, note))
        self.saved = self.tally.batches

    def _take_up(self) -> None:
        try:
            part = self._keeper.latest()
        except Unreadable:
            _log.warning("What %s holds is damaged. The epoch starts again.", self._keeper.folder)
            return
        if part and part.metadata["start"] == self._start:
            part.restore(self._variables)
            self.tally, self._losses = Tally(**part.metadata["tally"]), [part.arrays[_LOSSES]]
            self.saved = self.tally.batches
            _log.info("Resuming within an epoch, after its batch %d.", self.saved)
