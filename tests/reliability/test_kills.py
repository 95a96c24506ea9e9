"""SIGKILL and SIGTERM at any moment, against an undisturbed run."""

import os
import signal
import time

import numpy as np
import pytest

from tests.rules.graphs import QUICK, planted, write
from tests.support import TINY, Process, logged, run
from tfrl.training.checkpoints import CheckpointManager

LONG = pytest.mark.long


class Summarizer:
    command = "train"

    def __init__(self, data, length, **flags):
        self.length = 25 * length
        self.flags = TINY | {"data_path": data, "max_iter": self.length, "checkpoint_steps": 3}
        self.flags |= flags

    def manager(self, folder):
        return CheckpointManager(folder / "train")


class Rules:
    command = "neural-lp"

    def __init__(self, data, length):
        self.length = 3 * length
        self.flags = QUICK | {"datadir": data, "max_epoch": self.length, "min_epoch": self.length}
        self.flags |= {"dropout": 0.1, "resplit": True, "batch_size": 16}

    def manager(self, folder):
        return CheckpointManager(folder / "ckpt", "model")


def system(name, request, folder, length):
    if name == "rules":
        return Rules(write(folder / "graph.tsv", planted()), length)
    flags = {"rl_training": True, "k": 2, "lr": 0.005} if name == "self_critic" else {}
    return Summarizer(request.getfixturevalue("data"), length, **flags)


def is_saving(manager):
    return any(name.endswith(".partial") for name in os.listdir(manager.folder))  # noqa: PTH208


def freeze_inside_a_save(process, manager, generator):
    """Stops the process again and again, until it is caught with a save under way."""
    while process.popen.poll() is None:
        if is_saving(manager):
            time.sleep(generator.uniform(0, 0.004))
            process.popen.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, process.popen.pid, os.WSTOPPED)
            if is_saving(manager):
                return
            process.popen.send_signal(signal.SIGCONT)
    pytest.fail("It ended before it was caught saving.")


def assert_alike(trained, folders):
    np.testing.assert_equal(*(trained.manager(folder).latest().arrays for folder in folders))
    first, second = ([row | {"seconds": 0} for row in logged(folder)] for folder in folders)
    assert first == second


@pytest.mark.parametrize(
    ("name", "kills"),
    [
        ("mle", 1),
        *(pytest.param(name, 30, marks=LONG) for name in ("mle", "self_critic", "rules")),
    ],
)
def test_killed_runs_end_with_an_undisturbed_runs_weights(tfrl, request, tmp_path, name, kills):
    """In turn, a kill lands inside a save, at a random step, and during the start."""
    trained, generator = system(name, request, tmp_path, 2 * kills + 2), np.random.default_rng(0)
    flags, folder = trained.flags | {"log_root": tmp_path}, tmp_path / "killed"
    manager, starting = trained.manager(folder), 0.0
    for number, share in enumerate(np.sort(generator.uniform(0.05, 0.6, kills))):
        goal = max(share * trained.length, max(manager.steps(), default=0) + 1)
        began = time.monotonic()
        with Process(tmp_path / "logs", trained.command, exp_name="killed", **flags) as process:
            if number % 3 == 2:
                time.sleep(generator.uniform(0, starting))
            else:
                process.until(lambda goal=goal: max(manager.steps(), default=0) >= goal)
                starting = 0.8 * (time.monotonic() - began)
                if number % 3 == 0:
                    freeze_inside_a_save(process, manager, generator)
                else:
                    time.sleep(generator.uniform(0, 0.03))
            killed = process.finish(signal.SIGKILL)
        assert killed.status == -signal.SIGKILL, killed.err
        assert "damaged" not in killed.err

    # Each is a process of its own, since a step's last bits depend on the number of threads.
    with Process(tmp_path / "logs", trained.command, exp_name="whole", **flags) as whole:
        resumed = run(tmp_path / "logs", trained.command, exp_name="killed", **flags)
        assert "Resuming" in resumed.err
        assert resumed.json.keys() == whole.finish().json.keys()
    assert_alike(trained, [folder, tmp_path / "whole"])
    assert not is_saving(manager)


def test_sigterm_saves_the_rule_learner_within_its_epoch(tmp_path):
    trained = Rules(write(tmp_path / "graph.tsv", planted()), 1)
    flags = trained.flags | {"log_root": tmp_path, "batch_size": 1, "print_per_batch": 50}
    flags |= {"max_epoch": 1, "resplit": False}
    with Process(tmp_path, "neural-lp", exp_name="stopped", **flags) as process:
        process.until(lambda: logged(tmp_path / "stopped"))
        process.finish(signal.SIGTERM).refused("of epoch 1 is saved", status=1)
    with Process(tmp_path, "neural-lp", exp_name="whole", **flags) as whole:
        resumed = run(tmp_path, "neural-lp", exp_name="stopped", **flags)
        assert "Resuming within an epoch" in resumed.err
        assert resumed.json["mrr"] == whole.finish().json["mrr"]
    assert_alike(trained, [tmp_path / "stopped", tmp_path / "whole"])
