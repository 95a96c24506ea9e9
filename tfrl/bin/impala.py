"""Train an IMPALA learner on a Gymnasium environment.

It starts --actors processes, and replaces any that is killed. More may join from other hosts with
`tfrl impala-actor`. It keeps the checkpoint that validates best, and tests that on fresh seeds.
Started again, a run resumes and keeps its settings."""

from typing import Any

from tfrl.agents import jobs
from tfrl.bin import agents
from tfrl.flags import Given
from tfrl.training.devices import memory_advice

COMMON_FLAGS = """
    config mode log_root exp_name json env env_kwargs init_from steps seed lr discount_rate
    actors envs batch_size host port
"""
DEFAULT_RECIPE = jobs.DEFAULT_RECIPE
DEFAULTS = {"port": 0}
Options = jobs.ImpalaOptions


@memory_advice("Lower --queue_unrolls, --batch_size or --unroll_length.")
def run(options: Options, given: Given) -> dict[str, Any]:
    return agents.run_agent("impala", options, given)
