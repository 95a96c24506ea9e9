"""Does the critic help? One MLE model, continued by actor-critic and by the MLE control.

Both continuations get the same recipe, steps, seeds and decoding, and their final checkpoints are
scored. Started again, it resumes. Further flags go to the actor-critic runs.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tfrl.bin.tables import rouge_table
from tfrl.files.config import FileOptions
from tfrl.files.tables import json_rows
from tfrl.text.rouge import Rouge

_RESAMPLES = 10_000


def tfrl(*arguments: str) -> dict[str, Any]:
    output = subprocess.check_output(
        [sys.executable, "-m", "tfrl", *arguments, "--json"], text=True
    )
    return dict(json.loads(output.splitlines()[-1]))


def measure(options: argparse.Namespace, name: str, *flags: str) -> dict[str, Any]:
    common = (f"--data_path={options.data_path}", f"--log_root={options.log_root}")
    start = time.monotonic()
    trained = tfrl("train", *common, f"--exp_name={name}", *flags)
    seconds = time.monotonic() - start
    result = tfrl("decode", *common, f"--exp_name={name}", f"--split={options.split}")
    print(
        f"{name}: ROUGE-L {result['rougeL']:.2f}; trained in {seconds:.0f} s,"
        f" {trained['seconds_per_step']:.3f} s per step",
        flush=True,
    )
    return result


def per_example(results: list[dict[str, Any]]) -> NDArray[np.float64]:
    """ROUGE-L, [runs, examples]."""

    def texts(result: dict[str, Any], kind: str) -> list[str]:
        path = Path(result["output_dir"], f"{kind}.jsonl")
        return [row["text"] for _, row in json_rows(path, FileOptions(encoding="utf-8"))]

    rouge = Rouge([[text] for text in texts(results[0], "reference")])
    return np.array([100 * rouge.score(texts(r, "decoded")).values[:, -1, -1] for r in results])


def gain(differences: NDArray[np.float64]) -> str:
    """The mean, and its 95% interval when both seeds and examples are resampled."""
    generator = np.random.default_rng(0)
    means = [
        differences[np.ix_(*(generator.integers(n, size=n) for n in differences.shape))].mean()
        for _ in range(_RESAMPLES)
    ]
    low, high = np.percentile(means, [2.5, 97.5])
    return f"{differences.mean():+.2f} ({low:+.2f} to {high:+.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_path", required=True)
    parser.add_argument("--log_root", default="runs/critic_gain")
    parser.add_argument("--split", default="test")
    parser.add_argument("--seeds", type=int, default=3)
    options, critic_flags = parser.parse_known_args()

    groups = {"MLE": [measure(options, "mle", "--config=small")]}
    for seed in range(1, options.seeds + 1):
        flags = ("--config=small_finetune", f"--init_from={options.log_root}/mle", f"--seed={seed}")
        control = measure(options, f"control_{seed}", *flags)
        tuned = measure(options, f"actor_critic_{seed}", *flags, "--ac_training", *critic_flags)
        groups.setdefault("MLE continued", []).append(control)
        groups.setdefault("Actor-critic", []).append(tuned)

    lead = groups["MLE"][0]["lead"]
    rows = {f"Lead ({lead.pop('rule')})": lead}
    for name, results in groups.items():
        rows[name] = {key: float(np.mean([result[key] for result in results])) for key in lead}
    print(rouge_table(rows))
    scores = {name: per_example(results) for name, results in groups.items()}
    for name in ("MLE", "MLE continued"):
        print(f"ROUGE-L gained over {name}: {gain(scores['Actor-critic'] - scores[name])}")


if __name__ == "__main__":
    main()
