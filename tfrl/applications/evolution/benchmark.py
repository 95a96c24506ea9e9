"""A benchmark: its YAML file, playing episodes of its tasks, and the results that a run stores.

Worker processes import this module, so it must not need TensorFlow.
"""

import collections
import enum
import functools
import importlib.resources
import math
import re
import statistics
import urllib.parse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import gymnasium
import msgspec
import numpy as np
import yaml
from numpy.typing import NDArray

from tfrl.applications.evolution import regression
from tfrl.applications.evolution.config import COMMAND, MAX_HEAD, EvolutionConfig
from tfrl.applications.evolution.programs import ChromosomeLayout, Genes, Program
from tfrl.errors import Error, InputError
from tfrl.files.documents import Count, Format
from tfrl.files.reading import read_text
from tfrl.training.imports import explaining_env_errors, users_module
from tfrl.training.processes import Map

# A program, an action that is always taken, or None for uniformly random actions.
Controller = Program | int | None
_ActionFunction = Callable[[NDArray[Any]], int]
_BATCH_EPISODES = 10  # Each batch seeds its environment, which takes ALE 0.13 s.

MULTI_TASK, SINGLE_TASK, RANDOM_SEARCH = METHODS = "multi_task", "single_task", "random_search"
CONSTANT_ACTION, RANDOM_PLAY = BASELINES = "constant_action", "random_play"
RESULT_FILES = "results/*-seed*.json"  # A glob, within the run's folder.

_Head = Annotated[int, msgspec.Meta(ge=1, le=MAX_HEAD)]
_Returns = Annotated[list[float], msgspec.Meta(min_length=1)]
_NOT_EMPTY = msgspec.Meta(min_length=1, max_length=1000)
_EXAMPLE = "Write like `instances: {mine: [{env: CartPole-v1, head: 10}, Acrobot-v1]}`."


class TaskSpec(NamedTuple):
    """A task as the benchmark names it."""

    name: str  # Unique in the benchmark.
    env: str
    head: int  # How many symbols of each main gene's head the task reads.


class Benchmark(NamedTuple):
    """Named instances, each a list of tasks that evolve together, and the seeds to run them on."""

    instances: dict[str, list[TaskSpec]]
    seeds: list[int]


class _TaskEntry(msgspec.Struct, forbid_unknown_fields=True):
    env: str
    head: _Head | None = None


class _BenchmarkFile(msgspec.Struct, forbid_unknown_fields=True):
    instances: Annotated[dict[str, Annotated[list[_TaskEntry | str], _NOT_EMPTY]], _NOT_EMPTY]
    seeds: Annotated[list[Annotated[int, msgspec.Meta(ge=0)]], _NOT_EMPTY] | None = None


class _OriginalInstance(msgspec.Struct):
    """An instance as MFEA-Atari writes it. Its gene counts follow from the games."""

    name: Annotated[list[str], _NOT_EMPTY]
    h_mains: Annotated[list[_Head], _NOT_EMPTY]

    def tasks(self) -> list[_TaskEntry | str]:
        return [_TaskEntry(env, head) for env in self.name for head in self.h_mains]


