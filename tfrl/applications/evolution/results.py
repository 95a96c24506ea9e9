"""What a run keeps of each instance and seed."""

import urllib.parse
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from tfrl.applications.evolution.genes import Layout
from tfrl.applications.evolution.playing import Task
from tfrl.applications.evolution.programs import Program
from tfrl.errors import InputError
from tfrl.files.documents import Count, DictFormat

MULTI_TASK, SINGLE_TASK, RANDOM_SEARCH = METHODS = "multi_task", "single_task", "random_search"
BASELINES = "constant_action", "random_play"
_SOME = msgspec.Meta(min_length=1)


class Champion(msgspec.Struct):
    layout: Layout
    genes: list[Count]
    formulas: list[str]
    evaluations: int  # Episodes of the search, without the playoff.
    history: dict[str, list[float]]  # Of each generation's parents: best, mean and std.


class Outcome(msgspec.Struct):
    name: str
    env: str
    head: int
    champions: dict[str, Champion]  # By method.
    constant_action: int
    returns: dict[str, Annotated[list[float], _SOME]]  # Of test episodes, by method and baseline.


class Result(msgspec.Struct):
    instance: str
    seed: Count
    settings: dict[str, Any]
    tasks: Annotated[list[Outcome], _SOME]


_FORMAT = DictFormat("tfrl evolution result", 1, {"result": Result})


def path_of(run: Path, instance: str, seed: int) -> Path:
    return run / "results" / f"{urllib.parse.quote(instance, safe='')}-seed{seed}.json"


def stored_paths(run: Path) -> list[Path]:
    return sorted(run.glob("results/*-seed*.json"))


def write_result(run: Path, result: Result) -> None:
    path = path_of(run, result.instance, result.seed)
    _FORMAT.write(path, {"result": msgspec.to_builtins(result)})


def read_result(path: Path) -> Result:
    result: Result = _FORMAT.read(path)["result"]
    for task in result.tasks:
        if task.champions.keys() != {*METHODS} or task.returns.keys() != {*METHODS, *BASELINES}:
            raise _FORMAT.damaged(path, "a method is missing")
    return result


def program_of(champion: Champion, task: Task, path: Path) -> Program:
    layout, genes = champion.layout, np.array(champion.genes)
    size = layout.mains * (2 * layout.head + 1) + layout.adfs * (2 * layout.adf_head + 1)
    is_whole = (
        min(layout.adf_head, task.head) > 0 and layout.head >= task.head and len(genes) == size
    )
    if not is_whole or layout.mains < task.actions or (genes >= layout.limits).any():
        raise InputError(f"{path}: the champion's genes do not fit {task.env}. Restore the file.")
    return task.program(layout, genes)
