"""Show a critic server's health, id, updates, loss, replay size, lag and schema.

It asks the server at --critic_address, or by default the server of LOG_ROOT/EXP_NAME. The exit
status is 1 if the server does not answer, has a different critic from --critic_id, or keeps
crashing. It is 2 if no address is given and the run has no server."""

from typing import Any

from tfrl.critic.config import OWN_CRITIC, CriticAddress
from tfrl.critic.local_server import find_server, own_critic_id
from tfrl.critic.types import Schema
from tfrl.errors import Error
from tfrl.flags import Given
from tfrl.settings import Settings
from tfrl.training.run_dir import RunLocation

DEFAULTS = {"critic_wait_seconds": 5.0}


class Options(Settings):
    location: RunLocation = RunLocation()
    server: CriticAddress = CriticAddress()


def run(options: Options, given: Given) -> dict[str, Any]:
    from tfrl.critic.client import query_server

    server = find_server(options.server, options.location.path)
    status, critic_id, schema, is_serving = query_server(server)
    print(
        f"{server.critic_address}: {'SERVING' if is_serving else 'NOT_SERVING'}\n"
        f"critic id    {critic_id}\n"
        f"updates      {status.updates:,}\n"
        f"loss         {status.loss:.4g}\n"
        f"replay size  {status.replay_size:,} of {status.episodes:,} episodes added\n"
        f"lag          {status.lag:,} updates\n"
        f"schema       {schema or 'none, until a client connects'}"
    )
    expected = server.critic_id
    if expected == OWN_CRITIC:
        expected = own_critic_id(options.location.path) or expected
    if expected and critic_id != expected:
        raise Error(f"The server has a different critic from --critic_id={server.critic_id}.")
    if not is_serving:
        raise Error("The server takes no more episodes. Its log says why.")
    result = status._asdict() | {"address": server.critic_address, "critic_id": critic_id}
    return result | {"schema": schema and _as_json(schema)}


def _as_json(schema: Schema) -> dict[str, Any]:
    """Returns the fields of the schema's message."""
    names = "state_features", "candidate_features"
    return vars(schema) | {name: [x._asdict() for x in getattr(schema, name)] for name in names}
