"""Each agent's default recipes over several seeds, and DQN and PPO beside Stable-Baselines3.

    pip install stable-baselines3
    python benchmarks/agents.py --log_root=runs/agents --peer=dqn-CartPole-v1,ppo-CartPole-v1

Steps per second count playing, updating and compiling, but not imports, validation or saving.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from commands import measured

CASES = {
    f"{label}-{env}": [*command.split(), f"--env={env}"]
    for label, command, envs in [
        ("dqn", "dqn", ("CartPole-v1", "Acrobot-v1")),
        ("double", "dqn --double", ("CartPole-v1", "Acrobot-v1")),
        ("ppo", "ppo", ("CartPole-v1", "Pendulum-v1")),
        ("impala", "impala", ("CartPole-v1",)),
    ]
    for env in envs
}


def run_peer(run: str, threads: int) -> dict[str, Any]:
    """Trains Stable-Baselines3 with the settings of a tfrl run, and returns its result."""
    script = Path(__file__).with_name("stable_baselines.py")
    return dict(json.loads(subprocess.check_output([sys.executable, script, run, str(threads)])))


def show(label: str, results: list[dict[str, Any]]) -> None:
    for key in ("return", "steps_per_second", "seconds"):
        if values := [result[key] for result in results if key in result]:
            each = ", ".join(f"{value:.1f}" for value in values)
            print(f"{label:38}{key:18}median {statistics.median(values):9.1f} ({each})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--log_root", required=True)
    parser.add_argument("--cases", default=",".join(CASES))
    parser.add_argument("--peer", default="", help="The cases that Stable-Baselines3 runs too.")
    parser.add_argument("--peer_threads", type=int, default=1)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    for case in options.cases.split(","):
        ours, theirs = [], []
        for seed in range(options.seeds):
            place = f"--log_root={options.log_root}", f"--exp_name={case}-{seed}"
            ours.append(measured(*CASES[case], f"--seed={seed}", *place))
            if case in options.peer.split(","):
                theirs.append(run_peer(ours[-1]["run_dir"], options.peer_threads))
        show(case, ours)
        show(f"{case}, Stable-Baselines3", theirs)


if __name__ == "__main__":
    main()
