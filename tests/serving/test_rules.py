"""`serve` with a rule model. It starts quickly, so the service's own guards are tested here."""

import concurrent.futures
import json
import signal
import socket
import threading

import pytest
import trustme
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tests.rules.graphs import QUICK, planted, write
from tests.serving.clients import PROTOCOLS, Refused, Served, serve
from tests.support import run, wait_until
from tfrl.protos.serving.v1 import serving_pb2 as pb
from tfrl.rpc.config import ListenConfig
from tfrl.serving.batching import Batcher
from tfrl.serving.config import ServingConfig
from tfrl.serving.service import Service

QUESTION = {"relation": "lives in", "head": "person3"}
TOKEN = "correct-horse-7Zq"


@pytest.fixture(scope="module")
def rule_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("rules")
    flags = {"datadir": write(root / "graph.tsv", planted()), "relations": "lives in"}
    assert run(root, "neural-lp", exps_dir=root, exp_name="run", **flags, **QUICK).json
    return root / "run"


@pytest.fixture(scope="module")
def server(rule_run):
    with serve(rule_run.parent, model=rule_run) as served:
        yield served


def as_ask_prints(value):
    """Returns a reply with its triples as lists, and with numbers that compare approximately."""
    if isinstance(value, dict):
        fields = {name: as_ask_prints(inner) for name, inner in value.items()}
        return list(fields.values()) if list(fields) == ["head", "relation", "tail"] else fields
    if isinstance(value, list):
        return list(map(as_ask_prints, value))
    return pytest.approx(value) if isinstance(value, float) else value


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(
    "options", [{}, {"top_k": 2, "max_proofs": 1}, {"known": False}, {"tail": "city1"}]
)
def test_it_answers_as_ask_does(tfrl, server, rule_run, protocol, options):
    if "tail" in options:
        options = {"tail": server.call(protocol, "Ask", **QUESTION)["answers"][0]["entity"]}
    expected = tfrl("ask", model=rule_run, **QUESTION, **options).json
    assert expected["answers"]
    assert as_ask_prints(server.call(protocol, "Ask", **QUESTION, **options)) == expected


def test_concurrent_questions_get_their_own_answers(server):
    def ask(number):
        question = QUESTION | {"head": f"person{number % 20}"}
        return server.call(PROTOCOLS[number % 2], "Ask", **question)

    alone = [as_ask_prints(ask(number)) for number in range(20)]
    with concurrent.futures.ThreadPoolExecutor(16) as clients:
        together = list(clients.map(ask, range(200)))
    assert [x["answers"][0]["proofs"][0]["contribution"] for x in together] == [
        x["answers"][0]["proofs"][0]["contribution"] for x in alone * 10
    ]
    assert all(
        f"person{number % 20}" in json.dumps(reply["answers"][0]["proofs"][0])
        for number, reply in enumerate(together)
    )
    assert server.metric("tfrl_batches_total") < server.metric("tfrl_batched_items_total")


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(
    ("method", "fields", "code", "cause"),
    [
        ("Ask", QUESTION | {"head": "persn3"}, "INVALID_ARGUMENT", "Did you mean 'person3'"),
        ("Ask", {"head": "person3"}, "INVALID_ARGUMENT", "no relation"),
        ("Ask", {"relation": "lives in"}, "INVALID_ARGUMENT", "neither a head nor a tail"),
        ("Ask", QUESTION | {"top_k": 0}, "INVALID_ARGUMENT", "--max_top_k"),
        ("Ask", QUESTION | {"max_proofs": 51}, "INVALID_ARGUMENT", "from 1 to 50"),
        ("Ask", QUESTION | {"min_confidence": 2}, "INVALID_ARGUMENT", "min_confidence must be"),
        ("Ask", QUESTION | {"head": "x" * 2**20}, "INVALID_ARGUMENT", "no entity is named"),
        ("Ask", QUESTION | {"head": "x" * 2**22}, "RESOURCE_EXHAUSTED", "larger than"),
        ("Summarize", {"articles": ["text"]}, "FAILED_PRECONDITION", "answers only Ask"),
    ],
)
def test_a_wrong_request_gets_its_status(server, protocol, method, fields, code, cause):
    with pytest.raises(Refused, match=code) as refusal:
        server.call(protocol, method, **fields)
    assert cause in refusal.value.args[1]
    assert server.call(protocol, "Ask", **QUESTION)["answers"]


@pytest.mark.parametrize(
    "body",
    [
        *(b"", b"{", b"[]", b'"text"', b"\xff\xfe", b'{"head": "\xff"}', b'{"head": "\\ud800"}'),
        *(b'{"head": 3}', b'{"top_k": -1}', b'{"nonsense": 1}', b'{"\\ud800": 1}'),
        b'{"head": ' + b"[" * 10**5,
    ],
    ids=lambda body: repr(body[:20]),
)
def test_malformed_json_is_a_bad_request(server, body):
    status, text = server.http("/v1/ask", body)
    assert (status, json.loads(text)["code"]) == (400, "INVALID_ARGUMENT")


