"""An acknowledged episode is kept, whatever happens to the server or its disk."""

import concurrent.futures
import contextlib
import errno
import itertools
import os
import shutil
import signal

import numpy as np
import pytest

from tests.critic import toy
from tests.critic.serving import served
from tests.support import serving, wait_until
from tfrl.critic.client import CriticClient
from tfrl.critic.learner import CriticLearner, Update
from tfrl.errors import Error
from tfrl.training.checkpoints import CheckpointManager

NO_UPDATES = {"dqn_replay_ratio": 1e-9}


@pytest.fixture(autouse=True)
def instant_updates(monkeypatch):
    """Tracing a real update takes each server seconds, and only replay matters here."""
    monkeypatch.setattr(
        CriticLearner, "update", lambda _, batch, weights: Update({"loss": 0.0}, weights)
    )


def numbered(first, count=4):
    """Episodes that carry their numbers as their states."""
    episodes, numbers = toy.episodes(count), np.arange(first, first + count, dtype=np.float32)
    return episodes._replace(states=np.tile(numbers[:, None, None], (1, 2, 2)))


def client_of(address):
    return contextlib.closing(CriticClient(address, toy.SCHEMA, wait_seconds=0))


def replayed_numbers(run):
    """Has the run's server learn and save, and reads its replay from that checkpoint."""
    with served(run, dqn_replay_ratio=32) as address, client_of(address) as client:
        client.add(numbered(-1, 1))
        wait_until(lambda: client.status().updates)
    return (
        CheckpointManager(run / "dqn" / "train")
        .latest()
        .arrays["replay/states"][:-1, 0, 0]
        .tolist()
    )


def test_a_sigkill_loses_no_acknowledged_episode(tmp_path):
    acknowledged = []

    def insert(start):
        with client_of(address) as client, pytest.raises(Error, match="did not answer"):
            for first in itertools.count(start, 12):
                client.add(numbered(first))
                acknowledged.extend(range(first, first + 4))

    with (
        concurrent.futures.ThreadPoolExecutor(3) as pool,
        serving(tmp_path, checkpoint_steps=25, dqn_replay_buffer_size=10**5) as (server, address),
    ):
        clients = [pool.submit(insert, start) for start in (0, 4, 8)]
        server.until(lambda: len(acknowledged) > 330)
        server.finish(signal.SIGKILL)
    for client in clients:
        client.result()
    kept = replayed_numbers(tmp_path / "run")
    assert set(acknowledged) <= set(kept)
    assert len(set(kept)) == len(kept) <= len(acknowledged) + 12  # Each client had a call open.


@pytest.mark.parametrize(
    ("damage", "kept"),
    [
        (lambda data: data[:-7], range(8)),
        (lambda data: data[:-7] + bytes(7), range(8)),
        (lambda data: data + bytes(20), range(12)),
        (
            lambda data: data.replace(np.float32([5] * 4).tobytes(), bytes(16)),
            [*range(4), *range(8, 12)],
        ),
    ],
    ids=["truncated", "not synced", "zeros follow", "damaged in the middle"],
)
def test_a_broken_record_costs_only_itself(tmp_path, caplog, damage, kept):
    with served(tmp_path, **NO_UPDATES) as address, client_of(address) as client:
        for first in (0, 4, 8):
            client.add(numbered(first)._replace(rewards=np.full((4, 2), 0.3)))
    (segment,) = (tmp_path / "dqn" / "journal").iterdir()
    segment.write_bytes(damage(segment.read_bytes()))
    with served(tmp_path) as address, client_of(address) as client:
        client.add(numbered(50))
    assert "incomplete or damaged record" in caplog.text
    assert replayed_numbers(tmp_path) == [*kept, *range(50, 54)]


def test_an_insert_that_the_disk_refuses_is_not_acknowledged(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with served(tmp_path, **NO_UPDATES) as address, client_of(address) as client:
        for first in (0, 4):  # The first insert also writes a checkpoint.
            with monkeypatch.context() as patch, pytest.raises(Error, match="Free some space"):
                patch.setattr(os, "fsync", full)
                client.add(numbered(100, 9))
            assert client.add(numbered(first)).episodes == first + 4
        assert client.estimate(numbered(0)).q.shape == (4, 2, 2)
    assert replayed_numbers(tmp_path) == list(range(8))


def test_the_journal_stays_small_and_any_kept_checkpoint_will_do(tmp_path, monkeypatch):
    monkeypatch.setattr("tfrl_server.storage._MIN_SEGMENT_BYTES", 0)
    sizes = {"dqn_layers": "2", "dqn_state_units": 1, "dqn_replay_buffer_size": 65}
    pace = {"checkpoint_steps": 10**6, "dqn_replay_ratio": 1, "dqn_max_lag": 0}
    with served(tmp_path, **sizes, **pace) as address, client_of(address) as client:
        for first in range(0, 1920, 32):
            client.add(numbered(first, 32))
    folder = tmp_path / "dqn"
    journal_bytes = sum(path.stat().st_size for path in (folder / "journal").iterdir())
    assert journal_bytes < 1920 * sum(x.nbytes for x in numbered(0, 1).present().values()) / 4

    for step in CheckpointManager(folder / "train").steps()[1:]:
        (folder / "train" / f"model.ckpt-{step}.index").write_text("damaged")
    with served(tmp_path) as address, client_of(address) as client:
        assert client.status().episodes == 1920
    assert replayed_numbers(tmp_path) == list(range(1856, 1920))


@pytest.mark.parametrize(("removed", "kept"), [("journal", range(8)), ("train", range(4, 8))])
def test_a_removed_folder_does_not_confuse_later_inserts(tmp_path, removed, kept):
    with served(tmp_path, dqn_replay_ratio=8) as address, client_of(address) as client:
        client.add(numbered(0))
        wait_until(lambda: client.status().updates)
    shutil.rmtree(tmp_path / "dqn" / removed)
    with served(tmp_path, checkpoint_steps=10**6, **NO_UPDATES) as address:
        with client_of(address) as client:
            client.add(numbered(4))
        crashed = shutil.copytree(tmp_path / "dqn", tmp_path / "crashed" / "dqn")
    assert replayed_numbers(crashed.parent) == list(kept)
