"""Tunes one run for several rewards by several RL methods, and scores the results on test data.

Each run has the default settings, except for the flags after `--`. For each reward and method, it
prints the final checkpoints' mean reward and ROUGE-L, and what training has cost. With --plot, it
also draws the training reward against the KL divergence, the reward's calls and the time.
Started again, it resumes, but then its total times mean nothing.
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from commands import measured
from tfrl.bin.tables import aligned, mean_and_error
from tfrl.summarizer.config import LCS
from tfrl.training.metrics import read_metrics

METHODS = {
    "self-critic": ["--rl_training"],
    "RLOO": ["--group_baseline=rloo"],
    "GRPO": ["--group_baseline=grpo"],
    "actor-critic": ["--ac_training"],
}
CARELESS = [f"careless_rewards:{name}" for name in ("length", "keyword", "copying")]
POINTS = 10  # Of each curve.

Rows = list[dict[str, float]]


def plot(curves: dict[str, dict[str, list[Rows]]], path: str) -> None:
    """Draws a row of three charts for each reward. Each point is a mean over seeds and steps."""
    from matplotlib import pyplot

    costs = {"kl": "KL divergence (nats)", "reward_calls": "Reward calls", "seconds": "Seconds"}
    size = 11, 3 * len(curves)
    figure, grid = pyplot.subplots(len(curves), 3, figsize=size, sharey="row", squeeze=False)
    for row, (reward, methods) in zip(grid, curves.items(), strict=True):
        row[0].set_ylabel(f"Sampled reward: {reward.rpartition(':')[2]}")
        for axes, (name, label) in zip(row, costs.items(), strict=True):
            axes.set_xlabel(label)
            for method, runs in methods.items():
                x, y = (
                    np.mean([[r[key] for r in run] for run in runs], 0) for key in (name, "reward")
                )
                parts = (np.array_split(v, POINTS) for v in (x if name == "kl" else x.cumsum(), y))
                axes.plot(*([part.mean() for part in each] for each in parts), ".-", label=method)
    grid[0, 0].legend()
    figure.savefig(path, bbox_inches="tight", metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="The run to start from.")
    parser.add_argument("--data_path", required=True)
    parser.add_argument("--rewards", nargs="+", default=CARELESS)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--log_root", default="runs/rewards")
    parser.add_argument("--plot", help="An .svg file. It needs matplotlib, and a KL penalty.")
    parser.add_argument("flags", nargs="*", help="More flags of `tfrl train`.")
    options = parser.parse_args()
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *sys.path[1:]])

    def scored(run: str, reward: str) -> dict[str, Any]:
        flags = "--decode_from=train", f"--reward_function={reward}"
        return measured("decode", f"--model={run}", f"--data_path={options.data_path}", *flags)

    curves: dict[str, dict[str, list[Rows]]] = {}
    for reward in options.rewards:
        start = scored(options.model, reward)
        table = [[reward, "Reward", "ROUGE-L", "KL", "Reward calls", "Seconds per step"]]
        table.append(["Start", f"{start['reward']:.3f}", f"{start['rougeL']:.2f}", "", "", ""])
        for method in options.methods:
            results, runs = [], curves.setdefault(reward, {}).setdefault(method, [])
            for seed in range(options.seeds):
                name = f"{'rouge' if reward == LCS else reward.rpartition(':')[2]}_{method}_{seed}"
                run = measured(
                    *("train", f"--log_root={options.log_root}", f"--exp_name={name}"),
                    *(f"--init_from={options.model}", f"--data_path={options.data_path}"),
                    *(f"--reward_function={reward}", f"--seed={seed}", "--noeval"),
                    *METHODS[method],
                    *options.flags,
                )
                results.append(scored(run["run_dir"], reward) | {"pace": run["seconds_per_step"]})
                runs.append(read_metrics(Path(run["run_dir"])))
            last = [row for rows in runs for row in rows[-len(rows) // POINTS :]]
            table.append(
                [
                    method,
                    mean_and_error([result["reward"] for result in results], 3),
                    mean_and_error([result["rougeL"] for result in results], 2),
                    f"{np.mean([row.get('kl', np.nan) for row in last]):.2f}",
                    f"{sum(row['reward_calls'] for row in runs[0]):,.0f}",
                    f"{np.mean([result['pace'] for result in results]):.3f}",
                ]
            )
        print(aligned(table), end="\n\n", flush=True)
    if options.plot:
        plot(curves, options.plot)


if __name__ == "__main__":
    main()
