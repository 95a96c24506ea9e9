"""Learn which sequences are worth labelling for a CRF tagger, or pick them from your own pool.

Training needs labelled columns, as in CoNLL files. It ends by spending the budget on another pool,
beside three baselines. Started again, a run resumes."""

import dataclasses
from pathlib import Path
from typing import Any

from tfrl.applications.active_learning.config import COMMAND, RunConfig
from tfrl.bin.flags import flags_for_mode
from tfrl.bin.tables import aligned, mean_and_error
from tfrl.errors import InputError
from tfrl.files.guards import check_output
from tfrl.files.writing import write_text
from tfrl.flags import Given, require
from tfrl.settings import Settings, setting
from tfrl.training.devices import gpu_setting, memory_advice, start_tensorflow
from tfrl.training.imports import require_extra
from tfrl.training.processes import processes_setting, stop_requests, workers
from tfrl.training.run_dir import RunLocation

DEFAULT_RECIPE = "small"  # The settings' own defaults.
DEFAULTS = {"exp_name": COMMAND}
_MODES = {
    "train": tuple(RunConfig().flat()),
    "select": (
        *("pool", "labelled", "count", "output"),
        *("pool_format", "encoding", "budget", "init", "seed"),
    ),
}
_MEANT = {"data_path": "labelled", "labelled": "data_path", "target_path": "pool"}
_TITLES = {
    "policy": "learnt policy",
    "longest": "longest first",
    "random": "random",
    "least_confidence": "least confidence",
    "initial": "initial labels only",
}


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    mode: str = setting("train", "What to do.", choices=("train", "select"))
    location: RunLocation = RunLocation()
    config: RunConfig = RunConfig()
    pool: str = setting("", "The unlabelled sequences to select from.")
    labelled: str = setting("", "Those that you have labelled so far, as columns.")
    count: int = setting(0, "How many to select; 0 is one, or --init at first.", at_least=0)
    output: str = setting("", "Also write them to this new file, with a token on each line.")
    processes: int = processes_setting()
    gpu_num: int = gpu_setting()


@memory_advice("Lower --share_size, --replay_size or --max_length.")
def run(options: Options, given: Given) -> dict[str, Any]:
    require_extra("applications", "pycrfsuite")
    folder = options.location.path
    overrides = flags_for_mode(given, options.mode, _MODES, folder, _MEANT)
    if options.mode == "select":
        return _select(options, overrides)
    with stop_requests() as stop, workers(options.processes) as mapped:
        start_tensorflow(options.gpu_num)
        from tfrl.applications.active_learning.job import train

        figures = train(folder, overrides, mapped, stop)
    rows = [["", "test accuracy", "tokens labelled"]]
    for name, title in _TITLES.items():
        tokens = f"{figures['tokens'][name]:.0f}" if name in figures["tokens"] else ""
        rows.append([title, mean_and_error(figures["episodes"][name], 3), tokens])
    print(f"{folder}: paired deployment episodes, with the standard error.\n{aligned(rows)}")
    return figures | {"run_dir": str(folder)}


def _select(options: Options, overrides: dict[str, Any]) -> dict[str, Any]:
    require(pool=options.pool)
    folder = options.location.path
    if options.output:
        if Path(options.output).exists():
            raise InputError(f"{options.output} exists, and may hold your labels. Change --output.")
        check_output(Path(options.output), [folder])
    start_tensorflow(options.gpu_num)
    from tfrl.applications.active_learning.picking import pick

    chosen = pick(folder, overrides, options.pool, options.labelled, options.count)
    for one in chosen:
        print(one["index"], " ".join(one["tokens"]), sep="\t")
    if options.output:
        write_text(Path(options.output), "".join("\n".join(x["tokens"]) + "\n\n" for x in chosen))
    return {"selected": chosen}
