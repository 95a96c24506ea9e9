"""Train an IMPALA learner on a Gymnasium environment with vector observations.

It starts --actors processes, and replaces any that is killed. More may join from other hosts with
`tfrl impala-actor`. It keeps the checkpoint that validates best, and tests that on fresh seeds.
Started again, a run resumes and keeps its settings."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfrl.agents.config import ImpalaConfig
from tfrl.bin import agents
from tfrl.flags import Given
from tfrl.rpc.config import ListenConfig
from tfrl.settings import Settings
from tfrl.training.devices import memory_advice

if TYPE_CHECKING:
    from tfrl.agents.agent import Agent
    from tfrl.agents.envs import EnvFactory

COMMON_FLAGS = """
    config mode log_root exp_name json env steps seed lr discount_rate actors envs batch_size host
    port
"""
DEFAULT_RECIPE = agents.DEFAULT_RECIPE
DEFAULTS = {"port": 0}


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    common: agents.AgentOptions = agents.AgentOptions()
    config: ImpalaConfig = ImpalaConfig()
    listening: ListenConfig = ListenConfig()


@memory_advice("Lower --queue_unrolls, --batch_size or --unroll_length.")
def run(options: Options, given: Given) -> dict[str, Any]:
    def build(env_factory: "EnvFactory", config: ImpalaConfig, folder: Path) -> "Agent":
        from tfrl.agents.impala import Impala

        return Impala(env_factory, config, options.listening, folder)

    return agents.run_agent("impala", options.common, options.config, given, build)
