"""Learn chain rules from a knowledge graph, and rank its test triples with them.

Flags and defaults are the original Neural-LP's. With the same --exp_name, a run resumes where it
was saved and keeps its settings. With --preds, it only scores a file of predictions."""

import datetime
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfrl.bin.tables import rank_table
from tfrl.errors import InputError
from tfrl.flags import Given, require
from tfrl.rules.config import JobConfig, RankingConfig, RuleConfig, TripleOptions
from tfrl.settings import Settings, setting
from tfrl.training.devices import memory_advice, start_tensorflow

if TYPE_CHECKING:
    from tfrl.rules.ranking import RuleResults

COMMON_FLAGS = """
    config exps_dir exp_name gpu v json datadir test_fraction max_degree seed architecture rank
    num_step batch_size max_epoch learning_rate top_k rule_thr
"""
DEFAULT_RECIPE = "original"  # The settings' own defaults.
_FOR_PREDS = {"preds", "truths", "datadir", "query_is_language", "raw", "v", "seed"}
_FOR_PREDS |= TripleOptions().flat().keys() | RankingConfig().flat().keys() - {"accuracy"}


class Options(Settings):
    exps_dir: str = setting("runs", "The folder that holds runs.")
    log_root: str = setting("", "Another name for --exps_dir.")
    exp_name: str = setting(
        "", "The name of this run's folder, inside --exps_dir. The default is the date and time."
    )
    gpu: str = setting(
        "", "The GPU's number, or -1 for the CPU. The default is the first GPU, if there is one."
    )
    config: RuleConfig = RuleConfig()
    job: JobConfig = JobConfig()
    v: bool = setting(False, "Also report each relation.")
    preds: str = setting("", "A test_predictions.txt to score, instead of training.")
    truths: str = setting(
        "", "The graph that --preds is scored against, in any form that --datadir takes."
    )


@memory_advice("Lower --batch_size or --num_step, or set --max_degree.")
def run(options: Options, given: Given) -> dict[str, Any]:
    _refuse_ignored_flags(options, given)
    results = _score(options) if options.preds else _train(options, given)
    metrics, per_relation = results.metrics, results.per_relation
    total = {"optimistic" if metrics.get("optimistic") else "": metrics}
    print(rank_table((per_relation if options.v else {}) | total, options.config.ranking.top_k))
    if metrics.get("optimistic"):
        print(f"{options.preds} lists no ties, so each answer counts as the first of any it has.")
    if "accuracy" in metrics:
        print(f"Accuracy: {metrics['accuracy']:.4f}")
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
    if options.job.outputs.get_phead and options.job.outputs.no_preds:
        raise InputError("--get_phead and --no_preds exclude each other. Give one.")


def _train(options: Options, given: Given) -> "RuleResults":
    if "exps_dir" in given.values and options.log_root not in ("", options.exps_dir):
        raise InputError("--exps_dir and --log_root are one flag. Give one of them.")
    name = options.exp_name or datetime.datetime.now().strftime("%y-%m-%d-%H-%M-%S")
    folder = Path(options.log_root or options.exps_dir, name)
    if "gpu" in given.values:  # Empty means the CPU, as in the original.
        os.environ["CUDA_VISIBLE_DEVICES"] = options.gpu or "-1"
    # A step's kernels are too small or serial to share; another core builds the next subgraph.
    start_tensorflow(gpu=0, threads=1)
    from tfrl.rules.run import RuleRun
    from tfrl.rules.train import train

    run_dir, job = RuleRun(folder), options.job
    run_dir.check_writable()
    start = run_dir.find_start(job)
    config = run_dir.resolve(RuleConfig, given.values, defaults=start.model_flags)
    require(datadir=config.data.datadir)
    if job.outputs.get_vocab_embed and not config.data.query_is_language:
        raise InputError("--get_vocab_embed needs --query_is_language.")
    if not given.recipe:  # One flag may override a recipe's choice, and leave others of it unused.
        _refuse_idle_flags(config, given, RuleConfig.from_flat(run_dir.resumed_flags()))
    results = train(run_dir, config, job, start)
    results.metrics["run_dir"] = str(folder)
    return results


def _refuse_idle_flags(config: RuleConfig, given: Given, stored: RuleConfig) -> None:
    """Refuses a new value for a flag that only another architecture or loss would read."""
    for name, switch, value in (
        ("rank", "architecture", "drum"),
        ("sharpness", "loss", "contrastive"),
    ):
        is_new = name in given.values and given.values[name] != stored.flat()[name]
        if is_new and config.flat()[switch] != value:
            raise InputError(f"--{name} needs --{switch}={value}. Give both, or neither.")


def _score(options: Options) -> "RuleResults":
    from tfrl.rules.ranking import KnownAnswers, score_predictions

    known, data = None, options.config.data
    if not options.job.raw:
        require(truths=options.truths or data.datadir)
        known = KnownAnswers(Path(options.truths or data.datadir), data)
    return score_predictions(Path(options.preds), known, options.config.ranking, data.seed)
