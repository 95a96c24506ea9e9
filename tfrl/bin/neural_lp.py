"""Learn chain rules from a knowledge graph, and rank its test triples with them.

Flags and defaults are the original Neural-LP's. With the same --exp_name, a run resumes where it
was saved and keeps its settings. With --preds, it only scores a file of predictions."""

import dataclasses
import datetime
import os
from pathlib import Path
from typing import Any

from tfrl.bin.tables import rank_table
from tfrl.errors import InputError
from tfrl.flags import Given, require
from tfrl.rules.config import Job, RankingConfig, RunConfig, TripleOptions
from tfrl.settings import Settings, setting
from tfrl.training.devices import memory_advice, start_tensorflow

DEFAULT_RECIPE = "original"  # The settings' own defaults.
_FOR_PREDS = {"preds", "truths", "datadir", "query_is_language", "raw", "v", "seed"}
_FOR_PREDS |= TripleOptions().flat().keys() | RankingConfig().flat().keys() - {"accuracy"}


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
    _refuse_ignored_flags(options, given)
    figures, per_relation = _score(options) if options.preds else _learn(options, given)
    total = {"optimistic" if figures.get("optimistic") else "": figures}
    print(rank_table((per_relation if options.v else {}) | total, options.config.ranking.top_k))
    if figures.get("optimistic"):
        print(f"{options.preds} lists no ties, so each answer counts as the first of any it has.")
    if "accuracy" in figures:
        print(f"Accuracy: {figures['accuracy']:.4f}")
    if "run_dir" in figures:
        print(
            f"{figures['run_dir']}: epoch {figures['best_epoch']} of {figures['epochs']},"
            f" {figures['seconds_per_epoch']:.2f} s per epoch."
        )
    return figures | ({"per_relation": per_relation} if options.v else {})


def _refuse_ignored_flags(options: Options, given: Given) -> None:
    """Refuse a flag that only another mode would use."""
    if options.preds:
        if ignored := sorted(given.values.keys() - _FOR_PREDS):
            flag = "config" if given.recipe else ignored[0]
            raise InputError(
                f"--preds only scores a file, and would ignore --{flag}. Leave out --{flag} to"
                " score, or --preds to train."
            )
        if options.truths and options.config.data.datadir not in ("", options.truths):
            raise InputError("With --preds, --truths and --datadir are one flag. Give one of them.")
    elif options.truths:
        raise InputError(
            "--truths is for scoring a file with --preds. To train on that graph, give --datadir."
        )
    if options.job.get_phead and options.job.no_preds:
        raise InputError("--get_phead and --no_preds exclude each other. Give one.")


def _learn(options: Options, given: Given) -> tuple[dict[str, Any], dict[str, Any]]:
    if "exps_dir" in given.values and options.log_root not in ("", options.exps_dir):
        raise InputError("--exps_dir and --log_root are one flag. Give one of them.")
    name = options.exp_name or datetime.datetime.now().strftime("%y-%m-%d-%H-%M-%S")
    folder = Path(options.log_root or options.exps_dir, name)
    if "gpu" in given.values:  # Empty means the CPU, as in the original.
        os.environ["CUDA_VISIBLE_DEVICES"] = options.gpu or "-1"
    # A step's kernels are too small or too serial to share; another core makes the next plan.
    start_tensorflow(gpu=0, threads=1)
    from tfrl.rules.train import learn

    figures, per_relation = learn(folder, options.job, given.values, bool(given.recipe))
    return figures | {"run_dir": str(folder)}, per_relation


def _score(options: Options) -> tuple[dict[str, Any], dict[str, Any]]:
    from tfrl.rules.ranking import read_predictions, read_truths

    truths, data = None, options.config.data
    if not options.job.raw:
        require(truths=options.truths or data.datadir)
        truths = read_truths(
            Path(options.truths or data.datadir), data.triples, data.query_is_language
        )
    queries, ranks, lists_ties = read_predictions(Path(options.preds), truths)
    config = options.config.ranking
    figures = ranks.figures(config, data.seed) | {"optimistic": not lists_ties}
    return figures, ranks.figures_by(queries, config, data.seed)
