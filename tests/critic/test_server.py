"""A real server process on loopback."""

import concurrent.futures
import contextlib
import dataclasses
import signal
import socket

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tests.critic import toy
from tests.support import run, serving, wait_until
from tfrl.critic import types
from tfrl.critic.client import CriticClient
from tfrl.critic.config import CriticConfig
from tfrl.critic.types import Episodes, Schema
from tfrl.errors import Error, InputError
from tfrl.protos.critic.v1 import critic_pb2 as pb
from tfrl.protos.critic.v1.critic_pb2_grpc import CriticStub
from tfrl_server.validation import check_schema, validate_for_replay

SERVICE = "tfrl.critic.v1.Critic"
HEALTH = health_pb2.HealthCheckResponse


def health(address):
    with grpc.insecure_channel(address) as channel:
        request = health_pb2.HealthCheckRequest(service=SERVICE)
        return health_pb2_grpc.HealthStub(channel).Check(request, timeout=30).status


def caught_up(client):
    return wait_until(lambda: (status := client.status()).lag == 0 and status)


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server")) as (_, address):
        yield address


@pytest.fixture
def client(address):
    with contextlib.closing(CriticClient(address, toy.SCHEMA)) as client:
        yield client


@pytest.fixture
def raw(address):
    with grpc.insecure_channel(address) as channel:
        stub = CriticStub(channel)
        request = pb.OpenRequest(schema=types.pack_schema(toy.SCHEMA))
        yield stub, stub.Open(request, timeout=60).instance_id


def test_it_listens_on_loopback_with_health_and_reflection(address):
    assert address.startswith("127.0.0.1:")
    assert health(address) == HEALTH.SERVING
    with grpc.insecure_channel(address) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert SERVICE in database.get_services()
        methods = database.FindFileContainingSymbol(SERVICE).service[0].method
    assert [method.name for method in methods] == ["Open", "Estimate", "AddEpisodes", "GetStatus"]


def test_it_learns_in_the_background_from_several_clients(address, client):
    def act(seed):
        with contextlib.closing(CriticClient(address, toy.SCHEMA)) as actor:
            for number in range(40):
                episodes = toy.episodes(32, 100 * seed + number)
                actor.estimate(episodes)
                actor.add(episodes)

    before = caught_up(client)
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(act, range(3)))
    after = caught_up(client)
    assert (after.episodes - before.episodes, after.updates - before.updates) == (3840, 480)
    heads = toy.episodes(1, coin=True)._replace(
        taken=np.int32([[1, 0]]), rewards=np.float32([[0.2, 0]])
    )
    q, returns = client.estimate(heads)
    np.testing.assert_allclose(q[0], [[0.73, 0.93], [0, 1]], atol=0.03)
    np.testing.assert_allclose(returns[0], [0.2 + np.e / (1 + np.e), 0], atol=1e-5)


def test_a_retried_insert_counts_once(raw, client):
    stub, instance = raw
    request = pb.AddEpisodesRequest(
        instance_id=instance,
        client_id="c",
        sequence=1,
        episodes=types.pack_episodes(toy.episodes(8)),
    )
    before = client.status().episodes
    assert [stub.AddEpisodes(request, timeout=60).status.episodes for _ in "ab"] == [before + 8] * 2


GOOD = toy.episodes(2)
BAD = {
    "states must be float32 [2, 2, 2]": {"states": GOOD.states[..., :1]},
    "but is int32": {"rewards": GOOD.taken},
    "rewards must be finite": {"rewards": np.full((2, 2), np.nan)},
    "actions must be from 0 to 1": {"actions": GOOD.actions + 1},
    "taken must be from 0 to 1": {"taken": GOOD.taken - 2},
    "lengths must be from 1 to 2": {"lengths": GOOD.lengths + 1},
    "all of lengths, taken and rewards": {"taken": None},
    "state_features is missing": {"state_features": None},
    "candidate_rewards is missing": {"candidate_rewards": None},
    "candidates per step, not 1": {
        name: getattr(GOOD, name)[..., :1] for name in ("actions", "ends", "candidate_rewards")
    }
    | {"taken": 0 * GOOD.taken},
    "log_probabilities must be finite": {"log_probabilities": np.full((2, 2, 2), 1e300)},
    "at most 2 steps": {"actions": np.zeros((2, 3, 2), np.int32)},
}


@pytest.mark.parametrize("cause", BAD)
def test_malformed_episodes_are_refused_and_change_nothing(client, cause):
    before = client.status().episodes
    with pytest.raises(InputError, match="INVALID_ARGUMENT") as refusal:
        client.add(GOOD._replace(**BAD[cause]))
    assert cause in str(refusal.value)
    assert client.status().episodes == before


def test_a_tensor_must_fill_its_shape_and_a_caller_must_open_first(raw):
    stub, instance = raw
    episodes = types.pack_episodes(GOOD)
    episodes.states.shape[0] = 2**31
    for name, code in ((instance, "INVALID_ARGUMENT"), ("stale", "ABORTED")):
        with pytest.raises(grpc.RpcError) as refusal:
            stub.Estimate(pb.EstimateRequest(instance_id=name, episodes=episodes), timeout=60)
        assert refusal.value.code().name == code


