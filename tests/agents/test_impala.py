"""Real actor processes, and real gRPC on loopback."""

import contextlib
import signal
import threading
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest
import trustme

from tests.agents.toys import named
from tests.support import Process, children, logged, wait_until
from tfrl.agents import impala_rpc
from tfrl.agents.config import ImpalaConfig
from tfrl.agents.envs import EnvFactory
from tfrl.agents.networks import build_actor_critic
from tfrl.agents.rollouts import Unrolls
from tfrl.errors import InputError
from tfrl.protos.impala.v1 import impala_pb2 as pb
from tfrl.protos.impala.v1.impala_pb2_grpc import LearnerStub
from tfrl.rpc.client import Connection
from tfrl.rpc.config import Credentials, ListenConfig
from tfrl.training.checkpoints import by_path, values

SMALL = {"hidden1": 8, "hidden2": 8, "envs": 2, "batch_size": 2, "unroll_length": 8, "lr": 0.02}


@pytest.fixture(autouse=True)
def toys_for_children(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])


def are_gone(processes):
    def is_gone(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(is_gone, processes))


def test_killed_actors_are_replaced_and_a_killed_learner_resumes_leaving_none(tfrl, tmp_path):
    folder = tmp_path / "a"
    flags = {"env": named("Signs"), "log_root": tmp_path, "exp_name": "a", "actors": 2, **SMALL}
    with Process(tmp_path, "impala", steps=10**8, validations=10**5, **flags) as learner:
        learner.until(lambda: list(folder.glob("train/*.index")))
        first = children(learner, "impala-actor")
        for actor, number in zip(first, (signal.SIGKILL, signal.SIGTERM), strict=True):
            actor.send_signal(number)
        wait_until(lambda: are_gone(first))
        step = logged(folder)[-1]["step"]
        learner.until(lambda: logged(folder)[-1]["step"] > step + 2000)
        learner.until(lambda: len(children(learner, "impala-actor")) == 2)
        second = children(learner, "impala-actor")
        log = learner.finish(signal.SIGKILL).err
    assert all(
        f"was killed by signal {number}, and is being restarted" in log for number in (9, 15)
    )
    wait_until(lambda: are_gone(second))

    before = psutil.Process().children()
    outcome = tfrl("impala", steps=logged(folder)[-1]["step"] + 1000, validations=1, **flags)
    assert "Resuming from step" in outcome.err
    assert outcome.json["return"] == 1
    assert 0 < np.mean([row["policy_lag"] for row in logged(folder) if "policy_lag" in row]) < 20
    assert psutil.Process().children() == before
    assert not (folder / "address").exists()


def test_an_outside_actor_needs_the_token_and_ends_with_the_training(tfrl, tmp_path):
    issuer = trustme.CA()
    own = issuer.issue_cert("127.0.0.1")
    blobs = {"ca": issuer.cert_pem, "cert": own.cert_chain_pems[0], "key": own.private_key_pem}
    for name, blob in blobs.items():
        blob.write_to_path(tmp_path / name)
    (token := tmp_path / "token").write_text("sesame")
    listening = ListenConfig(
        port=0,
        tls_cert=str(tmp_path / "cert"),
        tls_key=str(tmp_path / "key"),
        token_file=str(token),
    )
    with serving(tmp_path, "Aim", listening, actors=1) as (service, address):
        assert wait_until(lambda: service.take(1, 1))[0].unrolls.actions.shape == (2, 8, 2)
        flags = {"learner_address": address, "tls_ca": tmp_path / "ca"}
        tfrl("impala-actor", env=named("Aim"), **flags).refused("token is missing")
        tfrl("impala-actor", token_file=token, **flags).refused("It trains on Aim-v0")
        actor = Process(tmp_path, "impala-actor", env=named("Aim"), token_file=token, **flags)
        actor.until(lambda: len(service._actors) == 2)
    assert actor.finish().status == 0


def test_an_actors_failure_ends_the_learner_with_its_cause(tfrl, tmp_path):
    outcome = tfrl("impala", env=named("Raising"), log_root=tmp_path, actors=1, **SMALL)
    outcome.refused("An actor failed", status=1)


