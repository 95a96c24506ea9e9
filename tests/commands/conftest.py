import shutil

import pytest

from tests.support import TINY, run, toy_pairs, write_jsonl


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    corpus = write_jsonl(folder / "toy.jsonl", toy_pairs(800))
    assert run(folder, "prepare", input=corpus, output_dir=folder / "toy").json["examples"] == 800
    return folder / "toy"


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory, data):
    """Checkpoints 100, 125 and 150 of a model that has learnt the toy task. Do not change it."""
    root = tmp_path_factory.mktemp("finished")
    flags = {"data_path": data, "log_root": root, "max_iter": 150, "checkpoint_steps": 25}
    return root / "default", run(root, "train", **flags, **TINY).json


@pytest.fixture
def model(finished_run, tmp_path):
    """A copy of that run at `--log_root=tmp_path`."""
    return shutil.copytree(finished_run[0], tmp_path / "default")
