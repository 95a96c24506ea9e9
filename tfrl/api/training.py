"""Training from Python."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tfrl.errors import Error, InputError
from tfrl.run.children import child

_FAILURE = "tfrl train: "  # How its message starts.


class Trained(NamedTuple):
    run_dir: Path
    step: int
    loss: float | None
    seconds_per_step: float


def train(
    data_path: str | os.PathLike[str], **flags: str | float | bool | os.PathLike[str]
) -> Trained:
    """Runs `tfrl train` with these flags, as a process that leaves this one's TensorFlow alone."""
    given, last = {"data_path": data_path, **flags, "json": True}, ""
    with child("train", given, subprocess.PIPE, subprocess.PIPE) as process:
        assert process.stdout and process.stderr
        for line in process.stderr:
            sys.stderr.write(line)
            if line.startswith(_FAILURE) or last:
                last += line.removeprefix(_FAILURE)
        output, status = process.stdout.read(), process.wait()
    if status:
        kind = InputError if status == InputError.exit_status else Error
        raise kind(last.strip() or f"Training ended with status {status}.")
    result = json.loads(output.splitlines()[-1])
    return Trained(Path(result["run_dir"]), *(result[name] for name in Trained._fields[1:]))
