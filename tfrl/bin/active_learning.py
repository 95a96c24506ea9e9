"""Learn which sequences are worth labelling for a CRF tagger, or pick them from your own pool.

Training needs labelled columns, as in CoNLL files. At the end, the learned policy is compared with
three baselines on unseen sequences. The same command resumes a run."""

from pathlib import Path
from typing import Any

from tfrl.applications.active_learning.config import RUN_KIND, ActiveLearningConfig
from tfrl.bin.tables import aligned, mean_and_error
from tfrl.errors import InputError
from tfrl.files.guards import check_output
from tfrl.files.writing import write_text
from tfrl.flags import Given, flags_for_mode, require
from tfrl.settings import Settings, setting
from tfrl.training.devices import gpu_setting, memory_advice, start_tensorflow
from tfrl.training.imports import require_extra
from tfrl.training.processes import processes_setting, stop_requests, workers
from tfrl.training.run_dir import RunDir, RunLocation

COMMON_FLAGS = """
    config mode json log_root exp_name data_path target_path pool labelled count output seed budget
    cost episode_train
"""
DEFAULT_RECIPE = "small"  # It repeats the settings' own defaults.
DEFAULTS = {"exp_name": RUN_KIND.command}
_MODES = {
    "train": tuple(ActiveLearningConfig().flat()),
    "select": (
        *("pool", "labelled", "count", "output"),
        *("pool_format", "encoding", "budget", "init", "seed"),
    ),
}
_MISTAKEN_FOR = {"data_path": "labelled", "labelled": "data_path", "target_path": "pool"}
_TITLES = {
    "policy": "learnt policy",
    "longest": "longest first",
    "random": "random",
    "least_confidence": "least confidence",
    "initial": "initial labels only",
}


class Options(Settings):
    mode: str = setting(
        "train", "Whether to train, or to use a trained model.", choices=("train", "select")
    )
    location: RunLocation = RunLocation()
    config: ActiveLearningConfig = ActiveLearningConfig()
    pool: str = setting("", "The unlabelled sequences to select from.")
    labelled: str = setting("", "The sequences that you have labelled so far, as columns.")
    count: int = setting(
        0,
        "How many sequences to select. With 0, it selects --init sequences if none is labelled"
        " yet, and otherwise one.",
        at_least=0,
    )
    output: str = setting("", "Also write the selection to this new file, a token on each line.")
    processes: int = processes_setting()
    gpu_num: int = gpu_setting()


@memory_advice("Lower --share_size, --replay_size or --max_length.")
def run(options: Options, given: Given) -> dict[str, Any]:
    require_extra("applications", "pycrfsuite")
    run_dir = RunDir(options.location.path, RUN_KIND)
    flags = flags_for_mode(given, options.mode, _MODES, run_dir.path, _MISTAKEN_FOR)
    if options.mode == "select":
        return _select(run_dir, options, flags)
    config = run_dir.resolve(ActiveLearningConfig, flags)
    config.check()
    with stop_requests() as stop, workers(options.processes) as parallel_map:
        start_tensorflow(options.gpu_num)
        from tfrl.applications.active_learning.train import train

        metrics = train(run_dir, config, parallel_map, stop)
    rows = [["", "test accuracy", "tokens labelled"]]
    for name, title in _TITLES.items():
        tokens = f"{metrics['tokens'][name]:.0f}" if name in metrics["tokens"] else ""
        rows.append([title, mean_and_error(metrics["episodes"][name], 3), tokens])
    print(f"{run_dir.path}: paired deployment episodes, with the standard error.\n{aligned(rows)}")
    return metrics | {"run_dir": str(run_dir.path)}


def _select(run_dir: RunDir, options: Options, flags: dict[str, Any]) -> dict[str, Any]:
    require(pool=options.pool)
    if options.output:
        if Path(options.output).exists():
            raise InputError(f"{options.output} exists, and may hold your labels. Change --output.")
        check_output(Path(options.output), [run_dir.path])
    # The run's values of these two describe its training files, and say nothing about this pool.
    formats = {"encoding": options.config.files.encoding, "pool_format": options.config.pool_format}
    config = run_dir.load_config(ActiveLearningConfig, flags | formats)
    start_tensorflow(options.gpu_num)
    from tfrl.applications.active_learning.train import select

    selected = select(run_dir, config, options.pool, options.labelled, options.count)
    for sequence in selected:
        print(sequence["index"], " ".join(sequence["tokens"]), sep="\t")
    if options.output:
        write_text(Path(options.output), "".join("\n".join(x["tokens"]) + "\n\n" for x in selected))
    return {"selected": selected}
