"""A run that split its own input keeps that split, whichever version of the rules made it."""

import json
from pathlib import Path

import pytest

from tests.compatibility.store import SPLITTING_RUNS
from tests.compatibility.test_compatibility import unpacked
from tfrl.applications.recursive_learner.config import RecursiveLearnerConfig
from tfrl.applications.recursive_learner.data import load_splits

stored = unpacked("application-splits")


@pytest.mark.parametrize("command", SPLITTING_RUNS)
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
    splits = load_splits(RecursiveLearnerConfig(str(path)), split_version=1)
    digits = {name: [row[0] for row in split[2]] for name, split in splits.items()}
    assert digits == {"train": [1, 0, 9, 4, 3, 6], "valid": [2, 5], "test": [8, 7]}
