import pytest

from tfrl.run.devices import start_tensorflow

start_tensorflow(use_gpu=False)


@pytest.fixture
def tfrl(capsys, monkeypatch):
    """Runs a command in this process, and returns its status, its output and its JSON."""
    from tests.support import in_process

    return lambda *arguments, **flags: in_process(capsys, monkeypatch, *arguments, **flags)
