"""Runs `--config=auto` on one graph, and prints its test scores, time and peak memory.

It also scores the run's exported rules by maximum aggregation. Run nothing else meanwhile, since
the search and the length of training depend on the speed.
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any

from commands import measured
from tfrl.files.reading import FileOptions
from tfrl.rules import dataset
from tfrl.rules.config import DataConfig, read_flags
from tfrl.rules.ranking import rank
from tfrl.rules.reasoner import Reasoner
from tfrl.rules.rule_sets import RuleSet, read_rules

_SHOWN_FLAGS = ("architecture", "num_step", "rank", "no_norm", "constants", "max_epoch")
_RESULTS: tuple[str, ...] = ("mrr", "hits@1", "hits@10", "frequency_mrr", "exported_mrr", "auc")
_RESULTS += ("auc_with_negatives", "seconds", "gib")


def exported_mrr(run: Path, graph: Path) -> float:
    """Returns the test MRR of `rules.anyburl`. The graph must come with its three splits."""
    model, data = Reasoner.read(run), dataset.load(DataConfig(str(graph)))
    rules = RuleSet(model, read_rules(run / "rules.anyburl", model.notation, FileOptions()))
    ranks = rank(rules, data.questions(data.splits["test"]), data.known).filtered
    return float(ranks.reciprocal().mean())


def learn(options: argparse.Namespace, root: str, seed: int) -> dict[str, Any]:
    flags = [f"--datadir={options.graph}", f"--time_budget={options.time_budget}", f"--seed={seed}"]
    if (negatives := options.graph / "test_negatives.txt").exists():
        flags.append(f"--test_negatives={negatives}")
    place = "neural-lp", f"--log_root={root}"
    result = measured(*place, f"--exp_name={seed}", "--config=auto", *flags)
    run = Path(result["run_dir"])
    if options.test_graph:
        other = f"--datadir={options.test_graph}", f"--from_model_ckpt={run}", "--no_train"
        scores = measured(*place, f"--exp_name={seed}_other", *other, "--no_rules")
        result = scores | {name: result[name] for name in ("seconds", "gib")}
    elif options.exported:
        result["exported_mrr"] = exported_mrr(run, options.graph)
    if (negatives := options.graph / "valid_negatives.txt").exists():
        again = f"--valid_negatives={negatives}", "--no_train", "--no_rules", "--no_preds"
        result["auc_with_negatives"] = measured(*place, f"--exp_name={seed}", *again)["auc"]
    stored = read_flags(run)
    print(run, *(f"{name}={stored[name]}" for name in _SHOWN_FLAGS), flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graph", type=Path, required=True)
    parser.add_argument("--test_graph", help="Score on this graph of other entities instead.")
    parser.add_argument("--time_budget", type=float, default=300)
    parser.add_argument("--seeds", type=int, nargs="+", default=[33])
    parser.add_argument("--exported", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--log_root", type=Path, default=Path("runs/auto_rules"))
    options = parser.parse_args()
    options.log_root.mkdir(parents=True, exist_ok=True)
    root = tempfile.mkdtemp(dir=options.log_root)  # A finished run would not train again.
    results = [learn(options, root, seed) for seed in options.seeds]
    for name in _RESULTS:
        if values := [result[name] for result in results if name in result]:
            each = ", ".join(f"{value:.4g}" for value in values)
            print(f"  {name}: {statistics.fmean(values):.4g} ({each})")


if __name__ == "__main__":
    main()
