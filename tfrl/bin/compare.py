"""Compare groups of runs by ROUGE, with 95% intervals over both their seeds and the examples.

  tfrl compare --runs='MLE:runs/mle_*' --runs='Actor-critic:runs/tuned_*'

A glob names runs or `decode`'s output folders. A run stands for its best checkpoint's summaries
of its own --split, with its own decoding settings, and is decoded if need be. Differences are from
the first group."""

import dataclasses
import glob
import logging
from pathlib import Path
from typing import Any

from tfrl.bin.tables import comparison_table
from tfrl.errors import InputError
from tfrl.flags import Given
from tfrl.interop.decode_outputs import RESULTS, decode_prefix
from tfrl.settings import Settings, setting
from tfrl.summarizer.config import DecodeJob, ModelChoice
from tfrl.training.devices import gpu_setting, start_tensorflow
from tfrl.training.run_dir import run_flags

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    runs: tuple[str, ...] = setting((), "A group, as LABEL:GLOB. Give it once per group.")
    split: str = setting("test", "What is compared.", choices=("train", "valid", "test"))
    gpu_num: int = gpu_setting()


def run(options: Options, given: Given) -> dict[str, Any]:
    if not options.runs:
        raise InputError("Give --runs=LABEL:GLOB for each group.")
    matches: dict[str, list[Path]] = {}
    for group in options.runs:
        label, _, pattern = group.partition(":")
        if not label or not pattern:
            raise InputError(f"--runs={group} is not LABEL:GLOB, like 'MLE:runs/mle_*'.")
        matches[label] = sorted({*matches.get(label, []), *_folders(pattern)})
    if not all((path / RESULTS).is_file() for paths in matches.values() for path in paths):
        start_tensorflow(options.gpu_num)
    groups = {name: [_decoded(p, options.split) for p in paths] for name, paths in matches.items()}
    from tfrl.summarizer.compare import compare_folders

    result = compare_folders(groups)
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
    from tfrl.summarizer.decode import Decoder, current_decoding
    from tfrl.summarizer.run import SummarizerRun

    run, job = SummarizerRun(folder), DecodeJob(ModelChoice(str(folder)), split=split)
    if run.has_data and (decoder := Decoder(job, {})).dataset.has(split):
        found = current_decoding(decoder)
    else:
        found = _only_decoding(folder, split, run.choose().checkpoint.step)
    _log.info("Using %s.", found)
    return found


def _only_decoding(run: Path, split: str, step: int) -> Path:
    """For a run whose own data is gone or has no such split, find its one other decoding."""
    from tfrl.summarizer.decode import holds_result

    names = (f"{decode_prefix(split)}*-ckpt-{step}{end}" for end in ("", "_*"))
    folders = [folder for name in names for folder in run.glob(name) if holds_result(folder)]
    if len(folders) != 1:
        raise InputError(
            f"{run}: its own data gives no {split} split, and step {step} has {len(folders)}"
            f" current decodings of other data. Run `tfrl decode {run_flags(run)} --data_path=...`,"
            " and give --runs the folder that it writes."
        )
    return folders[0]
