"""The policy in a run folder. Reading it needs no environment."""

import msgspec

from tfrl.agents.config import COMMANDS
from tfrl.agents.policy import Policy, Spaces
from tfrl.run.checkpoints import Checkpoint, Unreadable
from tfrl.run.solo import SoloRun


def best_policy(run: SoloRun) -> tuple[Policy, Checkpoint]:
    run.flags(*COMMANDS)
    best = run.best()
    try:
        spaces = msgspec.convert(best.note["spaces"], Spaces)
        return Policy(best.arrays, spaces, best.note["activation"]), best
    except (KeyError, msgspec.ValidationError):
        path = run.best_checkpoints.path(best.step)
        raise Unreadable(f"{path} holds no policy. Restore the run's own.") from None
