"""Compare groups of runs by ROUGE, with 95% intervals over both their seeds and the examples.

  tfrl compare --runs='MLE:runs/mle_*' --runs='Actor-critic:runs/tuned_*'

A glob names runs or `decode`'s output folders. A run stands for its newest decoding of --split, and
is decoded if it has none. Differences are from the first group."""

import dataclasses
import glob
import logging
from pathlib import Path
from typing import Any

from tfrl.bin.flags import Given
from tfrl.bin.tables import comparison_table
from tfrl.errors import InputError
from tfrl.run.children import child, failure
from tfrl.settings import Settings, setting
from tfrl.summarizer.originals import RESULTS, decode_prefix

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    runs: tuple[str, ...] = setting((), "A group, as LABEL:GLOB. Give it once per group.")
    split: str = setting("test", "What is compared.", choices=("train", "valid", "test"))


def run(options: Options, given: Given) -> dict[str, Any]:
    if not options.runs:
        raise InputError("Give --runs=LABEL:GLOB for each group.")
    matches: dict[str, list[Path]] = {}
    for group in options.runs:
        label, _, pattern = group.partition(":")
        if not label or not pattern:
            raise InputError(f"--runs={group} is not LABEL:GLOB, like 'MLE:runs/mle_*'.")
        matches[label] = sorted({*matches.get(label, []), *_folders(pattern)})
    groups = {name: [_decoded(p, options.split) for p in paths] for name, paths in matches.items()}
    from tfrl.summarizer.evaluation.comparison import compare

    result = compare(groups)
    print(comparison_table(result))
    if alone := [label for label, folders in groups.items() if len(folders) == 1]:
        _log.warning("With one run in %s, intervals leave out its luck of seed.", ", ".join(alone))
    return {"groups": result}


def _folders(pattern: str) -> list[Path]:
    path = Path(pattern).expanduser()
    paths = [path] if path.exists() else map(Path, glob.glob(str(path)))  # noqa: PTH207
    found = [p for p in paths if (p / RESULTS).is_file() or (p / "settings.json").is_file()]
    if not found:
        raise InputError(f"{pattern}: no run or decoded folder. Check the path.")
    return found


def _decoded(folder: Path, split: str) -> Path:
    if (folder / RESULTS).is_file():
        return folder
    pattern = f"{decode_prefix(split)}*/{RESULTS}"
    if not any(folder.glob(pattern)):
        with child("decode", {"model": folder, "split": split}) as process:
            if status := process.wait():
                raise failure(status, f"{folder} could not be decoded")
    if not (results := list(folder.glob(pattern))):
        raise InputError(f"{folder}: its data has no {split} split. Run `tfrl decode` on one.")
    newest = max(results, key=lambda path: path.stat().st_mtime).parent
    _log.info("Using %s.", newest)
    return newest
