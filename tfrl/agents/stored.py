"""The policy in a run folder. Reading it needs no environment."""

import msgspec

from tfrl.agents.config import COMMANDS
from tfrl.agents.policy import Policy, Spaces
from tfrl.training.checkpoints import Checkpoint, Unreadable
from tfrl.training.solo import RunDir


def best_policy(run: RunDir) -> tuple[Policy, Checkpoint]:
    run.flags(*COMMANDS)
    best = run.best()
    try:
        spaces = msgspec.convert(best.metadata["spaces"], Spaces)
        return Policy(best.arrays, spaces, best.metadata["activation"]), best
    except (KeyError, msgspec.ValidationError):
        path = run.best_checkpoints.path(best.step)
        raise Unreadable(f"{path} holds no policy. Restore the run's own.") from None
