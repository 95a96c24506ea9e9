"""Show a critic server's health, updates, loss, replay size and lag.

It asks --critic_address, else the server of LOG_ROOT/EXP_NAME. The exit status is 1 if the server
is absent or its learner keeps dying."""

import dataclasses
from typing import Any

from tfrl.bin.flags import Given
from tfrl.critic.config import CriticAddress
from tfrl.critic.local import located
from tfrl.errors import Error
from tfrl.run.folder import RunLocation
from tfrl.settings import Settings

DEFAULTS = {"critic_wait_seconds": 5.0}


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    location: RunLocation = RunLocation()
    server: CriticAddress = CriticAddress()


def run(options: Options, given: Given) -> dict[str, Any]:
    from tfrl.critic.client import inspect

    server = located(options.server, options.location.path)
    status, is_serving = inspect(server)
    print(
        f"{server.critic_address}: {'SERVING' if is_serving else 'NOT_SERVING'}\n"
        f"updates      {status.updates:,}\n"
        f"loss         {status.loss:.4g}\n"
        f"replay size  {status.replay_size:,} of {status.episodes:,} episodes added\n"
        f"lag          {status.lag:,} updates"
    )
    if not is_serving:
        raise Error("The server takes no more episodes. Its log says why.")
    return status._asdict() | {"address": server.critic_address}
