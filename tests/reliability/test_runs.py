"""What a run folder refuses, and what it puts up with."""

import json
import shutil
import signal

import numpy as np
import pytest
import tensorflow as tf

from tests.rules.graphs import QUICK, planted, write
from tests.support import Process, children, logged, toy_pairs, wait_until, write_jsonl
from tfrl.files.guards import is_locked, locked
from tfrl.rules import propagation
from tfrl.summarizer import objectives
from tfrl.summarizer.best_checkpoints import BestCheckpoints
from tfrl.summarizer.validation import Validation
from tfrl.training.checkpoints import CheckpointManager


@pytest.fixture
def graph(tmp_path):
    return {"datadir": write(tmp_path / "graph.tsv", planted()), "log_root": tmp_path, **QUICK}


def test_a_second_trainer_is_refused_and_a_killed_eval_job_is_replaced(tfrl, tmp_path, model):
    flags = {"log_root": tmp_path, "max_iter": 10**6, "checkpoint_steps": 500}
    with Process(tmp_path, "train", "--eval", **flags) as process:
        (first,) = process.until(lambda: logged(model / "eval") and children(process, "eval"))
        before = (model / "settings.json").read_text()
        tfrl("train", log_root=tmp_path, lr=1).refused("Another trainer", model / "train")
        assert (model / "settings.json").read_text() == before

        first.kill()
        newest = CheckpointManager(model / "train").steps()[-1]
        process.until(lambda: BestCheckpoints(model / "eval").state.last_step > newest)
        (second,) = children(process, "eval")
        process.finish(signal.SIGHUP).refused("is being restarted", "is saved", status=1)
    assert not second.is_running()
    steps = [row["step"] for row in logged(model / "eval")]
    assert steps == sorted(set(steps))
    wait_until(lambda: not is_locked(model / "eval"))


def test_a_second_rule_learner_is_refused(tfrl, tmp_path, graph):
    with locked(tmp_path / "run", "test"):
        tfrl("neural-lp", exp_name="run", **graph).refused("Another trainer")


def test_a_resume_with_another_reward_is_refused(tfrl, model, eager):
    flags = {"log_root": model.parent, "rl_training": True}
    assert tfrl("train", reward_function="bleu", max_iter=151, **flags).status == 0
    for final in (151, 152):
        outcome = tfrl("train", reward_function="rouge_1/f_score", max_iter=final, **flags)
        outcome.refused("reward_function is bleu, not rouge_1/f_score", "--init_from")


def test_a_resume_on_data_with_other_words_must_be_asked_for(tfrl, model, eager):
    rows = [{k: text.replace("boats", "yachts") for k, text in x.items()} for x in toy_pairs(800)]
    flags = {"log_root": model.parent, "data_path": write_jsonl(model.parent / "new.jsonl", rows)}
    tfrl("train", max_iter=151, **flags).refused("another vocabulary", "word ", "--keep_vocabulary")
    assert tfrl("train", "--keep_vocabulary", max_iter=151, **flags).json["step"] == 151
    assert tfrl("train", max_iter=152, **flags).json["step"] == 152


def test_a_moved_run_works_without_its_dataset(tfrl, tmp_path, data, model, eager):
    copy = shutil.copytree(data, tmp_path / "data")
    result = tfrl("train", log_root=tmp_path, data_path=copy, max_iter=151).json
    shutil.rmtree(copy)
    place = {"log_root": tmp_path / "far [away]", "exp_name": "moved"}
    moved = shutil.move(model, place["log_root"] / "moved")

    assert tfrl("train", **place).json == result | {"run_dir": str(moved)}
    article = "Later again, we saw Zork buy eggs."
    assert tfrl("summarize", model=moved, stdin=article).json["summaries"] == ["Zork has eggs"]
    assert tfrl("report", model=moved).status == 0
    for command, flags in (("train", {"max_iter": 152}), ("eval", {"once": True}), ("decode", {})):
        tfrl(command, **flags, **place).refused(f"{copy}, is gone", "--data_path")
    assert tfrl("train", max_iter=152, data_path=data, **place).json["step"] == 152


