"""Running commands, and a toy corpus for them."""

import contextlib
import io
import json
import logging
import struct
import subprocess
import sys
import time
from typing import NamedTuple

import numpy as np
import psutil
import pytest
import tensorflow as tf

from tfrl.bin.main import main

TINY = {
    "auto_size": False,  # The settings' own defaults, and no eval job.
    "hidden_dim": 16,
    "emb_dim": 12,
    "max_enc_steps": 12,
    "max_dec_steps": 5,
    "min_dec_steps": 1,
    "batch_size": 16,
    "length_buckets": 1,
    "lr": 0.02,
}


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out.splitlines()[-1])

    def refused(self, *causes, status=2):
        assert self.status == status, self.err
        assert "Traceback" not in self.err
        for cause in causes:
            assert str(cause) in self.err


def words(*arguments, **flags):
    return [*map(str, arguments), *(f"--{name}={value}" for name, value in flags.items()), "--json"]


def in_process(capsys, monkeypatch, *arguments, stdin="", **flags):
    monkeypatch.setattr(sys, "argv", ["tfrl", *words(*arguments, **flags)])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
    capsys.readouterr()
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stopped:
        for package in ("tfrl", "tfrl_server"):
            patch.setattr(logging.getLogger(package), "handlers", [])
            patch.setattr(logging.getLogger(package), "propagate", True)
        main()
    return Outcome(stopped.value.code, *capsys.readouterr())


class Process:
    """A command as a real process. Its output goes to files, so that it never blocks."""

    def __init__(self, folder, *arguments, prefix=(), **flags):
        folder.mkdir(parents=True, exist_ok=True)
        stem = f"{arguments[0]}-{time.monotonic_ns()}"
        self._out, self._err = folder / f"{stem}.out", folder / f"{stem}.err"
        with self._out.open("w") as out, self._err.open("w") as err:
            command = [*prefix, sys.executable, "-m", "tfrl", *words(*arguments, **flags)]
            self.popen = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=out, stderr=err)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.popen.kill()
        self.popen.wait()

    def until(self, condition):
        def holds():
            assert self.popen.poll() is None or condition(), self._err.read_text()
            return condition()

        return wait_until(holds)

    def log(self):
        return self._err.read_text()

    def finish(self, signal=None):
        if signal:
            self.popen.send_signal(signal)
        return Outcome(self.popen.wait(600), self._out.read_text(), self._err.read_text())


def children(process, command):
    """Its living child processes that run this command."""
    found = []
    for child in psutil.Process(process.popen.pid).children():
        with contextlib.suppress(psutil.Error):
            found += [child] * (command in child.cmdline())
    return found


def run(folder, *arguments, **flags):
    with Process(folder, *arguments, **flags) as process:
        return process.finish()


def record(article, abstract):
    example = tf.train.Example()
    example.features.feature["article"].bytes_list.value.append(article.encode())
    example.features.feature["abstract"].bytes_list.value.append(abstract.encode())
    return struct.pack("<q", example.ByteSize()) + example.SerializeToString()


@contextlib.contextmanager
def serving(folder, port=0, **flags):
    file = folder / "run" / "dqn" / "address"
    file.unlink(missing_ok=True)
    flags |= {"log_root": folder, "exp_name": "run", "port": port}
    with Process(folder, "critic-server", **flags) as process:
        process.until(file.exists)
        yield process, file.read_text().strip()


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


def logged(folder):
    """The whole rows of a `metrics.jsonl` that may still be growing."""
    with contextlib.suppress(FileNotFoundError):
        return [json.loads(x) for x in (folder / "metrics.jsonl").read_text().split("\n")[:-1]]
    return []


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().split("\n") if line]


def toy_pairs(count, seed=0):
    """Each name occurs in one pair only, so a right summary must copy it."""
    generator = np.random.default_rng(seed)
    fillers = ["today", "again", "quietly", "somehow", "later", "there"]
    things = ["apples", "boats", "cars", "drums", "eggs"]
    for number in range(count):
        name = "".join(generator.choice(list("bcdfghklmnprstvz"), 7)).capitalize()
        thing = generator.choice(things)
        start = " ".join(generator.choice(fillers, generator.integers(2, 6)))
        article = f"{start.capitalize()}, we saw {name} buy {thing}."
        yield {"id": f"toy-{number}", "article": article, "abstract": f"{name} has {thing}"}
