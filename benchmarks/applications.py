"""An application beside its baselines over several seeds, with intervals of the differences.

    python benchmarks/applications.py active-learning --data_path=conll2000
    python benchmarks/applications.py evolve
    python benchmarks/applications.py recursive-learner --seeds=1

Flags that it does not know go to the command.
"""

import argparse
from collections.abc import Mapping, Sequence

import numpy as np
from scipy import stats

from commands import measured


def compare(by_method: Mapping[str, Sequence[float]], digits: int) -> None:
    """Prints each method's mean, and the first one's lead over it with a paired 95% interval."""
    first, *_ = by_method.values()
    for method, scores in by_method.items():
        line = f"{method:18}{np.mean(scores):.{digits}f}"
        if scores is not first:
            leads = np.subtract(first, scores)
            line += f"  lead {leads.mean():+.{digits}f}"
            if len(leads) > 1:
                low, high = stats.ttest_1samp(leads, 0).confidence_interval()
                line += f" ({low:+.{digits}f} to {high:+.{digits}f})"
        print(line, flush=True)


def active_learning(seeds: int, flags: list[str]) -> None:
    """Each seed has its own split and its own policy, so the intervals are over seeds."""
    flags = ["--config=tokens", "--episode_test=20", *flags]
    runs = [
        measured("active-learning", f"--seed={seed}", f"--exp_name=tokens_{seed}", *flags)
        for seed in range(seeds)
    ]
    by_method = {x: [np.mean(run["episodes"][x]) for run in runs] for x in runs[0]["episodes"]}
    print(f"{np.median([run['seconds'] for run in runs]):.0f} s a run. By seed:", by_method)
    compare(by_method, 3)


def evolve(flags: list[str]) -> None:
    """The recipe has its own seeds. A seed's score is the mean over an instance's tasks."""
    for instance in ("polynomials", "mixed"):
        own = f"--instances={instance}", f"--exp_name={instance}"
        run = measured("evolve", "--config=regression", *own, *flags)
        tasks = list(run["by_seed"].values())
        print(f"{instance}, in {run['seconds']:.0f} s:")
        compare({x: np.mean([task[x] for task in tasks], 0) for x in tasks[0]}, 1)


def recursive_learner(seeds: int, flags: list[str]) -> None:
    own = [(f"--seed={seed}", f"--exp_name=multilingual_{seed}") for seed in range(seeds)]
    runs = [measured("recursive-learner", "--config=multilingual", *x, *flags) for x in own]
    for terms in ("5", "10"):
        print(f"{terms} terms:")
        names = "accuracy", "seen_pairs", "gru"
        compare({name: [run[f"{name}_by_terms"][terms] for run in runs] for name in names}, 3)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("command", choices=("active-learning", "evolve", "recursive-learner"))
    parser.add_argument("--seeds", type=int, default=3)
    options, flags = parser.parse_known_args()
    if options.command == "active-learning":
        active_learning(options.seeds, flags)
    elif options.command == "evolve":
        evolve(flags)
    else:
        recursive_learner(options.seeds, flags)


if __name__ == "__main__":
    main()
