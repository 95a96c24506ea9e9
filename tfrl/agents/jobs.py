"""One call of `dqn`, `ppo` or `impala`: it resolves the run's settings, trains, and tests.

The commands and `tfrl.train_agent` share it. It imports TensorFlow only when it runs.
"""

import logging
import re
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfrl.agents.config import COMMANDS, AgentConfig, DQNConfig, ImpalaConfig, PPOConfig
from tfrl.errors import InputError
from tfrl.flags import FlagParser, Given, flags_for_mode, recipes_of
from tfrl.rpc.config import ListenConfig
from tfrl.settings import Settings, setting
from tfrl.training.devices import CPU
from tfrl.training.imports import require_extra
from tfrl.training.run_dir import RunDir, RunKind

if TYPE_CHECKING:
    from tfrl.agents.envs import EnvFactory, EnvFunction

_log = logging.getLogger(__name__)

DEFAULT_RECIPE = "the recipe for --env, if there is one"
_EVAL_FLAGS = ("env", "env_kwargs", "max_episode_steps", "seed")
_NORMALIZATION = {"normalize_observations": True, "normalize_rewards": True}
_INHERITED = ("hidden1", "hidden2", "dueling", *_NORMALIZATION)  # From --init_from.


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


class DQNOptions(Settings):
    common: AgentOptions = AgentOptions()
    config: DQNConfig = DQNConfig()


class PPOOptions(Settings):
    common: AgentOptions = AgentOptions()
    config: PPOConfig = PPOConfig()


class ImpalaOptions(Settings):
    common: AgentOptions = AgentOptions()
    config: ImpalaConfig = ImpalaConfig()
    listening: ListenConfig = ListenConfig()


Options = DQNOptions | PPOOptions | ImpalaOptions
OPTIONS: dict[str, type[Options]] = {"dqn": DQNOptions, "ppo": PPOOptions, "impala": ImpalaOptions}


def require_agents_extra() -> None:
    require_extra("agents", "gymnasium", "tensorflow_probability", "tf_keras")


class AgentJob:
    """A run with its settings and its environment.

    Args:
        command: The algorithm's name.
        options: The flags, with defaults for those that are not given.
        given: The flags that are given.
        env_function: What makes the environment, if `--env` does not name it.
    """

    def __init__(
        self,
        command: str,
        options: Options,
        given: Given,
        env_function: "EnvFunction | None" = None,
    ) -> None:
        from tfrl.agents.envs import EnvFactory

        self._command, self._options = command, options
        parsed, common = options.config, options.common
        label = parsed.env
        if env_function:
            made = EnvFactory(env_function, env_kwargs=parsed.env_kwargs)
            label, given = made.name, given._replace(values=given.values | {"env": made.id})
        name = common.exp_name or f"{command}-{re.sub(r'[^A-Za-z0-9_.-]', '_', label)}"
        self.run = RunDir(Path(common.log_root, name), RunKind(command, "steps", ("init_from",)))
        training_flags = *parsed.flat(), *ListenConfig().flat()
        modes = {"train": training_flags, "eval": _EVAL_FLAGS}
        flags = flags_for_mode(given, common.mode, modes, self.run.path)
        is_new = common.mode == "train" and not self.run.is_resumed
        self._origin = None
        if is_new and parsed.init_from:
            self._origin = RunDir.open(Path(parsed.init_from), *COMMANDS)
        self.config: DQNConfig | PPOConfig | ImpalaConfig
        if common.mode == "eval":
            self.config = self.run.load_config(type(parsed), flags)
        else:
            defaults = self._defaults(given) if is_new else {}
            self.config = self.run.resolve(type(parsed), flags, defaults)
        self.env_factory = open_env(self.config, "env" in given.values, env_function)
        if is_new and self.env_factory.normalizes_observations:
            self.config = self.config.overridden({"normalize_observations": True})
        if is_new and self.env_factory.normalizes_rewards:
            self.config = self.config.overridden({"normalize_rewards": True})

    def train(self, stop: threading.Event, callbacks: Sequence[Any] = ()) -> dict[str, float]:
        """Trains or resumes the run, and returns the test metrics of its best checkpoint."""
        from tfrl.agents.dqn import DQN
        from tfrl.agents.impala import Impala
        from tfrl.agents.ppo import PPO
        from tfrl.agents.train import start_from, train

        agent: DQN | PPO | Impala
        if isinstance(self.config, DQNConfig):
            agent = DQN(self.env_factory, self.config)
        elif isinstance(self.config, PPOConfig):
            agent = PPO(self.env_factory, self.config)
        else:
            assert isinstance(self._options, ImpalaOptions)
            agent = Impala(self.env_factory, self.config, self._options.listening, self.run.path)
        if self._origin:
            start_from(self._origin, agent)
        return train(self.run, agent, self._options.common.eval_episodes, stop, callbacks)

    def test(self) -> dict[str, float]:
        """Returns the test metrics of the run's best checkpoint."""
        from tfrl.agents.train import evaluate_best

        episodes = self._options.common.eval_episodes
        return evaluate_best(self.run, self.env_factory, self.config.seed, episodes)

    def _defaults(self, given: Given) -> dict[str, Any]:
        """Returns what a new run takes for the flags that are not given."""
        command, defaults = self._command, {}
        recipe = given.values.get("env", self._options.config.env).partition("-")[0].lower()
        if not given.recipe and recipe in recipes_of(command):
            _log.info("Using --config=%s.", recipe)
            defaults = FlagParser(command, type(self._options.config)).read_recipe(recipe)
        elif not given.recipe and command == "ppo":
            defaults = dict(_NORMALIZATION)
        if self._origin:
            theirs = self._origin.load_config(type(self._options.config)).flat()
            defaults |= {name: theirs[name] for name in _INHERITED if name in theirs}
        return defaults


def open_env(
    config: AgentConfig, is_named: bool, env_function: "EnvFunction | None" = None
) -> "EnvFactory":
    """Returns a run's environment. `is_named` tells whether the user has just given its id."""
    from tfrl.agents.envs import EnvFactory

    if config.env.startswith("<") and not env_function:
        raise InputError(
            "The run's environment came from a Python function. Call `tfrl.train_agent` with it,"
            " or register it and give --env."
        )
    if ":" in config.env and not is_named:
        raise InputError(
            "The run's environment needs a module, which tfrl imports only if you name it."
            f" Give --env={config.env}."
        )
    return EnvFactory(env_function or config.env, config.max_episode_steps, config.env_kwargs)
