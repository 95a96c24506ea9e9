"""`serve` with a summarizer gives what `summarize` and `critic-query` give."""

import concurrent.futures
import signal

import pytest

import tfrl as package
from tests.pretrained.tiny import MODELS
from tests.serving.clients import PROTOCOLS, Refused, serve
from tests.support import serving, toy_pairs, write_jsonl

PAIRS = list(toy_pairs(6, seed=5))
ARTICLES = [*(pair["article"] for pair in PAIRS), "", "Unknown words only, and " * 9]
OPTIONS = [
    {},
    {"beam_size": 1, "max_enc_steps": 7, "max_dec_steps": 2, "patient_search": False},
    {"beam_size": 2, "min_dec_steps": 4, "length_penalty": 2.0, "avoid_repeats": True},
    {"beam_size": 2, "num_outputs": 3, "avoid_trigrams": False, "patient_search": True},
    {"by_chunks": True, "max_enc_steps": 10},
]
T5 = {"model": MODELS / "t5", "max_enc_steps": 24, "max_dec_steps": 6, "beam_size": 3}


@pytest.fixture(scope="module")
def pointer(finished_run, tmp_path_factory):
    """The flags of a pointer-generator's run, and its server, whose programs go to `cache`."""
    folder = tmp_path_factory.mktemp("served")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TFRL_CACHE", str(folder / "cache"))
        with serve(folder, waits=False, model=finished_run[0], batch_size=4) as server:
            patch.undo()
            assert server.health() == (False, False)
            server.process.until(lambda: server.health() == (True, True))
            programs = sorted((folder / "cache").rglob("*.zip"))
            assert len(programs) == 4
            yield {"model": finished_run[0]}, server
    assert sorted((folder / "cache").rglob("*.zip")) == programs  # No request has compiled one.


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("served"), batch_size=1, **T5) as server:
        yield T5, server


@pytest.mark.parametrize("options", OPTIONS, ids=range(len(OPTIONS)))
@pytest.mark.parametrize("kind", ["pointer", "t5"])
def test_it_summarizes_as_summarize_does(tfrl, request, tmp_path, eager, kind, options):
    flags, server = request.getfixturevalue(kind)
    file = write_jsonl(tmp_path / "articles.jsonl", [{"article": text} for text in ARTICLES])
    expected = tfrl("summarize", file, **flags | options).json
    for protocol in PROTOCOLS:
        reply = server.call(protocol, "Summarize", articles=ARTICLES, **options)
        assert reply["summaries"] == expected["summaries"]
        assert reply["scores"] == pytest.approx(expected["scores"], abs=1e-4)
        assert sum(reply["article_truncated"]) == expected["truncated_articles"]
        assert sum(reply["summary_truncated"]) == expected["truncated_summaries"]
        several = [[x["summary"] for x in each] for each in expected.get("outputs", [])]
        assert [each["summaries"] for each in reply["outputs"]] == several


def test_concurrent_requests_share_batches_and_get_their_own_replies(pointer):
    _, server = pointer
    pairs = list(toy_pairs(80, seed=6))

    def summarize(number):
        reply = server.call(PROTOCOLS[number % 2], "Summarize", articles=[pairs[number]["article"]])
        return reply["summaries"][0]

    before = server.metric("tfrl_batches_total")
    with concurrent.futures.ThreadPoolExecutor(16) as clients:
        assert list(clients.map(summarize, range(80))) == [pair["abstract"] for pair in pairs]
    assert server.metric("tfrl_batches_total") - before < 80


def test_samples_follow_the_seed_and_not_the_batch(pointer):
    _, server = pointer

    def samples(articles, **options):
        options = {"temperature": 5.0, "num_outputs": 3} | options
        return server.call("http", "Summarize", articles=articles, **options)["outputs"][0]

    first = samples(ARTICLES[:1])
    assert len(set(first["summaries"])) == 3
    assert samples(ARTICLES[:3]) == first != samples(ARTICLES[:1], seed=1)
    assert samples(ARTICLES[:1], top_p=0.001)["summaries"] == [PAIRS[0]["abstract"]] * 3


