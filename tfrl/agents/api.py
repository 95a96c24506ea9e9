"""`tfrl.train_agent` and `tfrl.Policy`. See docs/how-to/agents.md."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from tfrl.agents.config import COMMANDS
from tfrl.agents.jobs import DEFAULT_RECIPE, OPTIONS, AgentJob, require_agents_extra
from tfrl.agents.policy import load_best_policy
from tfrl.agents.spaces import Array
from tfrl.errors import InputError, explained
from tfrl.flags import FlagParser
from tfrl.training.devices import Placement, borrowed_tensorflow, memory_advice
from tfrl.training.metrics import logging_to_stderr
from tfrl.training.processes import stop_requests
from tfrl.training.run_dir import RunDir

if TYPE_CHECKING:
    import keras


class Policy:
    """A trained agent. Its methods take observations as the environment gives them.

    They also take a batch, laid out as Gymnasium's vector environments do, and then return arrays.

    Attributes:
        run_dir: The run's folder.
        result: The test metrics of a finished run, such as `return`.
    """

    def __init__(self, run: str | os.PathLike[str], *, seed: int | None = None) -> None:
        """Loads the best checkpoint of a `dqn`, `ppo` or `impala` run. `seed` is for `sample`."""
        stored = RunDir.open(Path(run), *COMMANDS)
        self._policy, best = load_best_policy(stored)
        self._has_values = best.metadata.get("has_values", False)
        self._epsilon = stored.stored_flags().get("min_epsilon", 0.0)
        self._rng = np.random.default_rng(seed)
        self.run_dir, self.result = stored.path, stored.result()

    def act(self, observation: Any) -> Any:
        """Returns the best action, ready for `env.step`."""
        inputs = self._encode(observation)
        return self._for_env(self._policy.greedy(np.atleast_2d(inputs)), inputs)

    def sample(self, observation: Any) -> Any:
        """Returns a random action of the policy. DQN's is ε-greedy, with the run's lowest ε."""
        inputs, policy, rng = self._encode(observation), self._policy, self._rng
        if not policy.is_dqn:
            return self._for_env(policy.sample(np.atleast_2d(inputs), rng), inputs)
        best = policy.greedy(np.atleast_2d(inputs))
        random = rng.integers(policy.spaces.actions, size=best.shape)
        return self._for_env(np.where(rng.random(best.shape) < self._epsilon, random, best), inputs)

    def value(self, observation: Any) -> Any:
        """Returns the discounted return that the agent expects, in the environment's rewards."""
        if not self._has_values:
            raise InputError(
                f"The best checkpoint of {self.run_dir} is from tfrl 0.1, which kept only what"
                " acting needs. Train a run with --init_from, and use that."
            )
        inputs = self._encode(observation)
        values = self._policy.values(np.atleast_2d(inputs))
        return float(values[0]) if inputs.ndim == 1 else values

    def _encode(self, observation: Any) -> Array:
        spaces = self._policy.spaces
        wanted = spaces.describe_observations() if spaces.parts else ""
        refusal = f"An observation must be {wanted or f'{spaces.observations} finite numbers'}"
        try:
            inputs = spaces.encode(observation)
        except (TypeError, ValueError, LookupError) as error:
            raise InputError(f"{refusal}. This one gave {error!r}.") from None
        if not np.isfinite(inputs).all():
            raise InputError(f"{refusal}, but holds NaN or infinity.")
        return inputs

    def _for_env(self, actions: Array, inputs: Array) -> Any:
        converted = self._policy.spaces.to_env_actions(actions)
        return converted[0] if inputs.ndim == 1 else np.array(converted)


def train_agent(
    algorithm: Literal["dqn", "ppo", "impala"],
    env: str | Callable[..., Any],
    *,
    callbacks: "Sequence[keras.callbacks.Callback]" = (),
    env_kwargs: Mapping[str, Any] | None = None,
    **flags: str | float | bool | os.PathLike[str],
) -> Policy:
    """Trains an agent in this process, and returns its best policy. The same call resumes a run.

    Args:
        algorithm: The name of the command whose work it does.
        env: A Gymnasium id, or a function that returns a new environment at each call. IMPALA's
            actors are other processes, so it needs an id.
        callbacks: Keras callbacks. `on_train_batch_end` gets the metrics of each round of updates,
            and `on_epoch_end` also gets `valid/return` after a validation.
        env_kwargs: Keyword arguments for the environment, which JSON can hold.
        **flags: The command's flags, such as `steps`, `exp_name` or `init_from`.

    Raises:
        InputError: A flag or the environment is wrong.
        Error: Training failed. The message says which step is saved.
    """
    if algorithm not in OPTIONS:
        raise InputError(f"algorithm must be one of {', '.join(OPTIONS)}, but is {algorithm!r}.")
    if isinstance(env, str):
        flags["env"] = env
    elif not callable(env):
        raise InputError(
            "Training needs several copies of the environment. Give its id, or a function that"
            " makes one, like `lambda: MyEnv()`."
        )
    elif algorithm == "impala":
        raise InputError(
            "IMPALA's actors are other processes, which cannot call your function. Register the"
            " environment in a module, and give env='module:Name-v0'."
        )
    if env_kwargs:
        try:
            flags["env_kwargs"] = json.dumps(env_kwargs)
        except TypeError as error:
            raise InputError(f"env_kwargs: {error}. Give a function as env instead.") from None
    if "mode" in flags:
        raise InputError("train_agent takes no mode. `tfrl.Policy` loads a run without training.")
    require_agents_extra()
    given = FlagParser(algorithm, OPTIONS[algorithm], DEFAULT_RECIPE).parse_keywords(flags)
    options = OPTIONS[algorithm].from_flat({"port": 0} | given.values)
    try:
        with (
            logging_to_stderr(algorithm),
            memory_advice("Lower envs, rollout_steps or rmsize."),
            borrowed_tensorflow(Placement(options.common.gpu_num)),
            stop_requests(passes_on=True) as stop,
        ):
            from tfrl.training.loop import check_callbacks

            check_callbacks(callbacks, "lr and anneal_lr")
            job = AgentJob(algorithm, options, given, None if isinstance(env, str) else env)
            result = job.train(stop, callbacks)
    except OSError as error:
        raise explained(error) from error
    policy = Policy(job.run.path)
    policy.result = result  # A run that a callback has stopped stores none.
    return policy
