"""Start-up, steps and memory, beside another installation of tfrl. Run nothing else meanwhile.

The two take turns on the made-up data of `speed.py`. The cache of compiled programs starts empty.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from commands import measured
from floors import SIZES
from speed import made_up_dataset

Figures = Iterator[tuple[str, float]]
_STEPS = {"SMALL": 60, "PAPER": 4}


def train(python: str, root: Path, name: str, size: str, *flags: str) -> dict[str, Any]:
    """Trains, and adds to the result the seconds until the end of the first new step."""
    log = root / name / "metrics.jsonl"
    earlier, start = len(log.read_text().splitlines()) if log.exists() else 0, time.time()
    places = f"--data_path={root.parent / size / 'data'}", f"--log_root={root}"
    sizes = (f"--{flag}={value}" for flag, value in SIZES[size].flags.items())
    command = "train", "--config=small", *places, f"--exp_name={name}", *sizes, *flags
    result = measured(*command, python=python)
    later = sum(json.loads(row)["seconds"] for row in log.read_text().splitlines()[earlier + 1 :])
    return result | {"first_step": log.stat().st_mtime - later - start}


def start_up(python: str, root: Path) -> Figures:
    for label, name, steps in (("first", "a", 2), ("repeated", "b", 2), ("resumed", "b", 4)):
        result = train(python, root, name, "SMALL", f"--max_iter={steps}")
        yield f"From a {label} `train` to its first step (s)", result["first_step"]
    (article := root / "article.txt").write_text(" ".join(f"w{n}" for n in range(1, 80)))
    result = measured("summarize", f"--model={root / 'b'}", str(article), python=python)
    yield "`summarize` on one article (s)", result["seconds"]


def small_steps(python: str, root: Path) -> Figures:
    steps = f"--max_iter={_STEPS['SMALL']}"
    yield "MLE step, SMALL (s)", train(python, root, "mle", "SMALL", steps)["seconds_per_step"]
    critic = "--ac_training", "--critic_warmup_batches=10"
    result = train(python, root, "actor_critic", "SMALL", steps, *critic)
    yield "Actor-critic step, SMALL (s)", result["seconds_per_step"]


def paper_steps(python: str, root: Path) -> Figures:
    result = train(python, root, "paper", "PAPER", f"--max_iter={_STEPS['PAPER']}")
    yield "MLE step, PAPER (s)", result["seconds_per_step"]
    yield "Peak memory, PAPER (GiB)", result["gib"]


def quick_start(python: str, root: Path) -> Figures:
    result = measured("quickstart", f"--log_root={root / 'quickstart'}", python=python)
    yield "The quick start (s)", result["seconds"]
    yield "The quick start's ROUGE-L", result["actor_critic"]["rougeL"]


_PARTS: dict[str, Callable[[str, Path], Figures]] = {
    part.__name__: part for part in (start_up, small_steps, paper_steps, quick_start)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", required=True, help="The other installation's `python`.")
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=list(_PARTS))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TFRL_CACHE"] = scratch
        for name, size in SIZES.items():
            made_up_dataset(Path(scratch, name), size)
        print("| Work | Baseline | This one | Ratio |\n|---|---|---|---|")
        for part in options.parts:
            before = dict(_PARTS[part](options.baseline, Path(scratch, "baseline")))
            for work, now in _PARTS[part](sys.executable, Path(scratch, "now")):
                cells = f"{before[work]:.3g} | {now:.3g} | {now / before[work]:.2f}"
                print(f"| {work} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
