"""TLS and tokens, with a real server on loopback."""

import contextlib
import re
from unittest.mock import ANY

import grpc
import pytest
import trustme
from google.protobuf import json_format

from tests.critic import toy
from tests.serving.clients import Served
from tests.support import serving
from tfrl import CriticClient, Error, InputError
from tfrl.critic.types import unpack_schema
from tfrl.protos.critic.v1 import critic_pb2 as pb
from tfrl.protos.critic.v1.critic_pb2_grpc import CriticStub
from tfrl.rpc.client import Connection
from tfrl.rpc.config import Credentials, ListenConfig
from tfrl.rpc.server import check_exposure

TOKEN = "correct-horse-7Zq"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, issuer = tmp_path_factory.mktemp("tls"), trustme.CA()
    own = issuer.issue_cert("127.0.0.1")
    blobs = {"ca": issuer.cert_pem, "cert": own.cert_chain_pems[0], "key": own.private_key_pem}
    blobs |= {"other_ca": trustme.CA().cert_pem, "other_key": issuer.private_key_pem}
    for name, blob in blobs.items():
        blob.write_to_path(folder / name)
    (folder / "token").write_text(TOKEN + "\r\n", encoding="utf-8-sig")
    (folder / "spaced").write_text(f"{TOKEN} too")
    return folder


@pytest.fixture(scope="module")
def address(files):
    flags = {"tls_cert": files / "cert", "tls_key": files / "key", "token_file": files / "token"}
    with serving(files, http_port=0, **flags) as (process, address):
        process.until(lambda: "Serving on" in process.log())
        yield address
    written = [*files.glob("critic-server-*"), *(files / "run").rglob("*")]
    assert not any(TOKEN.encode() in path.read_bytes() for path in written if path.is_file())


def test_the_right_issuer_and_token_are_let_in(tfrl, address, files, monkeypatch):
    client = CriticClient(address, toy.SCHEMA, tls_ca=files / "ca", token_file=files / "token")
    with contextlib.closing(client):
        assert client.add(toy.episodes(3)).episodes == 3
    monkeypatch.setenv("TFRL_TOKEN", TOKEN)
    outcome = tfrl("critic-status", log_root=files, exp_name="run", tls_ca=files / "ca")
    status = {"updates": 0, "episodes": 3, "replay_size": 3, "lag": 0, "loss": 0}
    assert outcome.json == status | {"address": address, "critic_id": ANY, "schema": ANY}
    assert TOKEN not in outcome.out + outcome.err
    schema = json_format.ParseDict(outcome.json["schema"], pb.Schema())
    assert unpack_schema(schema) == toy.SCHEMA

    [log] = files.glob("critic-server-*.err")
    port = re.search(r"https://127.0.0.1:(\d+)", log.read_text())[1]
    metric = Served(None, 0, int(port), files / "ca", TOKEN).metric
    assert metric("tfrl_critic_episodes_total") == metric("tfrl_critic_replay_size") == 3
    assert metric('tfrl_calls_total{code="OK",method="AddEpisodes",protocol="grpc"}') == 1


@pytest.mark.parametrize("token", ["", "wrong", TOKEN[:-1], TOKEN + "x"])
def test_another_token_gets_only_health(tfrl, address, files, monkeypatch, token):
    monkeypatch.setenv("TFRL_TOKEN", token)
    outcome = tfrl("critic-status", critic_address=address, tls_ca=files / "ca")
    outcome.refused("UNAUTHENTICATED", "--token_file")
    connection = Connection("server", address, 30, Credentials(str(files / "ca")))
    with connection.channel:
        assert connection.is_serving()
        with pytest.raises(grpc.RpcError) as refusal:
            CriticStub(connection.channel).AddEpisodes(pb.AddEpisodesRequest(), timeout=30)
    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_a_server_that_cannot_prove_its_name_is_refused_without_a_wait(tfrl, address, files):
    flags = {"token_file": files / "token", "critic_wait_seconds": 600}
    for name, trusted in (("127.0.0.1", "other_ca"), ("localhost", "ca")):
        flags["critic_address"] = address.replace("127.0.0.1", name)
        tfrl("critic-status", tls_ca=files / trusted, **flags).refused("TLS handshake")
    with pytest.raises(Error, match="need of --tls_ca"):
        CriticClient(address, toy.SCHEMA, wait_seconds=0.3).status()


def test_a_token_is_not_sent_unencrypted_beyond_loopback(files, monkeypatch):
    monkeypatch.delattr(grpc, "insecure_channel")  # So that nothing can connect.
    with pytest.raises(InputError, match="unencrypted"):
        CriticClient("critic.invalid:1", toy.SCHEMA, token_file=files / "token")


def test_beyond_loopback_it_needs_both_or_insecure(tfrl, tmp_path, caplog, monkeypatch):
    secured = ListenConfig("0.0.0.0", tls_cert="cert", tls_key="key")
    check_exposure(secured, TOKEN)
    assert not caplog.text
    with pytest.raises(InputError, match="lacks a token"):
        check_exposure(secured, "")
    with pytest.raises(InputError, match="lacks TLS"):
        check_exposure(ListenConfig("::"), TOKEN)
    check_exposure(ListenConfig("::", insecure=True), "")
    assert "beyond loopback" in caplog.text
    monkeypatch.delattr(grpc, "server")  # So that nothing can listen.
    tfrl("critic-server", host="0.0.0.0", log_root=tmp_path).refused("--insecure")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("command", "flags", "cause"),
    [
        ("critic-server", {"tls_cert": "cert"}, "need each other"),
        ("critic-server", {"tls_cert": "cert", "tls_key": "other_key"}, "its own key"),
        ("critic-server", {"tls_cert": "absent", "tls_key": "key"}, "No such file"),
        ("critic-server", {"token_file": "spaced"}, "without spaces"),
        ("critic-status", {"tls_ca": "token"}, "not a PEM certificate"),
    ],
)
def test_wrong_files_are_named(tfrl, address, files, tmp_path, command, flags, cause):
    paths = {name: files / file for name, file in flags.items()}
    place = (
        {"log_root": tmp_path, "port": 0} if "server" in command else {"critic_address": address}
    )
    outcome = tfrl(command, **paths, **place)
    outcome.refused(cause)
    assert TOKEN not in outcome.err
