"""Play for a `tfrl impala` learner until its training is done.

The learner says how to play. If it restarts, the actor joins it again."""

from typing import Any

from tfrl.agents.config import env_kwargs_setting, env_setting
from tfrl.flags import Given, require
from tfrl.rpc.config import Credentials
from tfrl.settings import Settings, setting
from tfrl.training.imports import require_extra


class Options(Settings):
    learner_address: str = setting(
        "", "The learner's HOST:PORT, as in its log and its file `address`."
    )
    env: str = env_setting()
    env_kwargs: str = env_kwargs_setting()
    credentials: Credentials = Credentials()
    wait_seconds: float = setting(60.0, "How long to wait for an absent learner.", at_least=0)


def run(options: Options, given: Given) -> dict[str, Any]:
    require(learner_address=options.learner_address)
    require_extra("agents", "gymnasium")
    from tfrl.agents.envs import EnvFactory
    from tfrl.agents.impala_rpc import ImpalaActor
    from tfrl.rpc.client import Connection

    env_factory = EnvFactory(options.env, env_kwargs=options.env_kwargs)
    address, credentials = options.learner_address, options.credentials
    connection = Connection("learner", address, options.wait_seconds, credentials)
    actor = ImpalaActor(env_factory, connection)
    actor.run()
    print(f"Training is done. This actor played {actor.steps:,} steps.")
    return {"steps": actor.steps}
