"""Input beyond each limit, read by a process with little memory and time."""

import gzip
import io
import json
import struct
import subprocess
import sys
import tarfile
import zipfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from tfrl.errors import InputError
from tfrl.files.reading import MAX_RECORD, read_bytes
from tfrl.rules.config import TripleOptions
from tfrl.rules.readers import read_source
from tfrl.rules.reasoner import Reasoner
from tfrl.text.config import CorpusOptions
from tfrl.text.metrics import Rouge
from tfrl.text.sources import find_sources, read_pairs

MIB, MANY = 2**20, 200_000
# The commands' own readers. With TensorFlow loaded, no cap on memory could be tight.
READER = """
import resource, sys
from pathlib import Path
from tfrl.errors import InputError
from tfrl.rules import config, readers, reasoner
from tfrl.text.config import CorpusOptions
from tfrl.text.sources import find_sources, read_articles, read_pairs
import pyarrow.parquet
read = {
    "corpus": lambda path: list(read_pairs(find_sources(str(path)), CorpusOptions())),
    "article": lambda path: read_articles(path, CorpusOptions(), None),
    "graph": lambda path: readers.read_source(path, config.TripleOptions()),
    "rules": reasoner.Reasoner.read,
}[sys.argv[1]]
used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + 2**29,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
try:
    read(Path(sys.argv[2]))
except InputError as error:
    print(error)
"""


def endless(path, start=b""):
    with path.open("wb") as file:
        file.write(start)
        file.truncate(2**36)  # Sparse.