def test_a_long_document_is_covered_by_chunks(pointer, eager):
    flags, server = pointer
    document = " ".join(pair["article"] for pair in PAIRS)
    expected = "\n".join(pair["abstract"] for pair in PAIRS)
    reply = server.call("grpc", "Summarize", articles=[document], by_chunks=True)
    assert (reply["summaries"], reply["article_truncated"]) == ([expected], [False])
    summarizer = package.Summarizer(flags["model"], by_chunks=True)
    assert summarizer.summarize([document, ""]) == [expected, ""]


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(
    ("method", "fields", "message"),
    [
        ("Summarize", {"articles": []}, "INVALID_ARGUMENT.*no articles"),
        ("Summarize", {"beam_size": 5}, "INVALID_ARGUMENT.*from 1 to 4.*--beam_size"),
        ("Summarize", {"max_enc_steps": 13}, "INVALID_ARGUMENT.*--max_enc_steps"),
        ("Summarize", {"max_dec_steps": 6}, "INVALID_ARGUMENT.*--max_dec_steps"),
        ("Summarize", {"max_dec_steps": 0}, "INVALID_ARGUMENT.*max_dec_steps must be at least"),
        ("Summarize", {"num_outputs": 5}, "INVALID_ARGUMENT.*num_outputs must be from 1 to 4"),
        ("Summarize", {"num_outputs": 2, "by_chunks": True}, "INVALID_ARGUMENT.*one summary"),
        ("Summarize", {"articles": ["a"] * 257}, "RESOURCE_EXHAUSTED.*257 articles"),
        ("Summarize", {"articles": ["a " * 4000], "by_chunks": True}, "RESOURCE_EXH.*334 chunks"),
        ("NextTokens", {"article": " "}, "INVALID_ARGUMENT.*'article is empty"),
        ("NextTokens", {"article": "a", "prefix": "a " * 5}, "INVALID_ARGUMENT.*prefix has 5"),
        ("NextTokens", {"article": "a", "top_k": 51}, "INVALID_ARGUMENT.*--max_top_k"),
        ("Ask", {}, "FAILED_PRECONDITION.*Summarize and NextTokens"),
    ],
)
def test_a_request_beyond_the_limits_is_refused(pointer, protocol, method, fields, message):
    defaults = {"articles": ["text"]} if method == "Summarize" else {}
    with pytest.raises(Refused, match=message):
        pointer[1].call(protocol, method, **defaults | fields)


def test_without_a_critic_there_are_only_probabilities(pointer, t5):
    name, _, thing = PAIRS[0]["abstract"].split()
    query = {"article": ARTICLES[0], "top_k": 3}
    first, *rest = pointer[1].call("http", "NextTokens", prefix=f"{name} has", **query)["tokens"]
    assert first == {"token": thing, "probability": pytest.approx(1, abs=0.2)}
    assert len(rest) == len(t5[1].call("grpc", "NextTokens", **query)["tokens"]) - 1 == 2


def test_q_values_are_critic_querys(tfrl, finished_run, data, tmp_path, eager):
    place = {"log_root": tmp_path, "exp_name": "run"}
    queries = [
        {"article": ARTICLES[0], "top_k": 2},
        {"article": ARTICLES[1], "prefix": "Zork has", "reference": "Zork has eggs", "top_k": 12},
    ]
    with serving(tmp_path, dqn_layers="4", dqn_batch_size=4) as (critic, _):
        flags = {"init_from": finished_run[0], "data_path": data, "batch_size": 4, "eval": False}
        assert tfrl(
            "train", "--ac_training", max_iter=1, critic_warmup_batches=3, **flags, **place
        ).json
        critic.until(lambda: not tfrl("critic-status", **place).json["lag"])
        expected = [tfrl("critic-query", **query, **place).json["actions"] for query in queries]
        critic.finish(signal.SIGTERM)
    with serve(tmp_path, model=tmp_path / "run", batch_size=1) as server:  # With the saved critic.
        for protocol, query, tokens in zip(PROTOCOLS, queries, expected, strict=True):
            reply = server.call(protocol, "NextTokens", **query)["tokens"]
            assert reply == [pytest.approx(token, abs=1e-4) for token in tokens]
        assert server.process.finish(signal.SIGTERM).json == {"requests": 2}
