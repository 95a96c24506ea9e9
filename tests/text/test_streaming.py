"""A file that is read a chunk at a time gives what it would give whole."""

import csv
import gzip
import io
import json
import random
import tracemalloc

import numpy as np
import pytest

from tfrl.errors import InputError
from tfrl.files import reading, tables
from tfrl.text.config import CorpusOptions
from tfrl.text.examples import Example
from tfrl.text.sources import find_sources, read_pairs
from tfrl.text.tokenized import TokenizedCorpus


@pytest.fixture
def tiny_chunks(monkeypatch):
    monkeypatch.setattr(reading, "_CHUNK", 7)
    monkeypatch.setattr(reading, "_CHUNKS_AHEAD", 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_lines_do_not_depend_on_where_chunks_end(tmp_path, tiny_chunks, encoding):
    rng = random.Random(0)
    for _ in range(200):
        ends = rng.choice([["\n"], ["\r"], ["\r\n", "\r\r\n"], ["\n", "\r", "\r\n"]])
        text = "".join(rng.choices(["a", "é", "上", "😀", *ends], k=rng.randrange(30)))
        (tmp_path / "x.txt").write_bytes(text.encode(encoding))
        expected = reading.with_line_feeds(text).removesuffix("\n").split("\n")
        assert list(reading.stream_lines(tmp_path / "x.txt")) == expected


def test_a_bad_byte_in_a_late_chunk_is_reported_with_its_line(tmp_path, tiny_chunks):
    (tmp_path / "x.txt").write_bytes("é line\n".encode() * 40 + b"caf\xe9\n")
    with pytest.raises(InputError, match=r"line 41: not UTF-8 text \(byte 0xE9"):
        reading.read_lines(tmp_path / "x.txt")


def test_utf_16_needs_no_byte_order_mark(tmp_path):
    (tmp_path / "x.txt").write_bytes("one\ntwo".encode("utf-16-le"))
    assert reading.read_lines(tmp_path / "x.txt", "utf-16") == ["one", "two"]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_quoted_cells_may_span_chunks(tmp_path, tiny_chunks, monkeypatch, line_end):
    monkeypatch.setattr(tables, "MAX_RECORD", 0)
    monkeypatch.setattr(tables, "_SAMPLE_CHARACTERS", 100)
    rows = [["article", "summary"], *([f'one,\n"two" {n}', f"three\n{n}"] for n in range(50))]
    text = io.StringIO()
    csv.writer(text, lineterminator=line_end, quoting=csv.QUOTE_ALL).writerows(rows)
    (tmp_path / "x.csv.gz").write_bytes(gzip.compress(text.getvalue().encode()))
    read = tables.table_rows(tmp_path / "x.csv.gz", reading.FileOptions())
    assert [cells for _, cells in read] == rows


@pytest.mark.parametrize("name", ["x.jsonl", "x.json"])
def test_reading_keeps_no_rows(tmp_path, monkeypatch, name):
    monkeypatch.setattr(reading, "_CHUNK", 2**12)
    row = json.dumps({"article": "word " * 200, "abstract": "word"})
    size = (tmp_path / name).write_text(f"{row}\n" * 5000)
    tracemalloc.start()
    try:
        count = sum(1 for _ in read_pairs(find_sources(str(tmp_path / name)), CorpusOptions()))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 5000
    assert peak < size / 4


def test_tokens_in_a_file_are_stored_as_numpy_would_store_them(tmp_path):
    examples = [Example("", f"The word {n}.", f"w{n % 7}") for n in range(2500)]
    with (tmp_path / "scratch").open("w+b") as scratch:
        TokenizedCorpus.from_examples(examples, scratch=scratch).write(tmp_path)
    expected = io.BytesIO()
    np.save(expected, TokenizedCorpus.from_examples(examples).tokens)
    assert (tmp_path / "tokens.npy").read_bytes() == expected.getvalue()
