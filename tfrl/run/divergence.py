"""Steps that are skipped because their loss or gradient is not finite."""

import logging

from tfrl.errors import Error

_log = logging.getLogger(__name__)

LONGEST_STREAK = 10


class NotFinite(Error):
    """A step cannot be taken, and is skipped."""


class Streak:
    """Of skipped steps in a row. Weights that cause one must not be saved."""

    def __init__(self, rate_flag: str) -> None:
        self._rate_flag = rate_flag
        self.length = 0

    def count(self, step: int, is_finite: bool, longest: int = LONGEST_STREAK) -> None:
        self.length = 0 if is_finite else self.length + 1
        if self.length:
            _log.warning("Step %d is skipped: its loss or gradient is not finite.", step)
        if self.length >= longest:
            raise Error(
                f"Training diverged: the loss or gradient is not finite from step"
                f" {step - self.length + 1} to step {step}. Start again with a lower"
                f" {self._rate_flag}; if that fails at once, remove the newest checkpoint first."
            )
