"""What every agent and application refuses: flags that it would ignore, and others' folders."""

import json
import shutil
import socket
import tarfile
from pathlib import Path

import pytest

from tests.applications.tiny import FLAGS, tagged_text

ARCHIVES = Path(__file__).parents[1] / "compatibility"


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    for name in ("solo-1.tar.xz", "applications-1.tar.xz"):
        with tarfile.open(ARCHIVES / name) as archive:
            archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def finished(tfrl, unpacked, in_scratch):
    """Runs a command on its finished run, which is in the folder of the command's name."""
    shutil.copytree(unpacked, ".", dirs_exist_ok=True)
    return lambda command, **flags: tfrl(command, log_root=".", exp_name=command, **flags)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize(
    ("command", "flags", "causes"),
    [
        ("language-model", {"prompt": "We"}, ["--prompt", "--mode=generate"]),
        ("language-model", {"mode": "score", "top_k": 2}, ["--top_k", "--mode=generate"]),
        ("language-model", {"mode": "generate", "data_path": "tags.txt"}, ["--mode=score"]),
        ("language-model", {"mode": "generate", "num_iters": 99}, ["--num_iters", "--mode=train"]),
        ("active-learning", {"count": 2}, ["--count", "--mode=select"]),
        (
            "active-learning",
            {"mode": "select", "pool": "tags.txt", "data_path": "tags.txt"},
            ["--data_path", "--labelled"],
        ),
        ("text-games", {"mode": "watch", "games_dir": "."}, ["--games_dir", "--game?"]),
        ("recursive-learner", {"mode": "trace", "data_path": "x"}, ["--data_path", "--expression"]),
        ("evolve", {"task": "CartPole-v1"}, ["--task", "--mode=show", "--instances"]),
        ("evolve", {"mode": "show", "render": True}, ["--render", "--mode=replay"]),
        ("evolve", {"mode": "replay", "pop_size": 9}, ["--pop_size", "--mode=train"]),
        ("dqn", {"mode": "eval", "steps": 999}, ["--steps", "--mode=train"]),
        ("ppo", {"mode": "eval", "lr": 0.5}, ["--lr", "--mode=train"]),
        ("impala", {"mode": "eval", "port": 1}, ["--port", "--mode=train"]),
    ],
)
def test_a_flag_of_another_mode_is_refused(finished, command, flags, causes):
    finished(command, **flags).refused(*causes)


def test_a_mode_may_be_added_to_the_command_that_trained(finished):
    Path("all_modes.cfg").write_text("--num_iters=7\n--samples=2\n")
    flags = {"config": "all_modes.cfg", "data_path": "text.txt", "init_lr": 0.05}
    assert len(finished("language-model", mode="generate", **flags).json["sentences"]) == 2


@pytest.mark.parametrize(
    ("command", "flag", "value", "remedy"),
    [
        ("dqn", "lr", 0.5, "Raise --steps"),
        ("dqn", "steps", 100, "Raise --steps"),
        ("dqn", "seed", 5, "--exp_name"),
        ("ppo", "clip", 0.5, "Raise --steps"),
        ("impala", "rho_bar", 0.5, "Raise --steps"),
        ("language-model", "init_lr", 0.5, "Raise --num_iters"),
        ("active-learning", "lr", 0.5, "Raise --episode_train"),
        ("text-games", "lr", 0.5, "Raise --epochs"),
        ("recursive-learner", "module_lr", 0.5, "Raise --max_episodes"),
        ("evolve", "rmp", 0.5, "--exp_name"),
    ],
)
def test_a_finished_run_refuses_a_changed_training_flag(
    finished, eager, command, flag, value, remedy
):
    before = contents(command)
    finished(command, **{flag: value}).refused(f"--{flag}", remedy)
    assert contents(command) == before


def test_a_finished_run_is_tested_again_or_goes_on_with_a_change(finished, eager):
    assert list(finished("recursive-learner", test_terms=2).json["accuracy_by_terms"]) == ["2"]
    Path("text.txt").rename("moved.txt")
    assert finished("language-model", data_path="moved.txt").json["step"] == 30
    assert finished("language-model", data_path="moved.txt", init_lr=0.5, num_iters=31).json
    assert json.loads(Path("language-model/settings.json").read_text())["flags"]["init_lr"] == 0.5


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("dqn", {"steps": 513, "init_w": 0.5}),
        ("active-learning", {"episode_train": 3, "embedding": "vectors.txt"}),
        ("text-games", {"epochs": 2, "embedding": "vectors.txt"}),
    ],
)
def test_a_resumed_run_refuses_other_initial_weights(finished, eager, command, flags):
    Path("vectors.txt").write_text("the 1 2 3\n")
    finished(command, **flags).refused(f"--{list(flags)[1]}")


def test_the_same_embedding_resumes_after_the_project_has_moved(tfrl, eager, monkeypatch):
    Path("here").mkdir()
    Path("here/tags.txt").write_text(tagged_text())
    Path("here/vectors.txt").write_text("the 1 2 3\n")
    flags = FLAGS["active-learning"] | {"embedding": "vectors.txt", "processes": 1}
    flags |= {"episode_train": 1, "episode_test": 1, "budget": 3}
    with monkeypatch.context() as patch:
        patch.chdir("here")
        first = tfrl("active-learning", **flags).json
    monkeypatch.chdir(Path("here").rename("there"))
    assert tfrl("active-learning", **flags).json == first


def test_a_resume_that_cannot_start_changes_nothing(finished):
    before = contents("impala")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        outcome = finished("impala", steps=999, lr=0.5, port=port)
    assert outcome.status and str(port) in outcome.err
    assert contents("impala") == before


@pytest.mark.parametrize("name", ["vocab", "metrics.jsonl", "best/model.ckpt-9.index"])
def test_a_new_run_leaves_files_that_are_not_its_own(tfrl, eager, name):
    Path("text.txt").write_text("a b\nb a\n" * 20)
    Path("runs/mine", name).parent.mkdir(parents=True)
    Path("runs/mine", name).write_text("a 9\nb 8\n")
    flags = {"data_path": "text.txt", "num_iters": 1, "embed_size": 2, "hidden_size": 2}
    tfrl("language-model", exp_name="mine", **flags).refused(name, "--exp_name")
    assert contents("runs") == {Path("runs/mine", name): b"a 9\nb 8\n"}


def test_a_pool_is_not_read_as_the_runs_training_files_were(finished):
    settings = json.loads((path := Path("active-learning/settings.json")).read_text())
    settings["flags"] |= {"encoding": "cp1252", "pool_format": "lines"}
    path.write_text(json.dumps(settings))
    Path("pool.txt").write_text("un\ncafé\n\nnaïve\n", encoding="utf-8")
    chosen = finished("active-learning", mode="select", pool="pool.txt", count=9).json["selected"]
    assert sorted(one["tokens"] for one in chosen) == [["naïve"], ["un", "café"]]


def test_another_mode_accepts_only_the_runs_own_vocabulary(finished, eager):
    shutil.copy("language-model/vocab", "words")
    assert finished("language-model", mode="generate", vocab_path="words").json["sentences"]
    Path("words").write_text("other 3\n")
    finished("language-model", mode="generate", vocab_path="words").refused("not the vocabulary")


def test_a_selection_is_not_written_among_the_runs_files(finished):
    Path("active-learning/result.json").unlink()
    flags = {"mode": "select", "pool": "tags.txt", "output": "active-learning/result.json"}
    finished("active-learning", **flags).refused("--output")
