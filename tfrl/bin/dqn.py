"""Train a DQN agent on a Gymnasium environment with vector observations and discrete actions.

It keeps the checkpoint that validates best, and tests that on fresh seeds. Started again, a run
resumes and keeps its settings."""

from typing import Any

from tfrl.agents.config import DQNConfig
from tfrl.bin import agents
from tfrl.flags import Given
from tfrl.settings import Settings
from tfrl.training.devices import memory_advice

COMMON_FLAGS = """
    config mode log_root exp_name json env steps seed lr discount_rate double dueling bsize rmsize
"""
DEFAULT_RECIPE = agents.DEFAULT_RECIPE


class Options(Settings):
    common: agents.AgentOptions = agents.AgentOptions()
    config: DQNConfig = DQNConfig()


@memory_advice("Lower --rmsize, --bsize or --round_updates.")
def run(options: Options, given: Given) -> dict[str, Any]:
    return agents.run_agent("dqn", options.common, options.config, given)
