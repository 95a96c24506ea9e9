"""Train a DQN agent on a Gymnasium environment with discrete actions.

It keeps the checkpoint that validates best, and tests that on fresh seeds. Started again, a run
resumes and keeps its settings."""

from typing import Any

from tfrl.agents import jobs
from tfrl.bin import agents
from tfrl.flags import Given
from tfrl.training.devices import memory_advice

COMMON_FLAGS = """
    config mode log_root exp_name json env env_kwargs init_from steps seed lr discount_rate
    double dueling bsize rmsize
"""
DEFAULT_RECIPE = jobs.DEFAULT_RECIPE
Options = jobs.DQNOptions


@memory_advice("Lower --rmsize, --bsize or --round_updates.")
def run(options: Options, given: Given) -> dict[str, Any]:
    return agents.run_agent("dqn", options, given)
