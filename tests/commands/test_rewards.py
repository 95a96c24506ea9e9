"""A user's own reward, from the command line."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.support import TINY, logged, read_jsonl
from tfrl.summarizer.best_checkpoints import BestCheckpoints
from tfrl.training.checkpoints import CheckpointManager

MODULE = """
import os, signal, time

seen = []

def boats(articles, summaries, references):
    seen.extend(zip(articles, summaries, references))
    return [summary.lower().count("boats") / 5 for summary in summaries]

def fragile(articles, summaries, references):
    seen.append(None)
    if len(seen) > 2 and any("eggs" in article for article in articles):
        raise KeyError("eggs")
    return [0] * len(summaries)

def undefined(articles, summaries, references):
    return [float("nan") if "boats" in reference else 1 for reference in references]

def hanging(articles, summaries, references):
    seen.append(None)
    if len(seen) == 3:
        os.kill(os.getpid(), signal.SIGTERM)
        for _ in range(60):
            try:
                time.sleep(1)
            except Exception:
                pass
        seen.append("was not interrupted")
    return [0] * len(summaries)

def lazy(articles, summaries, references):
    return 1.0
"""


@pytest.fixture(autouse=True)
def module(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("mine", None)


def test_it_moves_what_it_rewards_and_is_never_loaded_from_a_run(tfrl, tmp_path, data, eager):
    place, own = {"log_root": tmp_path}, {"reward_function": "mine:boats"}
    flags = {"data_path": data, "rl_training": True, "mle_weight": 0, "k": 4, "lr": 0.05}
    flags |= {"max_iter": 20, "reward_based_eval": True}
    assert tfrl("train", **place, **own, **TINY | flags).json["step"] == 20
    rows = logged(tmp_path / "default")
    assert rows[0]["reward"] < 0.2 < 0.8 < rows[-1]["reward"]
    pairs = {(row["article"], row["abstract"]) for row in read_jsonl(data / "train.jsonl")}
    seen = sys.modules.pop("mine").seen
    assert {(article, reference) for article, _, reference in seen} <= pairs
    names = [
        (name, a) for a, summary, _ in seen for name in re.findall("[bcdfghklmnprstvz]{6}", summary)
    ]
    assert names
    assert all(name in article for name, article in names)

    tfrl("train", max_iter=21, **place).refused("Give --reward_function again")
    tfrl("eval", "--once", **place).refused("Give --reward_function")
    assert "reward" not in tfrl("decode", **place).json
    assert "mine" not in sys.modules
    scored = tfrl("eval", "--once", **place, **own).json
    assert min(scored["reward"], scored["sampled_reward"]) > 0.7
    assert BestCheckpoints(tmp_path / "default" / "eval").deciding_metric == "reward"
    result = tfrl("decode", **place, **own).json
    texts = [row["text"].lower() for row in read_jsonl(Path(result["output_dir"], "decoded.jsonl"))]
    assert result["reward"] == pytest.approx("".join(texts).count("boats") / 5 / len(texts))


def test_a_failure_saves_and_shows_the_example(tfrl, model, eager):
    flags = {"log_root": model.parent, "rl_training": True, "max_iter": 200}
    for name in ("undefined", "lazy"):
        shutil.copytree(model, model.parent / name)
    outcome = tfrl("train", reward_function="mine:fragile", **flags)
    outcome.refused("KeyError('eggs')", "has eggs", "Step 152 is saved", status=1)
    assert CheckpointManager(model / "train").steps()[-1] == logged(model)[-1]["step"] == 152
    outcome = tfrl("train", reward_function="mine:undefined", exp_name="undefined", **flags)
    outcome.refused("nan", "has boats", status=1)
    outcome = tfrl("train", reward_function="mine:lazy", exp_name="lazy", **flags)
    outcome.refused("one number per summary")


def test_sigterm_gets_past_a_hanging_reward_and_saves(tfrl, model, eager):
    flags = {"log_root": model.parent, "rl_training": True, "max_iter": 200}
    outcome = tfrl("train", reward_function="mine:hanging", **flags)
    outcome.refused("mine:hanging was still running", "Step 152 is saved", status=1)
    assert "was not interrupted" not in sys.modules["mine"].seen
    assert CheckpointManager(model / "train").steps()[-1] == 152
