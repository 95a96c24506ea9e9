"""Learn rules from a knowledge graph, and rank its test triples with them.

For one file of triples, it chooses its own settings (--config=auto). For a folder or an archive,
the defaults are the original Neural-LP's. With the same --exp_name, a run resumes where it was
saved and keeps its settings. With --preds, it only scores a file of predictions."""

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfrl.bin.tables import rank_table
from tfrl.errors import InputError
from tfrl.flags import Given, require
from tfrl.rules.config import RankingConfig, TripleOptions
from tfrl.rules.job import MEMORY_ADVICE, TrainingOptions, run_folder, run_training
from tfrl.settings import setting
from tfrl.training.devices import memory_advice, start_tensorflow

if TYPE_CHECKING:
    from tfrl.rules.ranking import RuleResults

COMMON_FLAGS = """
    config exps_dir exp_name gpu v json datadir test_fraction max_degree seed architecture rank
    num_step batch_size max_epoch learning_rate top_k rule_thr time_budget
"""
DEFAULT_RECIPE = "auto for one file, original for a folder"
_FOR_PREDS = {"preds", "truths", "datadir", "query_is_language", "raw", "v", "seed"}
_FOR_PREDS |= TripleOptions().flat().keys() | RankingConfig().flat().keys() - {"accuracy"}


class Options(TrainingOptions):
    v: bool = setting(False, "Also report each relation.")
    preds: str = setting("", "A test_predictions.txt to score, instead of training.")
    truths: str = setting(
        "", "The graph that --preds is scored against, in any form that --datadir takes."
    )


@memory_advice(MEMORY_ADVICE)
def run(options: Options, given: Given) -> dict[str, Any]:
    _refuse_ignored_flags(options, given)
    results = _score(options) if options.preds else _train(options, given)
    metrics, per_relation = results.metrics, results.per_relation
    total = {"optimistic" if metrics.get("optimistic") else "": metrics}
    if "frequency_mrr" in metrics:
        total["frequency baseline"] = results.baseline
    print(rank_table((per_relation if options.v else {}) | total, options.config.ranking.top_k))
    if metrics.get("optimistic"):
        print(f"{options.preds} lists no ties, so each answer counts as the first of any it has.")
    if "accuracy" in metrics:
        print(f"Accuracy: {metrics['accuracy']:.4f}")
    if "auc" in metrics:
        print(f"AUC of the confidences, for true against false test triples: {metrics['auc']:.4f}")
    if "run_dir" in metrics:
        print(
            f"{metrics['run_dir']}: epoch {metrics['best_epoch']} of {metrics['epochs']},"
            f" {metrics['seconds_per_epoch']:.2f} s per epoch."
        )
    return metrics | ({"per_relation": per_relation} if options.v else {})


def _refuse_ignored_flags(options: Options, given: Given) -> None:
    """Refuses a flag that only another mode would use."""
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


def _train(options: Options, given: Given) -> "RuleResults":
    began, folder = time.monotonic(), run_folder(given)
    if "gpu" in given.values:  # Empty means the CPU, as in the original.
        os.environ["CUDA_VISIBLE_DEVICES"] = options.gpu or "-1"
    # A step's kernels are too small or serial to share; another core builds the next subgraph.
    start_tensorflow(gpu=0, threads=1)
    return run_training(folder, given, began, from_python=False)


def _score(options: Options) -> "RuleResults":
    from tfrl.rules.predictions import KnownAnswers, score_predictions

    known, data = None, options.config.data
    if not options.job.raw:
        require(truths=options.truths or data.datadir)
        known = KnownAnswers(Path(options.truths or data.datadir), data)
    return score_predictions(Path(options.preds), known, options.config.ranking, data.seed)
