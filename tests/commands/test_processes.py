"""The trainer, the critic server and the eval job against each other, as real processes."""

import signal
import socket

import pytest

from tests.support import TINY, Process, logged, run, serving, toy_pairs, wait_until, write_jsonl
from tfrl.files.guards import is_locked
from tfrl.training.checkpoints import CheckpointManager

TUNING = {
    "config": "small_finetune",
    "ac_training": True,
    "batch_size": 32,
    "length_buckets": 1,
    "critic_warmup_batches": 60,
}


def test_three_processes_share_only_the_run_folder_and_the_rpc(tfrl, tmp_path, data, model):
    folder, place = tmp_path / "run", {"log_root": tmp_path, "exp_name": "run"}
    with (
        Process(tmp_path, "eval", data_path=data, wait_seconds=240, **place) as evaluator,
        serving(tmp_path) as (server, address),
    ):
        flags = {"data_path": data, "init_from": model, "critic_address": address}
        trained = run(
            tmp_path, "train", max_iter=50, checkpoint_steps=20, **flags, **TUNING, **place
        )
        assert trained.json["step"] == 50
        assert 4 * 110 - 13 <= trained.json["critic_updates"] <= 4 * 110
        evaluated = evaluator.finish().json
        assert [row["step"] for row in logged(folder / "eval")] == [20, 40, 50]
        assert evaluated["step"] == 50
        assert evaluated["rougeL"] > 90
        assert evaluated["mean_q"] == pytest.approx(0.42, abs=0.1)  # 1, 0.5, 0.2 and 0 are to come.

        question = {"model": folder, "article": "Later again, we saw Zork buy eggs.", "top_k": 3}
        question |= {"critic_address": address, "prefix": "Zork"}
        informed = tfrl("critic-query", reference="Zork has eggs", **question).json["actions"]
        blind = tfrl("critic-query", **question).json["actions"]
        for best, *others in (informed, blind):
            assert (best["token"], len(others)) == ("has", 2)
            assert best["probability"] > 0.8
            assert best["q"] == pytest.approx(0.5, abs=0.1)  # F1 goes from 0.5 to 1.
        tfrl("critic-query", "--by_q", **question).refused("--dqn_network=vocabulary")
        assert server.finish(signal.SIGTERM).json["episodes"] == 32 * 110


def test_the_policy_loss_alone_raises_an_untrained_actors_reward(tfrl, tmp_path, data, eager):
    flags = TINY | {"data_path": data, "log_root": tmp_path, "batch_size": 32, "max_iter": 30}
    # Without the likelihood and coverage losses, only the critic's values can move the actor.
    result = tfrl("train", "--ac_training", mle_weight=0, critic_warmup_batches=10, **flags).json
    rewards = [row["reward"] for row in logged(tmp_path / "default")]
    assert result["critic_updates"] > 100
    assert max(rewards[:2]) < 0.25
    assert min(rewards[-5:]) > 0.45


def test_a_trainer_without_its_server_saves_and_exits_1(tmp_path, data, model):
    flags = TUNING | {"data_path": data, "init_from": model, "critic_warmup_batches": 1}
    flags |= {"log_root": tmp_path, "exp_name": "run", "max_iter": 10**6, "critic_wait_seconds": 2}
    with (
        serving(tmp_path) as (server, address),
        Process(tmp_path, "train", critic_address=address, **flags) as trainer,
    ):
        trainer.until(lambda: logged(tmp_path / "run"))
        server.finish(signal.SIGKILL)
        trainer.finish().refused(address, "is saved", status=1)
    assert CheckpointManager(tmp_path / "run" / "train").steps() == [len(logged(tmp_path / "run"))]


def test_an_absent_server_exits_1_with_its_address(tfrl, model):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        flags = {"critic_address": address, "critic_wait_seconds": 0.3}
        outcome = tfrl("train", "--ac_training", log_root=model.parent, max_iter=151, **flags)
        outcome.refused(address, status=1)
        tfrl("critic-query", model=model, article="x", **flags).refused(address, status=1)
    assert CheckpointManager(model / "train").steps()[-1] == 150


def test_no_child_outlives_a_killed_trainer(tmp_path, model):
    flags = TUNING | {"log_root": tmp_path, "max_iter": 10**6, "critic_warmup_batches": 10**6}
    with Process(tmp_path, "train", "--eval", **flags) as trainer:
        trainer.until(lambda: is_locked(model / "dqn") and is_locked(model / "eval"))
        trainer.finish(signal.SIGKILL)
    wait_until(lambda: not is_locked(model / "dqn") and not is_locked(model / "eval"), seconds=50)


def test_the_quick_start_chains_the_commands_on_a_users_corpus(tmp_path):
    rows = [{"Story": row["article"], "Gist": row["abstract"]} for row in toy_pairs(300)]
    corpus = write_jsonl(tmp_path / "own.jsonl", rows)
    flags = {"log_root": tmp_path / "quick", "article_field": "Story", "abstract_field": "Gist"}
    outcome = run(tmp_path, "quickstart", corpus=corpus, **flags)
    result, folder = outcome.json, tmp_path / "quick" / "actor_critic"
    assert result["run_dir"] == str(folder)
    assert min(result[name]["rougeL"] for name in ("mle", "actor_critic")) > 90
    assert result["lead"]["rougeL"] < 50
    assert result["critic_updates"] > 100
    assert CheckpointManager(folder / "eval", "bestmodel").steps()
    assert CheckpointManager(folder / "dqn" / "train").steps()
    assert "<th>Q</th>" in (folder / "report.html").read_text()
    assert all(text in outcome.out for text in ("Actor-critic", "Reference:", "Try next"))
    run(tmp_path, "quickstart", **flags).refused("holds another quick start")
