"""Measures whether ten times the input takes ten times as long, in each way that it can grow."""

import argparse
import csv
import gzip
import io
import json
import logging
import random
import struct
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tfrl.rules import dataset
from tfrl.rules.config import DataConfig
from tfrl.text.config import PrepareConfig
from tfrl.training.devices import start_tensorflow

Rows = list[dict[str, str]]
_REPEATS = 2


class Case(NamedTuple):
    """One way in which an input grows. `content` makes the file for a given size."""

    name: str
    file: str
    size: int  # The smaller of the two.
    content: Callable[[int], bytes]


def rows(count: int) -> Rows:
    rng, words = random.Random(0), [f"word{number}" for number in range(5000)]
    articles = (rng.choices(words, k=60) for _ in range(count))
    return [{"article": " ".join(a) + ".", "abstract": " ".join(a[:8])} for a in articles]


def lines(table: Rows) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in table).encode()


def as_csv(table: Rows) -> bytes:
    writer = csv.DictWriter(output := io.StringIO(), list(table[0]))
    writer.writeheader()
    writer.writerows(table)
    return output.getvalue().encode()


def records(table: Rows) -> bytes:
    import tensorflow as tf

    packed = []
    for row in table:
        example = tf.train.Example()
        for name, text in row.items():
            example.features.feature[name].bytes_list.value.append(text.encode())
        packed += [struct.pack("<q", example.ByteSize()), example.SerializeToString()]
    return b"".join(packed)


def long_rows(piece: str, field: str = "article") -> Callable[[int], Rows]:
    return lambda count: [row | {field: f"x{n} " + piece * count} for n, row in enumerate(rows(12))]


def long_articles(piece: str, count: int) -> bytes:
    return lines(long_rows(piece)(count))


def wide_rows(columns: int) -> Rows:
    return [row | {f"c{n}": "x" for n in range(columns)} for row in rows(200)]


def triples(count: int, shape: str = "{}\t{}\t{}\n") -> bytes:
    pick = random.Random(0).randrange
    edges = ((pick(count // 5), pick(20), pick(count // 5)) for _ in range(count))
    return "".join(shape.format(f"e{h}", f"r{r}", f"e{t}") for h, r, t in edges).encode()


def zipped(count: int) -> bytes:
    with zipfile.ZipFile(output := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("train.txt", triples(count))
    return output.getvalue()


def members(count: int) -> bytes:
    with tarfile.open(fileobj=(output := io.BytesIO()), mode="w") as archive:
        for number in range(count):
            archive.addfile(tarfile.TarInfo(f"other/{number}.png"))
        member = tarfile.TarInfo("train.txt")
        member.size = len(content := triples(100))
        archive.addfile(member, io.BytesIO(content))
    return output.getvalue()


CORPORA = [
    Case("Rows of JSON Lines", "a.jsonl", 5000, lambda n: lines(rows(n))),
    Case("Rows, gzipped", "a.jsonl.gz", 5000, lambda n: gzip.compress(lines(rows(n)), 1)),
    Case("Rows of JSON", "a.json", 5000, lambda n: json.dumps(rows(n)).encode()),
    Case("Rows of CSV", "a.csv", 5000, lambda n: as_csv(rows(n))),
    Case("Records of .bin", "a.bin", 5000, lambda n: records(rows(n))),
    Case("Columns", "a.csv", 1500, lambda n: as_csv(wide_rows(n))),
    Case("Quoted lines in a cell", "a.csv", 5000, lambda n: as_csv(long_rows('"a", b;\n')(n))),
    Case(
        "Words in a summary", "a.jsonl", 400, lambda n: lines(long_rows("a b ", "abstract")(n // 2))
    ),
    *(
        Case(f"An article of {piece!r}", "a.jsonl", 10_000, partial(long_articles, piece))
        for piece in ("Word. ", "a", "a-", "a.", "a@", "1,", "<", "<br", " ", "'", "天", "e\u0301")
    ),
]
GRAPHS = [
    Case("Triples", "a.tsv", 100_000, triples),
    Case("N-Triples", "a.nt", 100_000, lambda n: triples(n, "<a:{}> <a:{}> <a:{}> .\n")),
    Case("Zipped triples", "a.zip", 100_000, zipped),
    Case("Files in an archive", "a.tar", 9000, members),
    Case("Characters in a name", "a.tsv", 10**6, lambda n: triples(99) + b"a\tr\t" + n * b"b"),
]


def prepare_corpus(path: Path) -> None:
    from tfrl.text.preparation import ModelLimits, prepare

    with tempfile.TemporaryDirectory() as output:
        prepare(str(path), Path(output), PrepareConfig(), ModelLimits(400, 100, 50_000))


def load_graph(path: Path) -> None:
    dataset.load(DataConfig(str(path)))


def seconds(case: Case, size: int, read: Callable[[Path], None]) -> float:
    """Returns the shortest time of a few runs, so that imports and tracing do not count."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, case.file)).write_bytes(case.content(size))
        times = []
        for _ in range(_REPEATS):
            start = time.perf_counter()
            read(path)
            times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="A part of the cases' names.")
    only = parser.parse_args().only
    start_tensorflow()
    logging.disable(logging.WARNING)
    for cases, read in ((CORPORA, prepare_corpus), (GRAPHS, load_graph)):
        for case in (case for case in cases if only in case.name):
            small, large = (seconds(case, size, read) for size in (case.size, 10 * case.size))
            timings = f"{case.size:>9,}: {small:5.2f} s, tenfold {large:5.2f} s"
            print(f"{case.name:<28}{timings}, × {large / small:.1f}", flush=True)


if __name__ == "__main__":
    main()
