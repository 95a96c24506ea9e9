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
    from tfrl.agents.task import Task

DEFAULT_RECIPE = agents.DEFAULT_RECIPE
DEFAULTS = {"port": 0}


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    job: agents.Job = agents.Job()
    config: ImpalaConfig = ImpalaConfig()
    listening: ListenConfig = ListenConfig()


@memory_advice("Lower --queue_unrolls, --batch_size or --unroll_length.")
def run(options: Options, given: Given) -> dict[str, Any]:
    def build(task: "Task", config: ImpalaConfig, folder: Path) -> "Agent":
        from tfrl.agents.impala.learner import Impala

        return Impala(task, config, options.listening, folder)

    return agents.run_agent("impala", options.job, options.config, given, build)
