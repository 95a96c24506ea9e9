"""The critic server under kills and load, and its clients meanwhile."""

import concurrent.futures
import contextlib
import signal
import sys
import threading

import grpc
import numpy as np
import pytest

from tests.critic import toy
from tests.reliability import load
from tests.support import Process, children, logged, serving, wait_until
from tfrl.critic import types
from tfrl.critic.client import CriticClient
from tfrl.critic.config import CriticConfig
from tfrl.errors import Error, Interrupted
from tfrl.protos.critic.v1 import critic_pb2 as pb
from tfrl.protos.critic.v1.critic_pb2_grpc import CriticStub, add_CriticServicer_to_server
from tfrl.rpc.config import ListenConfig
from tfrl.rpc.server import Server
from tfrl.training.checkpoints import CheckpointManager
from tfrl_server.serving import SERVICE_NAME, CriticService
from tfrl_server.state import CriticState


def add(address, sequence):
    """Sends one insert as a client would that does its own retries, and returns the status."""
    with grpc.insecure_channel(address) as channel:
        stub, schema = CriticStub(channel), types.pack_schema(toy.SCHEMA)
        request = pb.AddEpisodesRequest(
            instance_id=stub.Open(pb.OpenRequest(schema=schema), timeout=120).instance_id,
            client_id="retrying",
            sequence=sequence,
            episodes=types.pack_episodes(toy.episodes(32, sequence)),
        )
        return stub.AddEpisodes(request, timeout=120).status


def test_a_killed_server_goes_on_from_its_checkpoint_as_if_it_had_lived(tmp_path):
    checkpoints = CheckpointManager(tmp_path / "run" / "dqn" / "train")
    with serving(tmp_path, checkpoint_steps=4, dqn_priority_exponent=0.5) as (first, address):
        add(address, 1)
        first.until(lambda: 4 in checkpoints.steps())
        add(address, 2)
        first.until(lambda: 8 in checkpoints.steps())
        first.finish(signal.SIGKILL)
    expected = checkpoints.read(8)
    (checkpoints.folder / "model.ckpt-8.index").write_text("torn")

    with serving(tmp_path) as (second, address):
        # The journal has the second insert, so both of these are retries.
        assert (add(address, 1).episodes, add(address, 2).episodes) == (64, 64)
        with contextlib.closing(CriticClient(address, toy.SCHEMA)) as client:
            wait_until(lambda: client.status().updates == 8)
        assert "model.ckpt-4 is used instead" in second.finish(signal.SIGTERM).err
    np.testing.assert_equal(
        checkpoints.read(8).arrays, expected.arrays
    )  # Networks, Adam and replay.


@pytest.mark.long
def test_a_trainer_rides_out_the_death_of_its_own_server(tmp_path, model):
    kills = 10
    flags = {"ac_training": True, "critic_warmup_batches": 5, "lr": 1e-4, "max_iter": 10**6}
    with Process(tmp_path, "train", log_root=tmp_path, **flags) as trainer:
        for _ in range(kills):
            goal = len(logged(model)) + 30
            trainer.until(lambda goal=goal: len(logged(model)) > goal)
            trainer.until(CheckpointManager(model / "dqn" / "train").steps)
            (server,) = children(trainer, "critic-server")
            server.kill()
        goal = len(logged(model)) + 30
        trainer.until(lambda: len(logged(model)) > goal)
        (server,) = children(trainer, "critic-server")
        server.suspend()  # A server that hangs must not keep the trainer from saving.
        trainer.popen.terminate()
        trainer.until(lambda: CheckpointManager(model / "train").steps()[-1] == len(logged(model)))
        server.resume()
        outcome = trainer.finish()
    outcome.refused("has restarted", "is saved", status=1)
    assert outcome.err.count("Restored") == kills
    assert not server.is_running()


def test_a_client_waits_for_a_busy_server_but_not_for_a_stuck_one(monkeypatch):
    monkeypatch.setattr("tfrl_server.serving._INSERT_TIMEOUT_SECONDS", 0.05)
    state = CriticState(CriticConfig(dqn_max_lag=0, dqn_replay_ratio=1), 0)
    server, stop = Server(SERVICE_NAME, ListenConfig(port=0)), threading.Event()
    add_CriticServicer_to_server(CriticService(state), server.grpc_server)
    server.start()
    with contextlib.ExitStack() as stack, concurrent.futures.ThreadPoolExecutor(1) as pool:
        stack.callback(server.stop)
        client = stack.enter_context(
            contextlib.closing(CriticClient(server.address, toy.SCHEMA, 0, stop))
        )
        client.add(toy.episodes(32))
        waiting = pool.submit(client.add, toy.episodes(32))
        assert concurrent.futures.wait([waiting], 1).not_done
        state.learn(1)
        assert waiting.result(60).episodes == 64

        with monkeypatch.context() as patch, pytest.raises(Error, match="1 updates behind"):
            patch.setattr("tfrl_server.state._STUCK_SECONDS", 0)
            client.add(toy.episodes(32))
        stop.set()
        with pytest.raises(Interrupted):
            client.add(toy.episodes(32))
        assert state.status().episodes == 64


def run_under_load(folder, clients, seconds):
    with serving(folder) as (server, address):
        timings, memory = load.run_clients(address, server.popen.pid, clients, seconds)
        status = server.finish(signal.SIGTERM).json
    rows = np.concatenate(timings)
    assert status["episodes"] == 32 * len(rows)
    checkpoint = CheckpointManager(folder / "run" / "dqn" / "train").latest()
    assert checkpoint.arrays["replay/_added"] == 32 * len(rows)
    assert status["updates"] + status["lag"] == 4 * len(rows)
    assert rows[:, 2].max() <= 8 + 4  # --dqn_max_lag, and one insert's updates.
    return timings, memory


@pytest.mark.parametrize("clients", [40, pytest.param(300, marks=pytest.mark.long)])
def test_more_clients_than_the_server_takes_at_once_lose_nothing(tmp_path, clients):
    run_under_load(tmp_path, clients, 1)


@pytest.mark.long
def test_eight_clients_for_ten_minutes(tmp_path):
    """`make test-long ARGS='-k ten_minutes -rP'` shows the results."""
    timings, memory = run_under_load(tmp_path, 8, 600)
    rows, calls = np.concatenate(timings), sorted(map(len, timings))
    results = {
        "episodes per second": 32 * len(rows) / 600,
        "inserts of each client": calls,
        "ms of Estimate and of Add (median, 99%, most)": np.percentile(
            1000 * rows[:, :2], [50, 99, 100], 0
        ).T,
        "MiB in each minute": memory[9::10],
    }
    sys.stdout.write("".join(f"{name}: {np.round(x, 1).tolist()}\n" for name, x in results.items()))
    assert memory[-30:].mean() < 1.05 * memory[20:50].mean()
    assert calls[0] > 0.8 * calls[-1]
