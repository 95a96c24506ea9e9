"""Label your own sequences for a CRF tagger, or learn a policy for which ones are worth labelling.

--mode=select fits a tagger to --labelled, and picks the next sequences from --pool. --mode=tag
applies that tagger to --input. Neither needs a policy. Training one needs labelled columns, as in
CoNLL files, and ends by comparing it with baselines. The same command resumes a run."""

import logging
from pathlib import Path
from typing import Any

import msgspec

from tfrl.applications.active_learning import data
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

_log = logging.getLogger(__name__)

COMMON_FLAGS = """
    config mode json log_root exp_name data_path target_path pool labelled selector count input
    output seed budget cost episode_train
"""
DEFAULT_RECIPE = "small"  # It repeats the settings' own defaults.
DEFAULTS = {"exp_name": RUN_KIND.command}
_MODES = {
    "train": tuple(ActiveLearningConfig().flat()),
    "select": (
        *("pool", "labelled", "selector", "tagger", "count", "output"),
        *("pool_format", "encoding", "budget", "init", "seed"),
    ),
    "tag": ("input", "tagger", "output", "pool_format", "encoding"),
}
_MISTAKEN_FOR = {"data_path": "labelled", "labelled": "data_path", "target_path": "pool"}
_MISTAKEN_FOR |= {"pool": "input", "input": "pool"}
_TITLES = {
    "policy": "learned policy",
    "stakes": "highest stake",
    "longest": "longest first",
    "random": "random",
    "least_confidence": "least confidence",
    "initial": "initial labels only",
}


class Options(Settings):
    mode: str = setting(
        "train",
        "Whether to train a policy, to select sequences to label, or to apply your tagger.",
        choices=("train", "select", "tag"),
    )
    location: RunLocation = RunLocation()
    config: ActiveLearningConfig = ActiveLearningConfig()
    pool: str = setting("", "The unlabelled sequences to select from.")
    labelled: str = setting("", "The sequences that you have labelled so far, as columns.")
    selector: str = setting(
        "auto",
        "What ranks the pool. auto takes the run's policy, or without one least_confidence.",
        choices=("auto", "policy", "least_confidence", "stakes", "random"),
    )
    tagger: str = setting(
        "default", "The name under which the run keeps the tagger of your labels."
    )
    count: int = setting(
        0,
        "How many sequences to select. With 0, it selects --init sequences if none is labelled"
        " yet, and otherwise one.",
        at_least=0,
    )
    input: str = setting("", "The sequences to tag, in the layout of --pool_format.")
    output: str = setting("", "A new file for the selected or tagged sequences, a token per line.")
    processes: int = processes_setting()
    gpu_num: int = gpu_setting()


@memory_advice("Lower --share_size, --replay_size or --max_length.")
def run(options: Options, given: Given) -> dict[str, Any]:
    require_extra("applications", "pycrfsuite")
    run_dir = RunDir(options.location.path, RUN_KIND)
    flags = flags_for_mode(given, options.mode, _MODES, run_dir.path, _MISTAKEN_FOR)
    if options.mode == "select":
        return _select(run_dir, options, flags)
    if options.mode == "tag":
        return _tag(run_dir, options)
    config = run_dir.resolve(ActiveLearningConfig, flags)
    config.check()
    with stop_requests() as stop, workers(options.processes) as parallel_map:
        start_tensorflow(options.gpu_num)
        from tfrl.applications.active_learning.train import train

        metrics = train(run_dir, config, parallel_map, stop)
    rows = [["", "test accuracy", "tokens labelled"]]
    for name, title in _TITLES.items():
        if name not in metrics["episodes"]:
            continue
        tokens = f"{metrics['tokens'][name]:.0f}" if name in metrics["tokens"] else ""
        rows.append([title, mean_and_error(metrics["episodes"][name], 3), tokens])
    print(f"{run_dir.path}: paired deployment episodes, with the standard error.\n{aligned(rows)}")
    return metrics | {"run_dir": str(run_dir.path)}


def _select(run_dir: RunDir, options: Options, flags: dict[str, Any]) -> dict[str, Any]:
    from tfrl.applications.active_learning import labelling

    if options.output or not options.labelled:  # The last round only fits the tagger.
        require(pool=options.pool)
    _check_output(options)
    config, selector = options.config, options.selector
    has_policy = run_dir.is_resumed or run_dir.best_checkpoints.steps() or selector == "policy"
    if has_policy:
        # The run's values of these two describe its training files, and not this pool.
        formats = {"encoding": config.files.encoding, "pool_format": config.pool_format}
        config = run_dir.load_config(ActiveLearningConfig, flags | formats)
    elif not run_dir.settings_file.exists():
        run_dir.check_writable()
    else:
        run_dir.stored_flags()  # It refuses another command's run.
    if selector == "auto":
        selector = "policy" if has_policy else "least_confidence"
    folder = labelling.tagger_folder(run_dir, options.tagger)
    files = data.column_files(options.labelled) if options.labelled else []
    labelled = data.read_labelled(files, config.files.encoding)
    pool = data.read_unlabelled(options.pool, config) if options.pool else []
    curve = labelling.finish_round(folder, labelled) if labelled else []
    if curve:
        rows = [["sequences", "tokens", "accuracy"]]
        for point in curve:
            accuracy = "" if point.accuracy is None else f"{point.accuracy:.3f}"
            rows.append([str(point.sequences), str(point.tokens), accuracy])
        _log.info("Saved %s. The rounds so far:\n%s", folder / labelling.TAGGER_FILE, aligned(rows))
    selected = []
    if pool:
        _log.info("Using --selector=%s.", selector)
        if selector == "policy":
            start_tensorflow(options.gpu_num)
        selected = labelling.select(run_dir, config, selector, pool, labelled, options.count)
    for sequence in selected:
        print(sequence["index"], " ".join(sequence["tokens"]), sep="\t")
    if options.output:
        # It begins with blank lines, since the file that it is appended to may not end with one.
        blocks = ["", *("\n".join(sequence["tokens"]) for sequence in selected), ""]
        write_text(Path(options.output), "\n\n".join(blocks))
    return {"selected": selected, "curve": msgspec.to_builtins(curve)}


def _tag(run_dir: RunDir, options: Options) -> dict[str, Any]:
    from tfrl.applications.active_learning import labelling

    require(input=options.input)
    _check_output(options)
    folder = labelling.tagger_folder(run_dir, options.tagger)
    tagged = labelling.tag(folder, data.read_unlabelled(options.input, options.config, 1))
    blocks = ("\n".join(map(" ".join, zip(*sentence, strict=True))) for sentence in tagged)
    text = "".join(f"{block}\n\n" for block in blocks)
    if options.output:
        write_text(Path(options.output), text)
    else:
        print(text, end="")
    return {"labels": [sentence.labels for sentence in tagged]}


def _check_output(options: Options) -> None:
    if options.output:
        if Path(options.output).exists():
            raise InputError(f"{options.output} exists, and may hold your labels. Change --output.")
        check_output(Path(options.output), [options.location.path])