def test_a_clashing_schema_is_refused_by_name(address, client):
    client.open()
    other = CriticClient(address, dataclasses.replace(toy.SCHEMA, reward="bleu"))
    with contextlib.closing(other), pytest.raises(InputError, match="reward is toy, not bleu"):
        other.open()


def test_what_cannot_be_sent_is_refused_and_changes_nothing(client):
    before = client.status().episodes
    for cause, fields in {
        "actions must fit in int32": {"actions": GOOD.actions + np.int64(2**32)},
        "states must be an array of numbers": {"states": [["a"]]},
        "RESOURCE_EXHAUSTED": {"states": np.zeros(2**24 + 1, np.float32)},
    }.items():
        with pytest.raises(InputError, match=cause):
            client.add(GOOD._replace(**fields))
    assert client.status().episodes == before


def test_the_server_itself_refuses_an_oversize_message_and_bounds_its_answers(raw, client):
    stub, instance = raw
    large = pb.Episodes(states=pb.Tensor(data=bytes(2**26)))
    wordy = pb.Schema(reward="é" * 10**6)
    for method, request, code in (
        (
            stub.Estimate,
            pb.EstimateRequest(instance_id=instance, episodes=large),
            "RESOURCE_EXHAUSTED",
        ),
        (stub.Open, pb.OpenRequest(schema=wordy), "FAILED_PRECONDITION"),
    ):
        with pytest.raises(grpc.RpcError) as refusal:
            method(request, timeout=60)
        assert refusal.value.code().name == code
    assert client.estimate(GOOD).q.shape == (2, 2, 2)


@pytest.mark.parametrize(
    ("sizes", "settings", "cause"),
    [
        ({"state_width": 2**14}, {"dqn_network": "vocabulary"}, "weights"),
        ({"max_steps": 2**8, "candidates": 2**10}, {}, "An update would take"),
        ({"max_steps": 2**8, "state_width": 2**14}, {}, "Replay would take"),
        ({"reward": "x" * 300}, {}, "names have at most"),
    ],
)
def test_a_schema_cannot_ask_for_unbounded_memory(sizes, settings, cause):
    with pytest.raises(InputError, match=cause):
        check_schema(dataclasses.replace(toy.SCHEMA, **sizes), CriticConfig.from_flat(settings))


def test_padding_cannot_inflate_a_small_insert():
    schema = Schema("wide", state_width=600, max_steps=2**11, candidates=1)
    ones = np.ones((500, 1), np.int32)
    short = Episodes(np.zeros((500, 1, 600), np.float32), ones[..., None])
    short = short._replace(lengths=ones[:, 0], taken=0 * ones, rewards=np.float32(ones))
    with pytest.raises(InputError, match="too many for one call"):
        validate_for_replay(short, schema)


def test_a_port_in_use_is_refused(address, tmp_path):
    outcome = run(tmp_path, "critic-server", log_root=tmp_path, port=address.split(":")[1])
    outcome.refused(f"Cannot listen on {address}", status=1)


def test_a_restarted_server_knows_all_that_it_knew_and_its_client_goes_on(tmp_path):
    with serving(tmp_path, dqn_layers="24,8", dqn_replay_ratio=2) as (first, address):
        client = CriticClient(address, toy.SCHEMA, wait_seconds=240)
        for seed in range(5):
            client.add(toy.episodes(32, seed))
        before, q = caught_up(client), client.estimate(GOOD).q
        assert first.finish(signal.SIGTERM).json["updates"] == before.updates == 10
    with serving(tmp_path, port=address.split(":")[1]):
        np.testing.assert_array_equal(client.estimate(GOOD).q, q)
        assert client.status() == before
        client.add(toy.episodes(32))
        assert caught_up(client)[:3] == (12, 192, 192)
    client.close()


def test_a_learner_that_keeps_dying_ends_in_not_serving(tfrl, tmp_path):
    with serving(tmp_path, dqn_lr=1e30) as (process, address):
        with contextlib.closing(CriticClient(address, toy.SCHEMA)) as client:
            client.add(toy.episodes(32))
            wait_until(lambda: health(address) == HEALTH.NOT_SERVING)
            with pytest.raises(Error, match="keeps crashing"):
                client.add(toy.episodes(32))
        outcome = tfrl("critic-status", critic_address=address)
        assert (outcome.status, "NOT_SERVING" in outcome.out) == (1, True)
        process.finish(signal.SIGTERM).refused("is being restarted", "--dqn_lr", status=1)


def test_an_absent_server_is_reported_with_its_address():
    with socket.socket() as reserved:  # Bound but not listening, so nothing else can be there.
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(Error, match=f"at {address} did not answer within 0.3 s"):
            CriticClient(address, toy.SCHEMA, wait_seconds=0.3).estimate(GOOD)
