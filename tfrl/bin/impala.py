"""Train an IMPALA learner on a Gymnasium environment with vector observations.

It starts --actors processes, and replaces any that is killed. More may join from other hosts with
`tfrl impala-actor`. It keeps the checkpoint that validates best, and tests that on fresh seeds.
Started again, a run resumes and keeps its settings."""

from typing import Any

from tfrl.agents.config import ImpalaConfig
from tfrl.bin import agents
from tfrl.flags import Given
from tfrl.rpc.config import ListenConfig
from tfrl.settings import Settings
from tfrl.training.devices import memory_advice

COMMON_FLAGS = """
    config mode log_root exp_name json env steps seed lr discount_rate actors envs batch_size host
    port
"""
DEFAULT_RECIPE = agents.DEFAULT_RECIPE
DEFAULTS = {"port": 0}


class Options(Settings):
    common: agents.AgentOptions = agents.AgentOptions()
    config: ImpalaConfig = ImpalaConfig()
    listening: ListenConfig = ListenConfig()


@memory_advice("Lower --queue_unrolls, --batch_size or --unroll_length.")
def run(options: Options, given: Given) -> dict[str, Any]:
    return agents.run_agent("impala", options.common, options.config, given, options.listening)
