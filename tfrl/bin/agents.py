"""What `dqn`, `ppo` and `impala` share: finding a run's settings, training it, and testing it."""

import dataclasses
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from tfrl.agents.config import AgentConfig, run_kind
from tfrl.bin.flags import flags_for_mode, shipped_recipe
from tfrl.errors import InputError
from tfrl.flags import Given
from tfrl.rpc.config import ListenConfig
from tfrl.settings import Settings, setting
from tfrl.training.devices import CPU, start_tensorflow
from tfrl.training.imports import require_extra
from tfrl.training.processes import stop_requests

if TYPE_CHECKING:
    from tfrl.agents.agent import Agent
    from tfrl.agents.task import Task

_log = logging.getLogger(__name__)

Config = TypeVar("Config", bound=AgentConfig)
DEFAULT_RECIPE = "the one named like --env, else the defaults below"
_EVAL_FLAGS = ("env", "max_episode_steps", "seed")


@dataclasses.dataclass(frozen=True)
class Job(Settings):
    mode: str = setting(
        "train", "`eval` only tests the best checkpoint.", choices=("train", "eval")
    )
    log_root: str = setting("runs", "The folder that holds runs.")
    exp_name: str = setting("", "This run's folder within it; if unset, like dqn-CartPole-v1.")
    eval_episodes: int = setting(100, "Episodes in the test of the best checkpoint.", at_least=1)
    gpu_num: int = setting(CPU, "A GPU's number; -1 takes the CPU.", at_least=CPU)


def run_agent(
    command: str,
    job: Job,
    asked: Config,
    given: Given,
    build: "Callable[[Task, Config, Path], Agent]",
) -> dict[str, Any]:
    require_extra("agents", "gymnasium", "tensorflow_probability", "tf_keras")
    name = job.exp_name or f"{command}-{re.sub(r'[^A-Za-z0-9_.-]', '_', asked.env)}"
    folder = Path(job.log_root, name)
    modes = {"train": (*asked.flat(), *ListenConfig().flat()), "eval": _EVAL_FLAGS}
    overrides = flags_for_mode(given, job.mode, modes, folder)
    with stop_requests() as stop:
        start_tensorflow(job.gpu_num, threads=1)  # These networks are too small to share out.
        from tfrl.agents.job import test, train
        from tfrl.agents.task import Task
        from tfrl.training.solo import RunDir

        run = RunDir(folder)
        stored = run.flags(command) if job.mode == "eval" else run.earlier_flags(command)
        flags = (stored or _own_recipe(command, asked.env, given)) | overrides
        config = type(asked).from_flat(flags)
        if ":" in config.env and "env" not in given.values:
            raise InputError(
                f"A run folder may not run code. To allow it, give --env={config.env}."
            )
        task = Task(config.env, config.max_episode_steps)
        if job.mode == "train":
            agent = build(task, config, folder)
            with run.owned(run_kind(command)):
                figures = train(run, command, agent, config, stop)
                figures |= test(run, task, config.seed, job.eval_episodes)
                run.write_result(figures)
    if job.mode == "eval":  # It has nothing to save, so a signal may end it at once.
        figures = test(run, task, config.seed, job.eval_episodes)
    print(
        f"{folder}: return {figures['return']:.1f} (standard deviation {figures['return_std']:.1f})"
        f" on {job.eval_episodes} fresh episodes, at step {figures['best_step']:,}."
    )
    return figures | {"run_dir": str(folder)}


def _own_recipe(command: str, env: str, given: Given) -> dict[str, Any]:
    name = env.partition("-")[0].lower()
    if recipe := {} if given.recipe else shipped_recipe(command, name):
        _log.info("Using --config=%s.", name)
    return recipe
