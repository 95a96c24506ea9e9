"""Compare groups of runs by ROUGE, with 95% intervals over both their seeds and the examples.

  tfrl compare --runs='MLE:runs/mle_*' --runs='Actor-critic:runs/tuned_*'

Each glob matches runs, or folders that `decode` wrote. For a run, the command scores the best
checkpoint, with the run's own data and decoding settings. Each group is compared with the first."""

import glob
import logging
from pathlib import Path
from typing import Any

from tfrl.bin.tables import comparison_table
from tfrl.errors import InputError
from tfrl.flags import Given
from tfrl.interop.decode_outputs import RESULTS, find_folders
from tfrl.settings import Settings, setting
from tfrl.summarizer.jobs import DecodeJob, ModelChoice
from tfrl.training.devices import gpu_setting, start_tensorflow
from tfrl.training.run_dir import run_flags

_log = logging.getLogger(__name__)


class Options(Settings):
    runs: tuple[str, ...] = setting((), "A group of runs, as LABEL:GLOB. Give it once per group.")
    split: str = setting(
        "test", "The split that runs are compared on.", choices=("train", "valid", "test")
    )
    gpu_num: int = gpu_setting()


def run(options: Options, given: Given) -> dict[str, Any]:
    if not options.runs:
        raise InputError("Give --runs=LABEL:GLOB for each group.")
    matches: dict[str, list[Path]] = {}
    for group in options.runs:
        label, _, pattern = group.partition(":")
        if not label or not pattern:
            raise InputError(f"--runs={group} is not LABEL:GLOB, like 'MLE:runs/mle_*'.")
        matches[label] = sorted({*matches.get(label, []), *_expand(pattern)})
    if not all((path / RESULTS).is_file() for paths in matches.values() for path in paths):
        start_tensorflow(options.gpu_num)
    groups = {
        label: [_output_folder(path, options.split) for path in paths]
        for label, paths in matches.items()
    }
    from tfrl.summarizer.compare import compare_folders

    result = compare_folders(groups)
    print(comparison_table(result))
    if alone := [label for label, folders in groups.items() if len(folders) == 1]:
        _log.warning(
            "There is only one run in %s, so the intervals do not cover variation between seeds.",
            ", ".join(alone),
        )
    return {"groups": result}


def _expand(pattern: str) -> list[Path]:
    """Returns the runs and the output folders of `decode` that a glob matches."""
    path = Path(pattern).expanduser()
    paths = [path] if path.exists() else map(Path, glob.glob(str(path)))  # noqa: PTH207
    found = [p for p in paths if (p / RESULTS).is_file() or (p / "settings.json").is_file()]
    if not found:
        raise InputError(f"{pattern}: no run or decoded folder. Check the path.")
    return found


def _output_folder(path: Path, split: str) -> Path:
    """Returns an output folder as it is, and for a run the one with its current summaries."""
    if (path / RESULTS).is_file():
        return path
    from tfrl.summarizer.decode import SplitDecoder, is_complete
    from tfrl.summarizer.run import SummarizerRun

    run_dir, job = SummarizerRun(path), DecodeJob(ModelChoice(str(path)), split=split)
    decoder = SplitDecoder(run_dir, job, run_dir.config.decoding) if run_dir.has_data else None
    chosen = run_dir.choose()
    if decoder and decoder.dataset.has(split):
        folders = [decoder.find_or_decode(chosen)]
    else:  # The run's only decoding of other data stands in.
        folders = list(filter(is_complete, find_folders(path, split, chosen.checkpoint.step)))
    if len(folders) != 1:
        raise InputError(
            f"{path}: its own data gives no {split} split, and step {chosen.checkpoint.step} has"
            f" {len(folders)} current decodings of other data. Run `tfrl decode {run_flags(path)}"
            " --data_path=...`, and give --runs the folder that it writes."
        )
    _log.info("Using %s.", folders[0])
    return folders[0]
