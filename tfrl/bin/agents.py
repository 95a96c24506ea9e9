"""What `dqn`, `ppo` and `impala` share: resolving a run's settings, training it, and testing it."""

import logging
import re
from pathlib import Path
from typing import Any

from tfrl.agents.config import AgentConfig, DQNConfig, ImpalaConfig, PPOConfig
from tfrl.errors import InputError
from tfrl.flags import FlagParser, Given, flags_for_mode, recipes_of
from tfrl.rpc.config import ListenConfig
from tfrl.settings import Settings, setting
from tfrl.training.devices import CPU, start_tensorflow
from tfrl.training.imports import require_extra
from tfrl.training.processes import stop_requests
from tfrl.training.run_dir import RunDir, RunKind

_log = logging.getLogger(__name__)

DEFAULT_RECIPE = "the recipe for --env, if there is one"
_EVAL_FLAGS = ("env", "max_episode_steps", "seed")


class AgentOptions(Settings):
    """What to do with an agent's run, and where. A run does not store these."""

    mode: str = setting(
        "train", "Whether to train, or only to test the best checkpoint.", choices=("train", "eval")
    )
    log_root: str = setting("runs", "The folder that holds runs.")
    exp_name: str = setting(
        "", "The name of this run's folder, inside --log_root. The default is like dqn-CartPole-v1."
    )
    eval_episodes: int = setting(100, "Episodes in the test of the best checkpoint.", at_least=1)
    gpu_num: int = setting(CPU, "The number of the GPU to use, or -1 for the CPU.", at_least=CPU)


def run_agent(
    command: str,
    options: AgentOptions,
    parsed: DQNConfig | PPOConfig | ImpalaConfig,
    given: Given,
    listening: ListenConfig = ListenConfig(),  # noqa: B008
) -> dict[str, Any]:
    """Runs an agent's command, and returns its JSON result.

    Args:
        command: The command's name.
        options: The flags that all three commands take.
        parsed: The agent's settings as the command line alone gives them.
        given: The command line.
        listening: Where IMPALA's learner listens.
    """
    require_extra("agents", "gymnasium", "tensorflow_probability", "tf_keras")
    name = options.exp_name or f"{command}-{re.sub(r'[^A-Za-z0-9_.-]', '_', parsed.env)}"
    run = RunDir(Path(options.log_root, name), RunKind(command, length_flag="steps"))
    modes = {"train": (*parsed.flat(), *ListenConfig().flat()), "eval": _EVAL_FLAGS}
    flags = flags_for_mode(given, options.mode, modes, run.path)
    with stop_requests() as stop:
        start_tensorflow(options.gpu_num, threads=1)  # These networks are too small for more.
        from tfrl.agents.agent import Agent, evaluate_best, train
        from tfrl.agents.dqn import DQN
        from tfrl.agents.envs import EnvFactory
        from tfrl.agents.impala import Impala
        from tfrl.agents.ppo import PPO

        if options.mode == "eval":
            config = run.load_config(type(parsed), flags)
        else:
            recipe = {} if run.is_resumed or given.recipe else _recipe_for(command, parsed)
            config = run.resolve(type(parsed), flags, recipe)
        if ":" in config.env and "env" not in given.values:
            raise InputError(
                "The run's environment needs a module, which tfrl imports only if you name it."
                f" Give --env={config.env}."
            )
        env_factory = EnvFactory(config.env, config.max_episode_steps)
        if options.mode == "train":
            if isinstance(config, DQNConfig):
                agent: Agent = DQN(env_factory, config)
            elif isinstance(config, PPOConfig):
                agent = PPO(env_factory, config)
            else:
                agent = Impala(env_factory, config, listening, run.path)
            metrics = train(run, agent, options.eval_episodes, stop)
    if options.mode == "eval":  # It has nothing to save, so a signal may end it at once.
        metrics = evaluate_best(run, env_factory, config.seed, options.eval_episodes)
    print(
        f"{run.path}: return {metrics['return']:.1f} (standard deviation"
        f" {metrics['return_std']:.1f}) on {options.eval_episodes} fresh episodes, at step"
        f" {metrics['best_step']:,}."
    )
    return metrics | {"run_dir": str(run.path)}


def _recipe_for(command: str, config: AgentConfig) -> dict[str, Any]:
    """Returns the flags of the shipped recipe that is named like --env, if there is one."""
    name = config.env.partition("-")[0].lower()
    if name not in recipes_of(command):
        return {}
    _log.info("Using --config=%s.", name)
    return FlagParser(command, type(config)).read_recipe(name)
