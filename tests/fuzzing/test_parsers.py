"""Seeded properties of every parser, and the inputs on which a fuzzer once broke one."""

import csv
import io
import json
import random
from pathlib import Path

import numpy as np
import pytest

from tests.fuzzing.targets import TARGETS, accepts, samples_of, unpack_examples
from tests.support import record
from tfrl.critic import types
from tfrl.protos.critic.v1 import critic_pb2 as pb
from tfrl.text.config import CorpusOptions
from tfrl.text.sources import find_sources, read_pairs

FRAGMENTS = [b"\0", b"\xff", b'"', b"\n", b"\r", b"\t", b",", b"[", b"{}", b"null", b"-1", b"1e999"]
FRAGMENTS += [b"\\ud800", b"9" * 5000, b"\xff\xff\xff\x7f", b"NaN", b"\xef\xbb\xbf"]


def mutated(data, rng):
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(data) + 1)
        end = start + rng.choice([0, 1, 1, 4, 40, len(data)])
        same_size = rng.randbytes(len(data[start:end]))
        middle = rng.choice([b"", rng.choice(FRAGMENTS), 2 * data[start:end], same_size])
        data = data[:start] + middle + data[end:]
    return data


@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_reads_its_samples_and_refuses_damage_only_by_name(tmp_path, name):
    unpack_examples(tmp_path)
    target, rng = TARGETS[name], random.Random(0)
    samples = samples_of(target, tmp_path)
    assert all(accepts(target, tmp_path, sample) for sample in samples)
    damaged = [mutated(rng.choice(samples), rng) for _ in range(100)]
    damaged += [file.read_bytes() for file in Path(__file__).parent.glob(f"findings/{name}-*")]
    outcomes = [accepts(target, tmp_path, data) for data in damaged]
    assert name in ("metrics", "eval_state") or not all(outcomes)  # These two pass over damage.


def damaged_versions(content):
    """Yields the document with any one value, at any depth, left out or of another type."""
    for key, value in content.items():
        yield {name: x for name, x in content.items() if name != key}
        inner = damaged_versions(value) if isinstance(value, dict) else ()
        yield from (content | {key: other} for other in (None, "text", [], {}, *inner))


@pytest.mark.parametrize("name", ["settings", "orthography", "eval_state", "rule_results"])
def test_a_stored_document_needs_no_value_that_it_does_not_check(tmp_path, name, caplog):
    unpack_examples(tmp_path)
    (sample,) = samples_of(TARGETS[name], tmp_path)
    documents = (json.dumps(content).encode() for content in damaged_versions(json.loads(sample)))
    outcomes = [accepts(TARGETS[name], tmp_path, data) for data in documents]
    assert not all(outcomes) or "state.json is damaged" in caplog.text


def written(ending, pairs):
    if ending == "bin":
        return b"".join(record(*pair) for pair in pairs)
    if ending == "jsonl":
        return "".join(json.dumps({"article": a, "abstract": b}) + "\n" for a, b in pairs).encode()
    output = io.StringIO()
    csv.writer(output, delimiter={"csv": ",", "tsv": "\t"}[ending]).writerows(
        [("article", "abstract"), *pairs]
    )
    return output.getvalue().encode()


@pytest.mark.parametrize("ending", ["csv", "tsv", "jsonl", "bin"])
def test_what_another_program_writes_is_read_back(tmp_path, ending):
    rng = random.Random(0)
    words = [
        "one",
        "two",
        "café",
        "天气",
        "a, b",
        "a; b",
        '"c"',
        "it's",
        "=1+1",
        "x\ty",
        "up\ndown",
        "a\\b",
    ]

    def text():
        return " ".join(rng.choices(words, k=rng.randint(1, 8)))

    for _ in range(40):
        pairs = [(text(), text()) for _ in range(rng.randint(1, 6))]
        (path := tmp_path / f"a.{ending}").write_bytes(written(ending, pairs))
        read = list(read_pairs(find_sources(str(path)), CorpusOptions()))
        assert [(example.article, example.abstract) for example in read] == pairs


def test_a_tensor_survives_the_wire_in_any_layout():
    rng = np.random.default_rng(0)
    for _ in range(200):
        shape = rng.integers(0, 4, rng.integers(5))
        kind = rng.choice(["<f4", ">f4", "f8", "i1", ">i4", "i8", "u2", "?"])
        array = np.asarray(rng.integers(0, 100, shape)).astype(kind).T
        sent = pb.Tensor.FromString(types.pack(array, "x").SerializeToString())
        found = types.unpack(sent, "x")
        assert (found.shape, found.tolist()) == (array.shape, array.tolist())
