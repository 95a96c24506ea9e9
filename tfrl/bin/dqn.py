"""Train a DQN agent on a Gymnasium environment with vector observations and discrete actions.

It keeps the checkpoint that validates best, and tests that on fresh seeds. Started again, a run
resumes and keeps its settings."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfrl.agents.config import DQNConfig
from tfrl.bin import agents
from tfrl.flags import Given
from tfrl.settings import Settings
from tfrl.training.devices import memory_advice

if TYPE_CHECKING:
    from tfrl.agents.agent import Agent
    from tfrl.agents.envs import EnvFactory

COMMON_FLAGS = """
    config mode log_root exp_name json env steps seed lr discount_rate double dueling bsize rmsize
"""
DEFAULT_RECIPE = agents.DEFAULT_RECIPE


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    common: agents.AgentOptions = agents.AgentOptions()
    config: DQNConfig = DQNConfig()


@memory_advice("Lower --rmsize, --bsize or --round_updates.")
def run(options: Options, given: Given) -> dict[str, Any]:
    def build(env_factory: "EnvFactory", config: DQNConfig, folder: Path) -> "Agent":
        from tfrl.agents.dqn import DQN

        return DQN(env_factory, config)

    return agents.run_agent("dqn", options.common, options.config, given, build)
