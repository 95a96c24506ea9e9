"""An application beside its baselines over several seeds, with intervals of the differences.

    python benchmarks/applications.py active-learning --data_path=conll2000
    python benchmarks/applications.py evolve
    python benchmarks/applications.py language-model --config=shakespeare --data_path=input.txt
    python benchmarks/applications.py recursive-learner --seeds=1

Flags that it does not know go to the command.
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from scipy import stats

from commands import measured
from tfrl.applications.language_model.config import LanguageModelConfig
from tfrl.applications.language_model.data import read_splits
from tfrl.training.run_dir import RunDir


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


def language_model(flags: list[str]) -> None:
    """One seed, beside a trigram model that has the run's vocabulary and splits."""
    result = measured("language-model", *flags)
    folder = Path(result["run_dir"])
    config = RunDir.open(folder).load_config(LanguageModelConfig)
    words = {line.split()[0] for line in (folder / "vocab").read_text("utf-8").splitlines()}
    splits = {
        name: [[word if word in words else "<unk>" for word in line] for line in lines]
        for name, lines in read_splits(config)[0].items()
    }
    # The trigram model chooses nothing on the validation split, so it may learn from that too.
    baseline = kneser_ney_perplexity(splits["train"] + splits["valid"], splits["test"])
    print(f"Test perplexity: {result['perplexity']:.1f}, in {result['seconds']:.0f} s")
    print(f"Kneser-Ney trigrams: {baseline:.1f}")


def kneser_ney_perplexity(train: list[list[str]], test: list[list[str]]) -> float:
    """Interpolated Kneser-Ney trigrams (Chen and Goodman 1999), with a discount of 0.75."""

    def trigrams(lines: list[list[str]]) -> list[tuple[str, ...]]:
        padded = (["<s>", "<s>", *line, "</s>"] for line in lines)
        return [tuple(line[n : n + 3]) for line in padded for n in range(len(line) - 2)]

    # Below the highest order, a gram's count is the number of distinct words that precede it.
    counts = grams = Counter(trigrams(train))
    for _ in range(2):
        grams = Counter(gram[1:] for gram in grams)
        counts = counts + grams
    followers: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
    for gram, count in counts.items():
        followers[gram[:-1]][gram[-1]] = count
    totals = {context: seen.total() for context, seen in followers.items()}

    log_probs = []
    for *context, word in trigrams(test):
        probability = 1 / len(followers[()])
        for key in ((), tuple(context[1:]), tuple(context)):
            if seen := followers.get(key):
                share = max(seen[word] - 0.75, 0) + 0.75 * len(seen) * probability
                probability = share / totals[key]
        log_probs.append(np.log(probability))
    return float(np.exp(-np.mean(log_probs)))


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
    commands = "active-learning", "evolve", "language-model", "recursive-learner"
    parser.add_argument("command", choices=commands)
    parser.add_argument("--seeds", type=int, default=3)
    options, flags = parser.parse_known_args()
    if options.command == "active-learning":
        active_learning(options.seeds, flags)
    elif options.command == "evolve":
        evolve(flags)
    elif options.command == "language-model":
        language_model(flags)
    else:
        recursive_learner(options.seeds, flags)


if __name__ == "__main__":
    main()
