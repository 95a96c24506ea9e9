"""Learn chain rules from a knowledge graph, and rank its test triples with them.

Flags and defaults are the original Neural-LP's. With the same --exp_name, a run resumes where it
was saved and keeps its settings. With --preds, it only scores a file of predictions."""

import dataclasses
import datetime
import os
from pathlib import Path
from typing import Any

from tfrl.bin.flags import Given, require
from tfrl.bin.tables import rank_table
from tfrl.errors import InputError
from tfrl.rules.config import Job, RunConfig
from tfrl.run.devices import start_tensorflow
from tfrl.run.memory import memory_advice
from tfrl.settings import Settings, setting

DEFAULT_RECIPE = "original"  # The settings' own defaults.


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    exps_dir: str = setting("runs", "The folder that holds runs.")
    log_root: str = setting("", "Another name for --exps_dir.")
    exp_name: str = setting("", "This run's folder within it; if unset, the date and time.")
    gpu: str = setting("", "The GPU's number, or -1 for the CPU; if unset, the first there is.")
    config: RunConfig = RunConfig()
    job: Job = Job()
    v: bool = setting(False, "Also report each relation.")
    preds: str = setting("", "A test_predictions.txt to score, instead of training.")
    truths: str = setting("", "For --preds: the graph with every known triple, as for --datadir.")


@memory_advice("Lower --batch_size or --num_step, or set --max_degree.")
def run(options: Options, given: Given) -> dict[str, Any]:
    figures, per_relation = _score(options) if options.preds else _learn(options, given)
    print(
        rank_table(
            (per_relation if options.v else {}) | {"": figures}, options.config.ranking.top_k
        )
    )
    if "accuracy" in figures:
        print(f"Accuracy: {figures['accuracy']:.4f}")
    if "run_dir" in figures:
        print(
            f"{figures['run_dir']}: epoch {figures['best_epoch']} of {figures['epochs']},"
            f" {figures['seconds_per_epoch']:.2f} s per epoch."
        )
    return figures | ({"per_relation": per_relation} if options.v else {})


def _learn(options: Options, given: Given) -> tuple[dict[str, Any], dict[str, Any]]:
    if "exps_dir" in given.values and options.log_root not in ("", options.exps_dir):
        raise InputError("--exps_dir and --log_root are one flag. Give one of them.")
    name = options.exp_name or datetime.datetime.now().strftime("%y-%m-%d-%H-%M-%S")
    folder = Path(options.log_root or options.exps_dir, name)
    if "gpu" in given.values:  # Empty means the CPU, as in the original.
        os.environ["CUDA_VISIBLE_DEVICES"] = options.gpu or "-1"
    # A step's kernels are too small or too serial to share; another core makes the next plan.
    start_tensorflow(gpu=0, threads=1)
    from tfrl.rules.learning.job import learn

    figures, per_relation = learn(folder, options.job, given.values)
    return figures | {"run_dir": str(folder)}, per_relation


def _score(options: Options) -> tuple[dict[str, Any], dict[str, Any]]:
    from tfrl.rules.outputs.predictions import read_predictions, read_truths

    truths, data = None, options.config.data
    if not options.job.raw:
        require(truths=options.truths or data.datadir)
        truths = read_truths(Path(options.truths or data.datadir), data.triples)
    queries, ranks = read_predictions(Path(options.preds), truths)
    config = options.config.ranking
    return ranks.figures(config, data.seed), ranks.figures_by(queries, config, data.seed)
