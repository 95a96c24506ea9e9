import functools
import importlib

import numpy as np
import pytest

from tfrl.run.devices import start_tensorflow

start_tensorflow()
importlib.import_module("tensorflow").ones(2)  # Fixes the threads, whichever command runs first.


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
        if not jit_compile:
            return traced(body, **options)
        if body is None:
            return functools.partial(function, jit_compile=True)
        return lambda *arguments: body(*tf.nest.map_structure(tensor, arguments))

    monkeypatch.setattr(tf, "function", function)
