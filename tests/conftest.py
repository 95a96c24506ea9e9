import importlib

import pytest

from tfrl.run.devices import start_tensorflow

start_tensorflow(use_gpu=False)
importlib.import_module("tensorflow").ones(2)  # Fixes the threads, whichever command runs first.


@pytest.fixture
def tfrl(capsys, monkeypatch):
    """Runs a command in this process, and returns its status, its output and its JSON."""
    from tests.support import in_process

    return lambda *arguments, **flags: in_process(capsys, monkeypatch, *arguments, **flags)
