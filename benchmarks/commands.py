"""Running tfrl's commands as a user would, and measuring them."""

import json
import os
import subprocess
import sys
import tempfile
import time
from typing import Any

from tfrl.bin.tables import comparison_table


def measured(
    *arguments: str, may_refuse: bool = False, python: str = sys.executable
) -> dict[str, Any]:
    """A command's result, or its refusal, with its seconds and peak GiB."""
    command, start = [python, "-P", "-m", "tfrl", *arguments, "--json"], time.monotonic()
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process:
            assert process.stdout
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        log.seek(0)
        code = os.waitstatus_to_exitcode(status)
        if code and not (may_refuse and code == 2):
            sys.exit(log.read())
        result = {"refusal": log.readlines()[-1]} if code else json.loads(output.splitlines()[-1])
    return dict(result, seconds=time.monotonic() - start, gib=usage.ru_maxrss / 2**20)


def trained(log_root: str, name: str, *flags: str) -> str:
    """Trains or resumes a summarizer, and returns its folder."""
    result = measured("train", f"--log_root={log_root}", f"--exp_name={name}", *flags)
    times = f"{result['seconds']:.0f} s, {result['seconds_per_step']:.3f} s per step"
    print(f"{name}: trained in {times}", flush=True)
    return str(result["run_dir"])


def decoded(run: str, *flags: str) -> str:
    """Decodes a run's last checkpoint, and returns the output folder."""
    result = measured("decode", f"--model={run}", "--decode_from=train", *flags)
    speed = f"{1000 * result['seconds_per_article']:.1f} ms per article"
    print(
        f"  ROUGE-L {result['rougeL']:.2f} (Lead {result['lead']['rougeL']:.2f}), {speed}",
        flush=True,
    )
    return str(result["output_dir"])


def print_comparison(groups: dict[str, list[str]]) -> None:
    runs = (f"--runs={label}:{folder}" for label, folders in groups.items() for folder in folders)
    print(comparison_table(measured("compare", *runs)["groups"]), flush=True)