def test_other_malformed_calls_disturb_nothing(server):
    with pytest.raises(Refused, match="INVALID_ARGUMENT"):
        server.grpc("Ask", b"\xff\xff\xff")
    assert server.http("/v1/ask")[0] == 405
    status, text = server.http("/v1/other", b"{}")
    assert status == 404 and "POST /v1/ask" in text
    assert server.http("/v1/ask", b"{}", Host="rebound.example")[0] == 403
    assert server.http("/metrics", Host=f"localhost:{server.http_port}")[0] == 200
    with socket.create_connection(("127.0.0.1", server.http_port)) as stalled:
        stalled.sendall(b"POST /v1/ask HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        assert server.call("http", "Ask", **QUESTION)["answers"]
    assert "Traceback" not in server.process.log()


def test_reflection_describes_the_service(server):
    with server.channel() as channel:
        file = ProtoReflectionDescriptorDatabase(channel).FindFileContainingSymbol(
            "tfrl.serving.v1.Model"
        )
    assert [method.name for method in file.service[0].method] == ["Summarize", "NextTokens", "Ask"]


def test_tls_and_the_token_guard_both_protocols(rule_run, tmp_path):
    issuer = trustme.CA()
    own = issuer.issue_cert("127.0.0.1")
    files = {"ca": issuer.cert_pem, "cert": own.cert_chain_pems[0], "key": own.private_key_pem}
    for name, blob in files.items():
        blob.write_to_path(tmp_path / name)
    (tmp_path / "token").write_text(TOKEN)
    flags = {"tls_cert": tmp_path / "cert", "tls_key": tmp_path / "key"}
    with serve(tmp_path, model=rule_run, token_file=tmp_path / "token", **flags) as plain:
        known = plain._replace(ca=tmp_path / "ca", token=TOKEN)
        for protocol in PROTOCOLS:
            assert known.call(protocol, "Ask", **QUESTION)["answers"]
            for token in ("", TOKEN[:-1]):
                with pytest.raises(Refused, match="UNAUTHENTICATED"):
                    known._replace(token=token).call(protocol, "Ask", **QUESTION)
            for code, count in (("OK", 1), ("UNAUTHENTICATED", 2)):
                labels = f'code="{code}",method="Ask",protocol="{protocol}"'
                assert known.metric(f"tfrl_calls_total{{{labels}}}") == count
        assert known._replace(token="").health() == (True, True)
        assert known._replace(token="").http("/metrics")[0] == 401
        outcome = plain.process.finish(signal.SIGTERM)
    assert outcome.json == {"requests": 2}
    assert TOKEN not in outcome.out + outcome.err


def test_wrong_flags_are_refused(tfrl, rule_run, server, tmp_path):
    tfrl("serve", model=rule_run, beam_size=2).refused("--beam_size means nothing")
    tfrl("serve", model=rule_run, host="0.0.0.0").refused("beyond loopback")
    tfrl("serve", model=rule_run, port=0, http_port=server.http_port).refused("in use", status=1)
    tfrl("serve", model=tmp_path / "absent", port=0).refused("absent")


class SlowCalls:
    """Stands for a model whose batches end only when the test lets them."""

    def __init__(self):
        self.loaded, self.go = threading.Event(), threading.Event()
        self.batcher = Batcher(lambda _, items: self.go.wait() and items, 1)
        self.methods = {"Ask": self._ask}

    def load(self):
        self.loaded.wait()
        return self

    def _ask(self, request, abandoned):
        [name] = self.batcher(None, [request.head], abandoned)
        return pb.AskResponse(answers=[pb.Answer(entity=name)])

    def close(self):
        pass


def test_loading_overload_departure_and_stopping():
    calls, stop = SlowCalls(), threading.Event()
    service = Service(ListenConfig(port=0), 0, ServingConfig(max_requests=3))
    ports = int(service._server.address.split(":")[1]), service._server._http.port
    server = Served(None, *ports)

    def refuses(cause):
        for protocol in PROTOCOLS:
            with pytest.raises(Refused, match=f"UNAVAILABLE.*{cause}"):
                server.call(protocol, "Ask")

    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        try:
            serving = threads.submit(service.serve, calls.load, stop)
            assert server.http("/healthz")[0] == 503
            assert server.health() == (False, False)
            refuses("loading")
            calls.loaded.set()
            wait_until(lambda: server.health() == (True, True))

            replies = [threads.submit(server.call, x, "Ask", head=x) for x in PROTOCOLS]
            wait_until(lambda: server.metric("tfrl_requests_under_way") == 2)
            with server.channel() as channel:
                leaving = channel.unary_unary("/tfrl.serving.v1.Model/Ask").future(b"")
                wait_until(lambda: server.metric("tfrl_requests_under_way") == 3)
                refuses("busy")
                assert server.health() == (True, True)
                leaving.cancel()
            stop.set()
            wait_until(lambda: not is_listening(server.http_port))
            assert not serving.done()
        finally:
            for event in (calls.loaded, calls.go, stop):
                event.set()
        assert [reply.result()["answers"][0]["entity"] for reply in replies] == list(PROTOCOLS)
        assert serving.result() == calls.batcher.items == 2


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
