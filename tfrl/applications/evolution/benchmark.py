"""A benchmark's YAML file: named instances, each with its tasks, and seeds."""

import collections
import importlib.resources
import re
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import yaml

from tfrl.applications.evolution.config import COMMAND, LONGEST_HEAD, RunConfig
from tfrl.errors import InputError
from tfrl.files.reading import read_text

_Head = Annotated[int, msgspec.Meta(ge=1, le=LONGEST_HEAD)]
_SOME = msgspec.Meta(min_length=1, max_length=1000)
_EXAMPLE = "Write like `instances: {mine: [{env: CartPole-v1, head: 10}, Acrobot-v1]}`."


class Entry(NamedTuple):
    name: str  # Unique in the benchmark.
    env: str
    head: int


class Benchmark(NamedTuple):
    instances: dict[str, list[Entry]]
    seeds: list[int]


class _Task(msgspec.Struct, forbid_unknown_fields=True):
    env: str
    head: _Head | None = None


class _File(msgspec.Struct, forbid_unknown_fields=True):
    instances: Annotated[dict[str, Annotated[list[_Task | str], _SOME]], _SOME]
    seeds: Annotated[list[Annotated[int, msgspec.Meta(ge=0)]], _SOME] | None = None


class _Original(msgspec.Struct):
    """An instance as MFEA-Atari writes it. Its gene counts follow from the games."""

    name: Annotated[list[str], _SOME]
    h_mains: Annotated[list[_Head], _SOME]


class _Loader(yaml.SafeLoader):
    """YAML would let the later of two like keys win in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is repeated", key.start_mark)
            seen.add(key.value)
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


def shipped(name: str) -> Path | None:
    folder = Path(str(importlib.resources.files("tfrl.configs").joinpath(COMMAND)))
    return {path.stem: path for path in folder.glob("*.yaml")}.get(name)


def read_benchmark(config: RunConfig) -> Benchmark:
    path = shipped(config.benchmark) or Path(config.benchmark)
    file = _parsed(read_text(path, config.files.encoding), path)
    wanted = config.instance_names()
    if unknown := [name for name in wanted if name not in file.instances]:
        raise InputError(f"{path} has no instance {unknown[0]}, but {', '.join(file.instances)}.")
    tasks = []
    for instance in dict.fromkeys(wanted or file.instances):
        some = [_Task(task) if isinstance(task, str) else task for task in file.instances[instance]]
        tasks += [(instance, _current(task.env), task.head or config.h_main) for task in some]
    instances = collections.defaultdict(list)
    for (instance, env, head), name in zip(tasks, _names(tasks), strict=True):
        instances[instance].append(Entry(name, env, head))
    seeds = file.seeds or range(1, config.repeats + 1)
    return Benchmark(dict(instances), list(dict.fromkeys(seeds)))


def _parsed(text: str, path: Path) -> _File:
    try:
        content = yaml.load(text, _Loader)
        if not isinstance(content, dict) or not any(map(_is_original, content.values())):
            return msgspec.convert(content, _File, strict=False)
        originals = msgspec.convert(content, dict[str, _Original], strict=False).items()
        return _File({k: [_Task(e, h) for e in v.name for h in v.h_mains] for k, v in originals})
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


def _current(env: str) -> str:
    """Ids like Alien-ram-v4 are gone from Gymnasium."""
    return re.sub(r"^(?:ALE/)?(\w+)-ram-v\d$", r"ALE/\1-v5", env.strip())


def _names(tasks: list[tuple[str, str, int]]) -> list[str]:
    """The shortest of these forms that no other task shares."""
    forms = [
        (env, f"{env}:{head}", f"{instance}:{env}:{head}", f"{instance}:{env}:{head}:{number}")
        for number, (instance, env, head) in enumerate(tasks, 1)
    ]
    counts = collections.Counter(form for some in forms for form in some)
    return [min(some, key=lambda form: counts[form]) for some in forms]