def test_a_step_that_is_not_finite_changes_nothing_and_is_counted(tfrl, model, monkeypatch, eager):
    def weights(config, step):
        return objectives.LossWeights(np.nan if step in (150, 152) else 1.0, 1.0, 0.0)

    monkeypatch.setattr(objectives, "loss_weights", weights)
    manager = CheckpointManager(model / "train")
    outcome = tfrl("train", log_root=model.parent, max_iter=153, checkpoint_steps=1)
    assert outcome.json["skipped_steps"] == 2
    assert "Step 151 is skipped" in outcome.err
    assert manager.steps() == [150, 152, 153]
    np.testing.assert_equal(manager.read(153).arrays, manager.read(152).arrays)
    assert manager.read(153).arrays["adam/iteration"] == 151


def test_the_rule_learner_skips_such_steps_and_ends_on_a_streak(tfrl, tmp_path, graph, monkeypatch):
    plain, calls, spoiled = propagation.likelihood_loss, tf.Variable(0), tf.Variable([2, 4])

    def loss(*arguments):
        call = calls.assign_add(1)
        return plain(*arguments) * tf.where((spoiled[0] <= call) & (call <= spoiled[1]), np.nan, 1)

    monkeypatch.setattr(propagation, "likelihood_loss", loss)
    flags = graph | {"exp_name": "run", "batch_size": 4, "max_epoch": 1}
    assert tfrl("neural-lp", **flags).json["skipped_steps"] == 3
    last = logged(tmp_path / "run")[-1]
    assert np.isfinite(last["train/loss"])
    spoiled.assign([last["step"] + 3, 10**6])
    streak = f"from step {last['step'] + 3} to step {last['step'] + 12}"
    outcome = tfrl("neural-lp", **flags | {"max_epoch": 2})
    outcome.refused(streak, "--learning_rate", "Epoch 1 is saved", status=1)


def test_eval_goes_on_when_checkpoints_vanish_and_ranks_again_without_its_state(
    tfrl, model, monkeypatch, eager
):
    flags, plain = {"log_root": model.parent, "eval_examples": 8}, Validation.score

    def score(self, checkpoint):
        if checkpoint.step == 100:
            CheckpointManager(model / "train").keep([150])
        return plain(self, checkpoint)

    monkeypatch.setattr(Validation, "score", score)
    outcome = tfrl("eval", "--once", **flags)
    assert "ckpt-125 cannot be read" in outcome.err
    best = BestCheckpoints(model / "eval")
    assert sorted(ranking := best.ranking()) == [100, 150]

    for harm in (lambda file: file.write_text("{"), lambda file: file.unlink()):
        harm(model / "eval" / "state.json")
        assert tfrl("eval", "--once", **flags).json["best_step"] == ranking[0]
        assert BestCheckpoints(model / "eval").ranking() == ranking


@pytest.mark.parametrize("link", ["train", "eval", "dqn", "decode_test_x/decoded"])
def test_a_foreign_folders_links_do_not_lead_writes_outside(tfrl, tmp_path, model, link):
    (outside := tmp_path / "outside").mkdir()
    shutil.rmtree(model / link, ignore_errors=True)
    (model / link).parent.mkdir(exist_ok=True)
    (model / link).symlink_to(outside)
    for command in ("train", "eval", "decode", "critic-server", "neural-lp"):
        outcome = tfrl(command, log_root=tmp_path, exp_name="default")
        outcome.refused(model / link, "nothing is written outside")
    assert not list(outside.iterdir())


def test_a_foreign_folder_runs_no_code_and_its_linked_files_are_only_replaced(
    tfrl, tmp_path, model, monkeypatch, eager
):
    monkeypatch.chdir(model)
    (model / "trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\ndef pay(): ...\n")
    settings = json.loads((model / "settings.json").read_text())
    settings["flags"]["reward_function"] = "trap:pay"
    (model / "settings.json").write_text(json.dumps(settings))
    (own := tmp_path / "own.txt").write_text("mine")
    for name in ("metrics.jsonl", "config.txt", "train/checkpoint", "train/.lock"):
        (model / name).unlink()
        (model / name).symlink_to(tmp_path / "made" if name.endswith("lock") else own)

    flags = {"log_root": tmp_path, "max_iter": 151}
    tfrl("train", "--rl_training", **flags).refused("imports only if you name it")
    assert tfrl("train", **flags).status == 0
    assert tfrl("eval", "--once", log_root=tmp_path, eval_examples=2).status == 0
    assert own.read_text() == "mine"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["default", "own.txt"]
