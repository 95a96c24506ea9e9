"""Compares RL methods: it tunes one run for each reward by each method, and scores on test data.

A run has no eval job, so any KL target is the constant one. Its other settings are the defaults,
and the flags after `--`. The script prints the final weights' reward, ROUGE-L and KL divergence,
and what training has cost. With --plot, which needs the `peers` extra, it also draws the reward
against each cost. Started again with the same settings, it keeps the finished runs.
"""

import argparse
import json
import shutil
import time
import zlib
from pathlib import Path
from typing import Any

import numpy as np

import tfrl
from tfrl.bin.tables import aligned
from tfrl.summarizer.config import LCS
from tfrl.training.devices import start_tensorflow

METHODS: dict[str, dict[str, Any]] = {
    "GRPO": {"group_baseline": "grpo"},  # The others are compared with the first.
    "RLOO": {"group_baseline": "rloo"},
    "self-critic": {"rl_training": True},
    "actor-critic": {"ac_training": True},
}
COSTS = {"kl": "KL divergence (nats per summary)", "calls": "Reward calls", "seconds": "Seconds"}

Point = dict[str, Any]  # A snapshot's scores and costs.
Curves = dict[str, list[list[Point]]]  # By method: each seed's points, from step 0 on.


def trained_curve(scorer: Any, reward: str, points: int, flags: dict[str, Any]) -> list[Point]:
    """Trains a run, and scores its weights at evenly spaced steps. Scoring is not timed."""
    import keras

    from tfrl.summarizer.run import SummarizerRun

    snapshots, calls, start = [], [], time.monotonic()

    def take_snapshot(step: int, logs: dict[str, float]) -> None:
        calls.append(logs["reward_calls"])
        if (step + 1) % (flags["max_iter"] // points) == 0:
            snapshots.append((callback.model.get_weights(), sum(calls), time.monotonic() - start))

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=take_snapshot)
    run = tfrl.train(reward_function=reward, callbacks=[callback], eval=False, **flags).run_dir
    actor = SummarizerRun(Path(run)).config.objective.actor
    warm_up_calls = actor.critic_warmup_batches * calls[0] if actor.ac_training else 0
    shutil.rmtree(run)
    return [scorer.score_start(reward)._asdict() | {"calls": 0, "seconds": 0}] + [
        scorer.score(weights, reward)._asdict()
        | {"calls": warm_up_calls + count, "seconds": seconds}
        for weights, count, seconds in snapshots
    ]


def mean_curve(runs: list[list[Point]], name: str) -> list[float]:
    """Returns a score's mean at each point, over the seeds and any articles."""
    return [float(np.mean([x[name] for x in points])) for points in zip(*runs, strict=True)]


def table(reward: str, curves: Curves) -> str:
    """Returns the final scores, and each method's difference from the first with its interval."""
    from tfrl.summarizer.compare import bootstrap_means

    finals = [np.array([run[-1]["rewards"] for run in runs])[..., None] for runs in curves.values()]
    resampled, (first, *_) = bootstrap_means(finals), curves
    goal, start = finals[0].mean(), curves[first][0][0]
    rows = [[reward, "Reward", f"Minus {first}'s", "ROUGE-L", "KL", "Calls", "Seconds", "Reached"]]
    rows.append(
        ["start", f"{np.mean(start['rewards']):.3f}", "", f"{start['rouge_l']:.2f}", *[""] * 4]
    )
    for (method, runs), means in zip(curves.items(), resampled, strict=True):
        rewards, calls = mean_curve(runs, "rewards"), mean_curve(runs, "calls")
        low, high = np.percentile(means - resampled[0], [2.5, 97.5])
        reached = [count for count, x in zip(calls, rewards, strict=True) if x >= goal - 1e-9]
        rows.append(
            [
                *(method, f"{rewards[-1]:.3f}"),
                f"{rewards[-1] - goal:.3f} ({low:.3f} to {high:.3f})",
                *(f"{mean_curve(runs, name)[-1]:.2f}" for name in ("rouge_l", "kl")),
                *(f"{calls[-1]:,.0f}", f"{mean_curve(runs, 'seconds')[-1]:.0f}"),
                f"after {reached[0]:,.0f} calls" if reached else "never",
            ]
        )
    return aligned(rows)


def plot(results: dict[str, Curves], path: str) -> None:
    """Draws a row of charts for each reward. Each point is a mean over the seeds."""
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "tfrl"}  # Small, and repeatable.
    size = 11, 3 * len(results)
    figure, grid = pyplot.subplots(
        len(results), len(COSTS), figsize=size, sharey="row", squeeze=False, layout="constrained"
    )
    for row, (reward, curves) in zip(grid, results.items(), strict=True):
        row[0].set_ylabel(f"Test reward: {reward.rpartition(':')[2]}")
        for axes, (cost, label) in zip(row, COSTS.items(), strict=True):
            axes.set_xlabel(label)
            axes.locator_params(axis="x", nbins=5)
            for method, runs in curves.items():
                style = {"label": method, "color": f"C{list(METHODS).index(method)}"}
                axes.plot(mean_curve(runs, cost), mean_curve(runs, "rewards"), ".-", **style)
    grid[0, -1].legend()
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, type=Path, help="The run to start from.")
    parser.add_argument("--data_path", required=True)
    parser.add_argument("--rewards", nargs="+", default=[LCS, "careless_rewards:copying"])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--points", type=int, default=4, help="It must divide --steps.")
    parser.add_argument("--every", type=int, default=1, help="Score every Nth test article.")
    parser.add_argument("--kl_batches", type=int, default=8)
    parser.add_argument("--log_root", type=Path, default=Path("runs/rewards"))
    parser.add_argument("--plot", help="An .svg file to write.")
    parser.add_argument("flags", nargs="*", help="More flags of `tfrl train`, as NAME=NUMBER.")
    options = parser.parse_args()
    start_tensorflow()
    from reward_scoring import Scorer

    scorer = Scorer(options.model, options.data_path, "test", options.every, options.kl_batches)
    flags = {name: json.loads(x) for name, x in (flag.split("=") for flag in options.flags)}
    flags |= {"init_from": options.model, "data_path": options.data_path}
    flags |= {"max_iter": options.steps, "log_root": options.log_root}
    settings = repr((flags, options.points, options.every, options.kl_batches))
    digest = f"{zlib.crc32(settings.encode()):08x}"
    results: dict[str, Curves] = {reward: {} for reward in options.rewards}
    for reward, curves in results.items():
        for seed in range(options.seeds):
            for method in options.methods:
                name = f"{'rouge' if reward == LCS else reward.rpartition(':')[2]}_{method}_{seed}"
                if not (file := options.log_root / f"{name}_{digest}.json").exists():
                    shutil.rmtree(options.log_root / name, ignore_errors=True)  # A stopped one.
                    own = flags | METHODS[method] | {"exp_name": name, "seed": seed}
                    file.write_text(json.dumps(trained_curve(scorer, reward, options.points, own)))
                curves.setdefault(method, []).append(json.loads(file.read_text()))
        print(table(reward, curves), end="\n\n", flush=True)
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
