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
    from tfrl.agents.task import Task

DEFAULT_RECIPE = agents.DEFAULT_RECIPE


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    job: agents.Job = agents.Job()
    config: DQNConfig = DQNConfig()


@memory_advice("Lower --rmsize, --bsize or --round_updates.")
def run(options: Options, given: Given) -> dict[str, Any]:
    def build(task: "Task", config: DQNConfig, folder: Path) -> "Agent":
        from tfrl.agents.dqn import DQN

        return DQN(task, config)

    return agents.run_agent("dqn", options.job, options.config, given, build)
