"""Train a PPO agent on a Gymnasium environment with vector observations.

It keeps the checkpoint that validates best, and tests that on fresh seeds. Started again, a run
resumes and keeps its settings."""

from typing import Any

from tfrl.agents.config import PPOConfig
from tfrl.bin import agents
from tfrl.flags import Given
from tfrl.settings import Settings
from tfrl.training.devices import memory_advice

COMMON_FLAGS = """
    config mode log_root exp_name json env steps seed lr discount_rate envs rollout_steps epochs
    clip
"""
DEFAULT_RECIPE = agents.DEFAULT_RECIPE


class Options(Settings):
    common: agents.AgentOptions = agents.AgentOptions()
    config: PPOConfig = PPOConfig()


@memory_advice("Lower --envs or --rollout_steps.")
def run(options: Options, given: Given) -> dict[str, Any]:
    return agents.run_agent("ppo", options.common, options.config, given)