def bomb(path, start=b"", line=b"a" * 99 + b"\n"):
    """10 GiB."""
    path.write_bytes(gzip.compress(start) + gzip.compress(line * (MIB // len(line))) * 10_240)


def tar_bomb(path, kind=tarfile.REGTYPE):
    header = tarfile.TarInfo("train.txt")
    header.size, header.type = 7 * 2**30, kind
    bomb(path, header.tobuf())


def zip_bomb(path, name="train.txt", method=zipfile.ZIP_DEFLATED, lines=8 * MIB):
    with zipfile.ZipFile(path, "w", method) as zipped:
        zipped.writestr(name, b"a\tr\tb\n" * lines)


def zipped_bomb(path):
    bomb(inner := path.with_name("train.txt.gz"))
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as zipped:
        zipped.write(inner, inner.name)


def many_members(path):
    path.write_bytes(tarfile.TarInfo("x").tobuf() * 100_001)


def repeating_parquet(path):
    """20 GiB of one text."""
    texts = pyarrow.DictionaryArray.from_arrays(np.zeros(20_000, np.int32), ["a " * (MIB // 2)])
    table = pyarrow.table({"article": texts, "abstract": ["b"] * 20_000})
    pyarrow.parquet.write_table(table, path, store_schema=False)


def deep_folder(path):
    path.joinpath(*"a" * 150).mkdir(parents=True)


def text(content):
    return lambda path: path.write_text(content())


LONG, LARGE, DEEP = "too long; the limit is 16 MiB", "too large when unpacked", "nested too deeply"
CASES = {
    "line.jsonl": (
        "corpus",
        lambda path: endless(path, b"{}\r\n{}\r\n"),
        f"line 3: the line is {LONG}",
    ),
    "line.csv.gz": ("corpus", lambda path: bomb(path, line=b"a"), LONG),
    "lines.jsonl.gz": ("corpus", bomb, LARGE),
    "records.tfrecord.gz": ("corpus", bomb, LARGE),
    "cell.csv": (
        "corpus",
        text(lambda: 'article,abstract\n"' + ("a " * 99 + "\n") * 90_000),
        "line 2: the cell",
    ),
    "row.json": (
        "corpus",
        text(lambda: json.dumps([{"article": "a " * 9 * MIB, "abstract": "b"}])),
        f"item 1: the row is {LONG}",
    ),
    "record.bin": (
        "corpus",
        lambda p: p.write_bytes(struct.pack("<q", 17 * MIB) + bytes(17 * MIB)),
        f"record 1: the record is {LONG}",
    ),
    "columns.csv": (
        "corpus",
        text(lambda: ",".join(f"c{n}" for n in range(20_000))),
        "too many columns",
    ),
    "deep.jsonl": ("corpus", text(lambda: '{"a": ' + "[" * 100 + "]" * 100 + "}"), DEEP),
    "deeper.json": ("corpus", text(lambda: "[" * MIB), DEEP),
    "folder": ("corpus", deep_folder, DEEP),
    "repeats.parquet": ("corpus", repeating_parquet, LARGE),
    "article.txt": ("article", endless, f"the text is {LONG}"),
    "line.tsv": ("graph", endless, LONG),
    "deep.nt": (
        "graph",
        text(lambda: "<a:a> <a:r> " + "<<( <a:a> <a:r> " * MANY + "<a:b>" + " )>>" * MANY + " ."),
        DEEP,
    ),
    "member.zip": ("graph", zip_bomb, LARGE),
    "bzip2.zip": (
        "graph",
        lambda path: zip_bomb(path, method=zipfile.ZIP_BZIP2, lines=1),
        "deflate",
    ),
    "twice.zip": ("graph", zipped_bomb, LARGE),
    "member.tar.gz": ("graph", tar_bomb, LARGE),
    "header.tar.gz": (
        "graph",
        lambda path: tar_bomb(path, tarfile.XHDTYPE),
        "not a readable archive",
    ),
    "members.tar": ("graph", many_members, "too many files"),
    "model.npz": ("rules", lambda path: zip_bomb(path, "note.npy"), LARGE),
}


@pytest.mark.parametrize("name", CASES)
def test_input_beyond_a_limit_is_refused_within_half_a_gibibyte(tmp_path, name):
    reader, write, cause = CASES[name]
    write(path := tmp_path / name)
    done = subprocess.run(
        [sys.executable, "-c", READER, reader, path], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert cause in done.stdout
    assert str(path) in done.stdout


def test_input_at_the_limits_is_read(tmp_path):
    (lines := tmp_path / "a.txt").write_bytes(
        b"b\n" + b"a" * MAX_RECORD + b"\r" + b"a" * MAX_RECORD
    )
    assert read_bytes(lines) == lines.read_bytes()
    nested = json.loads("[" * 98 + "]" * 98)
    rows = [{"article": "a " * (3 * MIB), "abstract": "b", "more": nested}] * 3
    (tmp_path / "one_line.json").write_text(json.dumps(rows))
    assert (
        len(list(read_pairs(find_sources(str(tmp_path / "one_line.json")), CorpusOptions()))) == 3
    )


def test_rouge_refuses_a_pair_of_books():
    with pytest.raises(InputError, match=r"Example 2 is too long.*6,000 words against 5,000"):
        Rouge([["a"], ["b " * 5000]]).score(["a", "b " * 6000])


def test_an_archives_paths_and_links_lead_nowhere(tmp_path):
    (inner := tmp_path / "inner").mkdir()
    (tmp_path / "secret.txt").write_text("x\ts\ty\n")
    with tarfile.open(inner / "graph.tar", "w") as tar:
        member, link = tarfile.TarInfo("../train.txt"), tarfile.TarInfo("../test.txt")
        member.size, link.type, link.linkname = 6, tarfile.SYMTYPE, str(tmp_path / "secret.txt")
        tar.addfile(member, io.BytesIO(b"a\tr\tb\n"))
        tar.addfile(link)
    before = sorted(tmp_path.rglob("*"))
    assert read_source(inner / "graph.tar", TripleOptions()).triples == {
        "train": (["a"], ["r"], ["b"])
    }
    assert sorted(tmp_path.rglob("*")) == before


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickle_in_a_model_is_never_loaded(tmp_path):
    np.savez(tmp_path / "model.npz", note=np.array([Trap(tmp_path / "ran")], object))
    with pytest.raises(InputError, match="damaged"):
        Reasoner.read(tmp_path)
    assert not (tmp_path / "ran").exists()