class _UniqueKeyLoader(yaml.SafeLoader):
    """Refuses a repeated key, whose later value would otherwise win silently."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is repeated", key.start_mark)
            seen.add(key.value)
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


def shipped_benchmark(name: str) -> Path | None:
    """Returns the file of the benchmark of this name that comes with tfrl, if there is one."""
    folder = Path(str(importlib.resources.files("tfrl.configs").joinpath(COMMAND)))
    return {path.stem: path for path in folder.glob("*.yaml")}.get(name)


def read_benchmark(config: EvolutionConfig) -> Benchmark:
    """Reads --benchmark, in tfrl's format or MFEA-Atari's, and keeps only its --instances."""
    path = shipped_benchmark(config.benchmark) or Path(config.benchmark)
    file = _parse_benchmark(read_text(path, config.files.encoding), path)
    wanted = config.instance_names()
    if unknown := [name for name in wanted if name not in file.instances]:
        raise InputError(f"{path} has no instance {unknown[0]}, but {', '.join(file.instances)}.")
    tasks = []
    for instance in dict.fromkeys(wanted or file.instances):
        for task in file.instances[instance]:
            entry = _TaskEntry(task) if isinstance(task, str) else task
            tasks.append((instance, _current_env_id(entry.env), entry.head or config.h_main))
    instances = collections.defaultdict(list)
    for (instance, env, head), name in zip(tasks, _unique_names(tasks), strict=True):
        instances[instance].append(TaskSpec(name, env, head))
    seeds = file.seeds or range(1, config.repeats + 1)
    return Benchmark(dict(instances), list(dict.fromkeys(seeds)))


def _parse_benchmark(text: str, path: Path) -> _BenchmarkFile:
    try:
        content = yaml.load(text, _UniqueKeyLoader)
        if not isinstance(content, dict) or not any(map(_is_original, content.values())):
            return msgspec.convert(content, _BenchmarkFile, strict=False)
        originals = msgspec.convert(content, dict[str, _OriginalInstance], strict=False)
        return _BenchmarkFile({name: instance.tasks() for name, instance in originals.items()})
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}, line {line}: {error.problem}. {_EXAMPLE}") from None
    except (
        yaml.YAMLError,
        msgspec.ValidationError,
        ValueError,
        LookupError,
        AttributeError,
        RecursionError,
    ) as error:
        raise InputError(f"{path}: not a benchmark: {error}. {_EXAMPLE}") from None


def _is_original(instance: object) -> bool:
    return isinstance(instance, dict) and "h_mains" in instance


def _current_env_id(env: str) -> str:
    """Translates ids like Alien-ram-v4, which Gymnasium no longer has."""
    return re.sub(r"^(?:ALE/)?(\w+)-ram-v\d$", r"ALE/\1-v5", env.strip())


def _unique_names(tasks: list[tuple[str, str, int]]) -> list[str]:
    """Names each (instance, environment, head) in the shortest form that no other one shares."""
    candidates = [
        (env, f"{env}:{head}", f"{instance}:{env}:{head}", f"{instance}:{env}:{head}:{number}")
        for number, (instance, env, head) in enumerate(tasks, 1)
    ]
    counts = collections.Counter(name for names in candidates for name in names)
    return [min(names, key=lambda name: counts[name]) for names in candidates]


class EvolutionTask(NamedTuple):
    """A `TaskSpec` with the sizes of its environment, and what a worker needs to make that."""

    name: str
    env: str
    head: int
    inputs: int
    actions: int
    max_steps: int
    env_module: str  # The user's module that registers `env`, or "".

    def program(self, layout: ChromosomeLayout, genes: Genes) -> Program:
        """Returns the program that this task reads from a chromosome."""
        return Program(layout, genes, self.head, self.inputs, self.actions)


def load_task(spec: TaskSpec, max_steps: int, env_module: str) -> EvolutionTask:
    """Makes the task's environment to learn its sizes, and refuses one that no program can play."""
    if function := regression.FUNCTIONS.get(spec.env):
        return EvolutionTask(*spec, function.inputs, 1, max_steps, env_module)
    env = _make_env(spec.env, env_module, False)
    observations, actions = env.observation_space, env.action_space
    if not isinstance(actions, gymnasium.spaces.Discrete):
        raise InputError(f"{spec.env} has no discrete actions, which a program needs. Wrap it.")
    if not isinstance(observations, gymnasium.spaces.Box):
        raise InputError(
            f"{spec.env} has observations that are not a Box. Register it with"
            " gymnasium.wrappers.FlattenObservation."
        )
    inputs = math.prod(observations.shape)
    return EvolutionTask(*spec, inputs, int(actions.n), max_steps, env_module)


class Evaluation(NamedTuple):
    """A request to play episodes of one task with each of some controllers."""

    task: EvolutionTask
    controllers: Sequence[Controller]
    episodes: int  # For each controller.
    seed_key: Sequence[int]
    render: bool = False


class Phase(enum.IntEnum):
    """What an episode is played for. It is part of the episode's seed."""

    SEARCH = 1
    PLAYOFF = 2
    TEST = 3


def final_evaluation(
    task: EvolutionTask, controller: Controller, seeds: Sequence[int], episodes: int
) -> Evaluation:
    """Returns a controller's test. All start from the same seed, which no search or playoff has."""
    return Evaluation(task, [controller], episodes, [*seeds, Phase.TEST])


