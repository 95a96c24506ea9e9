"""Acting with a trained agent."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tfrl.errors import InputError


class Policy:
    def __init__(self, run: str | os.PathLike[str]) -> None:
        """Loads the best checkpoint of a `dqn`, `ppo` or `impala` run."""
        from tfrl.agents.stored import best_policy
        from tfrl.run.solo import SoloRun

        self._policy, _ = best_policy(SoloRun(Path(run)))

    def act(self, observation: ArrayLike) -> Any:
        """The best action, ready for `env.step`. Rows of observations give an array of actions."""
        spaces = self._policy.spaces
        refusal = f"An observation must be {spaces.observations} finite numbers"
        try:
            given = np.asarray(observation, np.float32)
        except (TypeError, ValueError):
            raise InputError(f"{refusal}, but is a {type(observation).__name__}.") from None
        if given.ndim > 2 or given.shape[-1:] != (spaces.observations,):
            raise InputError(f"{refusal}, but has the shape {given.shape}.")
        if not np.isfinite(given).all():
            raise InputError(f"{refusal}, but holds NaN or infinity.")
        actions = spaces.for_environment(self._policy.best(np.atleast_2d(given)))
        return actions[0] if given.ndim == 1 else np.array(actions)
