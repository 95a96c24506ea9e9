import functools
import importlib
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.forking import ForkingPopen
from tfrl.training.devices import start_tensorflow

if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:  # Under nohup, commands would ignore it too.
    signal.signal(signal.SIGHUP, lambda *_: None)
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:  # A script's background job ignores Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)

start_tensorflow()
importlib.import_module("tensorflow").ones(2)  # Fixes the threads, whichever command runs first.


def pytest_configure(config):
    """Cuts overheads in `make test`. The long tests and the GPU's run everything as users do."""
    if sys.platform == "linux" and config.option.markexpr == "not long and not gpu":
        subprocess.Popen = ForkingPopen
        # By default, TensorFlow wraps each eager op in a graph, which it builds for every new type.
        context = importlib.import_module("tensorflow.python.eager.context")
        context.pywrap_tfe.TFE_ContextSetRunEagerOpAsFunction(context.context()._handle, False)


@pytest.fixture
def tfrl(capsys, monkeypatch):
    """Runs a command in this process, and returns its status, its output and its JSON."""
    from tests.support import in_process

    return lambda *arguments, **flags: in_process(capsys, monkeypatch, *arguments, **flags)


@pytest.fixture
def eager(monkeypatch):
    """What would be XLA-compiled runs op by op: for a few steps, that is far quicker."""
    tf = importlib.import_module("tensorflow")
    traced = tf.function

    def tensor(value):
        return tf.constant(value) if isinstance(value, np.ndarray) else value

    def function(body=None, jit_compile=False, **options):
        if body is None:
            return functools.partial(function, jit_compile=jit_compile, **options)
        if not jit_compile and getattr(body, "__module__", "") != "tfrl.training.compiling":
            return traced(body, **options)
        return lambda *arguments: body(*tf.nest.map_structure(tensor, arguments))

    monkeypatch.setattr(tf, "function", function)
    monkeypatch.setattr(tf.config, "functions_run_eagerly", lambda: True)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    from tests.support import run, toy_pairs, write_jsonl

    folder = tmp_path_factory.mktemp("data")
    corpus = write_jsonl(folder / "toy.jsonl", toy_pairs(800))
    assert run(folder, "prepare", input=corpus, output_dir=folder / "toy").json["examples"] == 800
    return folder / "toy"


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory, data):
    """Checkpoints 100, 125 and 150 of a model that has learnt the toy task. Do not change it."""
    from tests.support import TINY, run

    root = tmp_path_factory.mktemp("finished")
    flags = {"data_path": data, "log_root": root, "max_iter": 150, "checkpoint_steps": 25}
    return root / "default", run(root, "train", **flags, **TINY).json


@pytest.fixture
def model(finished_run, tmp_path):
    """A copy of that run at `--log_root=tmp_path`."""
    return shutil.copytree(finished_run[0], tmp_path / "default")