@contextlib.contextmanager
def serving(folder, env, listening=None, actors=0):
    """Serves the learner's side of the protocol, without updates."""
    env_factory = EnvFactory(named(env))
    config = ImpalaConfig(env_factory.id, actors=actors, queue_unrolls=4, **SMALL)
    service = impala_rpc.LearnerService(env_factory, config, np.random.default_rng(0))
    service.publish(
        values(by_path(build_actor_critic(env_factory.spaces, config).policy_variables)), 3
    )
    service.is_training_done = True
    with impala_rpc.host_actors(service, config, listening or ListenConfig(port=0), folder):
        yield service, (folder / "address").read_text().strip()


def test_the_queue_blocks_counts_a_repeat_once_and_refuses_nonsense(tmp_path, monkeypatch):
    monkeypatch.setattr(impala_rpc, "_QUEUE_WAIT_SECONDS", 0.05)
    monkeypatch.setattr(impala_rpc, "_DRAIN_SECONDS", 0)
    with (
        serving(tmp_path, "Signs") as (service, address),
        grpc.insecure_channel(address) as channel,
    ):
        stub, zeros = LearnerStub(channel), Unrolls.zeros(EnvFactory(named("Signs")).spaces, 2, 8)
        joined = stub.Join(pb.JoinRequest(env="Signs-v0", observations=1, actions=2), timeout=30)

        def submit(sequence, **changes):
            submission = impala_rpc.Submission(
                zeros._replace(**changes), zeros.rewards, sequence, []
            )
            try:
                stub.Submit(
                    impala_rpc.encode_submission(submission, joined.actor_id, sequence), timeout=30
                )
            except grpc.RpcError as error:
                return error.code().name
            return "OK"

        assert [submit(n) for n in (1, 1, 2, 3)] == ["OK", "OK", "OK", "UNAVAILABLE"]
        assert [submission.version for submission in service.take(2, 0)] == [1, 2]
        for nonsense in (
            {"actions": zeros.actions + 2},
            {"rewards": zeros.rewards + np.nan},
            {"rewards": zeros.rewards[:1]},
            {"terminated": ~zeros.ends},
        ):
            assert submit(3, **nonsense) == "INVALID_ARGUMENT"
        assert not service.take(1, 0)


def test_a_slow_actor_is_reported_once_and_its_unrolls_count(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(impala_rpc, "_SILENCE_SECONDS", -1)
    caplog.set_level("INFO", "tfrl")
    with serving(tmp_path, "Signs") as (service, address):
        actor = impala_rpc.ImpalaActor(
            EnvFactory(named("Signs")), Connection("learner", address, 30, Credentials())
        )
        (thread := threading.Thread(target=actor.run)).start()
        for _ in range(6):  # More than the queue holds.
            assert wait_until(lambda: service.take(1, 1))[0].version == 3
            service.report_silent_actors()
        assert caplog.text.count("has been silent") == caplog.text.count("has joined") == 1
        monkeypatch.undo()
    thread.join(30)
    assert not thread.is_alive()


def test_weights_of_the_wrong_size_are_refused():
    with pytest.raises(InputError, match="kernel has 0 bytes"):
        layers = [pb.Weights.Layer(bias=bytes(8))] * 3
        impala_rpc.decode_policy(pb.Weights(layers=layers), EnvFactory(named("Signs")).spaces)


def test_actors_get_the_keywords_and_the_statistics_of_a_structured_environment(tfrl, tmp_path):
    flags = SMALL | {"env": named("Locks"), "env_kwargs": '{"prize": 50}', "log_root": tmp_path}
    flags |= {"normalize_observations": True, "normalize_rewards": True, "exp_name": "a"}
    assert tfrl("impala", actors=1, steps=6400, validations=4, **flags).json["return"] == 50
    rows = [row["episode/return"] for row in logged(tmp_path / "a") if "episode/return" in row]
    assert np.mean(rows[-200:]) > 45
