"""A run that split its own input keeps that split, whichever version of the rules made it.

`python -m tests.compatibility.test_application_splits application-splits-N.tar.xz` stores some.
"""

import contextlib
import json
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest

from tests.applications.tiny import FLAGS, tagged_text
from tests.compatibility.store import anonymous, forget_this_machine
from tests.compatibility.test_compatibility import unpacked
from tests.support import run, toy_pairs
from tfrl.applications.recursive_learner import config, expressions

_RUNS = {
    "language-model": {"data_path": "texts", "embed_size": 4, "hidden_size": 4, "num_iters": 2},
    "active-learning": FLAGS["active-learning"]
    | {"data_path": "tags", "episode_test": 1, "network": "parameter_rnn"},
}

stored = unpacked("application-splits")


@pytest.mark.parametrize("command", _RUNS)
def test_a_stored_run_is_tested_on_the_rows_that_it_held_out(tfrl, stored, eager, command):
    then = json.loads(Path(command, "result.json").read_text())["figures"]
    outcome = tfrl(
        command, log_root=".", **{"processes": 1} if command == "active-learning" else {}
    )
    assert outcome.status == 0, outcome.err
    now = json.loads(Path(command, "result.json").read_text())["figures"]
    assert now == pytest.approx(then, rel=1e-3)


def test_expressions_are_split_as_version_1_did(tmp_path):
    (path := tmp_path / "sums.txt").write_text("".join(f"{n}+0={n}\n" for n in range(10)))
    splits = expressions.corpus(config.RunConfig(str(path)), split_version=1)
    digits = {name: [row[0] for row in split[2]] for name, split in splits.items()}
    assert digits == {"train": [1, 0, 9, 4, 3, 6], "valid": [2, 5], "test": [8, 7]}


def _store(folder, logs):
    """Each input has a layout that the versions of the rules read differently."""
    lines = [row["article"] + "\n" for row in toy_pairs(80)]
    files = {
        "texts/the-night-train.txt": "".join(lines[:40]),
        "texts/more.txt": "".join(lines[40:]),
        "tags/train.txt": tagged_text(),
        "tags/dev.txt": tagged_text(16, 1),
    }
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    for command, flags in _RUNS.items():
        assert run(logs, command, log_root=".", **flags).json
    forget_this_machine(folder)


if __name__ == "__main__":
    with (
        tarfile.open(sys.argv[1], "x:xz") as archive,
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryDirectory() as logs,
        contextlib.chdir(folder),
    ):
        _store(Path(folder), Path(logs))
        archive.add(".", filter=anonymous)