def evaluate(evaluations: Sequence[Evaluation], parallel_map: Map) -> list[NDArray[np.float64]]:
    """Plays the evaluations, and gives each one's returns as [controllers, episodes].

    The returns do not depend on how many workers there are, or on which of them plays what.
    """
    batches = []
    for evaluation in evaluations:
        if evaluation.task.env in regression.FUNCTIONS:  # It is quicker than a worker's call.
            continue
        controllers, size = evaluation.controllers, max(_BATCH_EPISODES // evaluation.episodes, 1)
        for first in range(0, len(controllers), size):
            batch, key = controllers[first : first + size], [*evaluation.seed_key, first]
            batches.append(evaluation._replace(controllers=batch, seed_key=key))
    rows = (row for returns in parallel_map(_play_batch, batches) for row in returns)
    returns = []
    for task, controllers, episodes, seed_key, _ in evaluations:
        if function := regression.FUNCTIONS.get(task.env):
            rng = np.random.default_rng(seed_key)
            returns.append(regression.returns(function, controllers, episodes, rng))
        else:
            returns.append(np.array([next(rows) for _ in controllers]))
    return returns


def _play_batch(batch: Evaluation) -> list[list[float]]:
    task, rng = batch.task, np.random.default_rng(batch.seed_key)
    env = _make_env(task.env, task.env_module, batch.render)
    acts = [_action_function(controller, task.actions, rng) for controller in batch.controllers]
    with explaining_env_errors(task.env):
        env.reset(seed=int(rng.integers(2**31)))
        return [[_play_episode(env, task, act) for _ in range(batch.episodes)] for act in acts]


def _action_function(
    controller: Controller, actions: int, rng: np.random.Generator
) -> _ActionFunction:
    def act(observation: NDArray[Any]) -> int:
        if isinstance(controller, Program):
            scale = 255 if observation.dtype == np.uint8 else 1
            return controller(observation.ravel() / np.float64(scale))
        return int(rng.integers(actions)) if controller is None else controller

    return act


def _play_episode(env: gymnasium.Env[Any, Any], task: EvolutionTask, act: _ActionFunction) -> float:
    assert isinstance(env.action_space, gymnasium.spaces.Discrete)
    total, first_action = 0.0, int(env.action_space.start)
    observation, _ = env.reset()
    for _step in range(task.max_steps):
        observation, reward, terminated, truncated, _ = env.step(first_action + act(observation))
        total += float(reward)
        if terminated or truncated:
            break
    if not math.isfinite(total):
        raise Error(f"{task.env} gave a return of {total}. Fix its rewards.")
    return total


@functools.lru_cache(16)
def _make_env(env: str, env_module: str, render: bool) -> gymnasium.Env[Any, Any]:
    """Returns this process's one copy of an environment. An Atari game is observed by its RAM."""
    if ":" in env:
        raise InputError(
            f"{env}: a benchmark file is not allowed to import modules. Give the module as"
            " --env_module."
        )
    options: dict[str, Any] = {"render_mode": "human"} if render else {}
    try:
        if env_module:
            users_module(env_module)
        if env.startswith("ALE/"):
            import ale_py

            ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
            options["obs_type"] = "ram"
        return gymnasium.make(env, disable_env_checker=True, **options)
    except Exception as error:
        raise InputError(
            f"{env} cannot be made: {type(error).__name__}: {str(error).rstrip('.')}. Give a"
            " Gymnasium id like CartPole-v1 or ALE/Pong-v5, and --env_module for your own."
        ) from error


class Champion(msgspec.Struct):
    """The best program that one search found for one task."""

    layout: ChromosomeLayout
    genes: list[Count]
    formulas: list[str]
    evaluations: int  # Episodes of the search, without the playoff.
    history: dict[str, list[float]]  # The best, mean and std of each generation's parents.

    def program(self, task: EvolutionTask, origin: Path) -> Program:
        """Returns the program of a champion that was read from the file `origin`, if it fits."""
        layout, genes = self.layout, np.array(self.genes)
        has_heads = layout.adf_head > 0 and 0 < task.head <= layout.head
        has_genes = len(genes) == layout.length and layout.mains >= task.actions
        if not (has_heads and has_genes) or (genes >= layout.limits).any():
            raise InputError(
                f"{origin}: the champion's genes do not fit {task.env}. Restore the file."
            )
        return task.program(layout, genes)


class TaskResult(msgspec.Struct):
    """What a trial found for one of its tasks."""

    name: str
    env: str
    head: int
    champions: dict[str, Champion]  # By method.
    constant_action: int  # The one that did best in a playoff.
    returns: dict[str, _Returns]  # Of the test, by method and baseline.


class TrialResult(msgspec.Struct):
    """What a finished trial stores."""

    instance: str
    seed: Count
    settings: dict[str, Any]
    tasks: Annotated[list[TaskResult], msgspec.Meta(min_length=1)]


class _ResultFile(msgspec.Struct):
    result: TrialResult


_FORMAT = Format("tfrl evolution result", 1, _ResultFile)


def result_path(run_folder: Path, instance: str, seed: int) -> Path:
    """Returns the file that holds a trial's result."""
    return run_folder / "results" / f"{urllib.parse.quote(instance, safe='')}-seed{seed}.json"


def write_result(run_folder: Path, result: TrialResult) -> None:
    """Stores a finished trial's result in its run's folder."""
    _FORMAT.write(result_path(run_folder, result.instance, result.seed), _ResultFile(result))


def read_result(path: Path) -> TrialResult:
    """Reads a trial's result, and refuses one that lacks a method or a baseline."""
    result = _FORMAT.read(path).result
    for task in result.tasks:
        if task.champions.keys() != {*METHODS} or task.returns.keys() != {*METHODS, *BASELINES}:
            raise _FORMAT.damaged(path, "a method is missing")
    return result


def mean_returns(results: Sequence[TrialResult]) -> dict[str, dict[str, list[float]]]:
    """Gives each seed's mean return on the test episodes, by task and then by method."""
    means: dict[str, dict[str, list[float]]] = {}
    for task in (task for result in results for task in result.tasks):
        for method in (*METHODS, *BASELINES):
            mean = statistics.fmean(task.returns[method])
            means.setdefault(task.name, {}).setdefault(method, []).append(mean)
    return means
