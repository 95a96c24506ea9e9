"""Tuning for several rewards in TRL's form, on prompts alone, and choosing among outputs."""

import asyncio
import csv
import functools
import json
import re
import shutil
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import tfrl as package
from tests import support
from tests.support import TINY, logged, read_jsonl, toy_pairs, write_jsonl
from tfrl.errors import Error, InputError
from tfrl.summarizer.config import RewardConfig
from tfrl.summarizer.reward_functions import Completion, Context, RewardFunction, TrainerState
from tfrl.summarizer.run import SummarizerRun
from tfrl.text.examples import Example
from tfrl.text.vocabulary import STOP
from tfrl.training.checkpoints import Checkpoint

MODULE = """
import asyncio

calls = []

def brief(completions, Limit, **kwargs):
    calls.append(kwargs | {"completions": completions, "Limit": Limit})
    kwargs["log_metric"]("rows", len(completions))
    return [1000.0 - 100 * abs(len(text.split()) - most) for text, most in zip(completions, Limit)]

async def boats(prompts, completions, **kwargs):
    await asyncio.sleep(0)
    return [len(c) if "boats" in p else None for p, c in zip(prompts, completions)]

def longest(articles, summaries, references):
    return [len(summary) for summary in summaries]
"""
BOTH = "--reward_function=own:brief", "--reward_function=own:boats", "--reward_weights=1,0.5"


@pytest.fixture(autouse=True)
def module(tmp_path, monkeypatch, eager):
    (tmp_path / "own.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("own", None)


@pytest.fixture
def prompts(tfrl, tmp_path):
    rows = [{"prompt": row["article"], "Limit": 1} for row in toy_pairs(120, seed=1)]
    outcome = tfrl("prepare", input=write_jsonl(tmp_path / "raw.jsonl", rows), output_dir="prompts")
    assert (outcome.json["other_columns"], outcome.json["lead"]) == (["Limit"], {})
    return tmp_path / "prompts"


def test_prompts_alone_train_evaluate_decode_and_report_by_two_rewards(tfrl, model, prompts):
    flags = {"data_path": prompts, "init_from": model, "exp_name": "rl", "eval": False}
    tfrl("train", **flags).refused("no reference summaries", "--abstract_field")
    tfrl("train", rl_training=True, **flags).refused("rouge_l/f_score needs them")
    tfrl("train", *BOTH, group_baseline="grpo", k=1, **flags).refused("--k must be 2 or more")
    flags |= {"group_baseline": "grpo", "max_iter": 10, "batch_size": 4, "lr": 0.02}
    assert tfrl("train", *BOTH, **flags).json["loss"] is None

    run, rows, calls = Path("runs/rl"), logged(Path("runs/rl")), sys.modules["own"].calls
    assert [call["trainer_state"].global_step for call in calls] == list(range(10))
    first, articles = calls[0], {row["article"] for row in read_jsonl(prompts / "train.jsonl")}
    assert first["prompts"] == [x for x in first["prompts"][::8] for _ in range(8)]
    assert set(first["prompts"]) <= articles
    assert first["Limit"] == [1] * 32
    lengths = np.array([len(text.split()) for text in first["completions"]])
    assert [len(ids) - 1 for ids in first["completion_ids"]] == lengths.tolist()
    brief = 1000 - 100 * abs(lengths - 1)
    boats = [
        len(c) * ("boats" in p) for p, c in zip(first["prompts"], first["completions"], strict=True)
    ]
    assert rows[0]["reward/brief"] == pytest.approx(brief.mean())
    assert rows[0]["reward"] == pytest.approx(np.mean(brief + 0.5 * np.array(boats)))
    assert (rows[0]["user/rows"], rows[0]["reward_calls"]) == (32, 32)
    assert {"entropy", "equal_reward_share", "reward_seconds/boats"} <= rows[0].keys()
    assert "loss" not in rows[0]
    assert abs(rows[0]["kl"]) < 1e-4
    table = read_jsonl(run / "train" / "samples.jsonl")
    assert [row["summary"] for row in table if row["step"] == 1] == first["completions"][:16]
    assert [row["reward/brief"] for row in table[:16]] == brief[:16].tolist()

    tfrl("eval", "--once", exp_name="rl").refused("Give --reward_function")
    scored = tfrl("eval", "--once", *BOTH, exp_name="rl").json
    assert {"reward", "reward/brief", "kl", "kl_excess"} <= scored.keys()
    assert not {"loss", "rougeL"} & scored.keys()
    decoded = tfrl("decode", *BOTH[:2], model=run).json  # The weights are the run's.
    assert {ids[-1] for ids in calls[-1]["completion_ids"] if len(ids) < 5} == {STOP}
    texts = [row["text"] for row in read_jsonl(Path(decoded["output_dir"], "decoded.jsonl"))]
    expected = np.mean([1000 - 100 * abs(len(text.split()) - 1) for text in texts])
    assert (decoded["reward/brief"], "rougeL" in decoded) == (pytest.approx(expected), False)
    page = Path(tfrl("report", *BOTH, model=run).json["output"]).read_text()
    comparison = re.search(r'id="before-and-after".*?</table>', page, re.S)[0]
    before, after = (re.findall("<td>(.*?)</td>", row) for row in comparison.split("<tr>")[2:])
    assert (float(before[1]), float(after[1])) == (800, pytest.approx(expected, rel=1e-3))
    assert "ROUGE" not in page


def length(completions, scale=1, **kwargs):
    return [scale * len(text) for text in completions]


@pytest.fixture
def unsure(data):
    """A run whose samples still vary, so that RL moves it."""
    return package.train(data, exp_name="unsure", max_iter=1, **TINY).run_dir


def test_a_resume_restores_the_start_the_controller_and_the_scale(unsure, data):
    flags = {"init_from": unsure, "eval": False, "batch_size": 4, "lr": 0.03}
    flags |= {"group_baseline": "rloo", "k": 3, "max_iter": 5, "checkpoint_steps": 2}
    flags |= {"kl_target": 1e-4, "kl_ramp": True, "dropout": 0, "word_dropout": 0}
    whole = package.train(data, exp_name="whole", reward_function=length, **flags).run_dir
    killed = shutil.copytree(whole, "runs/killed")
    for file in Path(killed).glob("train/model.ckpt-[45].*"):
        file.unlink()
    package.train(data, exp_name="killed", reward_function=length, **flags)
    larger = functools.partial(length, scale=2.0**30)
    scaled = package.train(data, exp_name="scaled", reward_function=larger, **flags).run_dir

    weights = [[row["kl_weight"] for row in logged(Path(x))] for x in (whole, killed, scaled)]
    assert weights[0] == weights[1] == weights[2]
    assert max(weights[0]) > 5 * weights[0][0]
    first, second = (SummarizerRun(Path(x)).checkpoints.latest().arrays for x in (whole, killed))
    np.testing.assert_equal(first, second)
    assert read_jsonl(whole / "train/samples.jsonl") == read_jsonl(
        Path(killed, "train/samples.jsonl")
    )
    start = SummarizerRun(whole).start().arrays
    np.testing.assert_equal(start, SummarizerRun(unsure).choose().checkpoint.arrays)

    shutil.rmtree(whole / "train" / "start")
    with pytest.raises(InputError, match="--kl_weight=0"):
        package.train(data, exp_name="whole", reward_function=length, max_iter=6)


KILLER = """
import os

def length(completions, trainer_state, **kwargs):
    if trainer_state.global_step == 5 and os.path.exists("kill"):
        os.remove("kill")
        os.kill(os.getpid(), 9)
    return [len(text) for text in completions]
"""


@pytest.mark.long
def test_a_killed_run_ends_as_an_undisturbed_one_does(unsure, data, tmp_path):
    Path("killer.py").write_text(KILLER)
    flags = {"data_path": data, "init_from": unsure, "eval": False, "batch_size": 4, "lr": 0.03}
    flags |= {"group_baseline": "grpo", "k": 3, "max_iter": 8, "checkpoint_steps": 4}
    flags |= {"reward_function": "killer:length", "kl_target": 0.01, "kl_ramp": True}
    assert support.run(tmp_path, "train", exp_name="whole", **flags).json
    Path("kill").touch()
    assert support.run(tmp_path, "train", exp_name="killed", **flags).status == -signal.SIGKILL
    assert support.run(tmp_path, "train", exp_name="killed", **flags).json

    runs = Path("runs/whole"), Path("runs/killed")
    whole, killed = ([row["kl_weight"] for row in logged(x)] for x in runs)
    assert whole == killed and len(set(whole)) > 2
    np.testing.assert_equal(*(SummarizerRun(x).checkpoints.latest().arrays for x in runs))


def test_the_best_checkpoint_keeps_its_rouge_while_the_last_has_more_reward(tfrl, data, model):
    """The last checkpoint is an untrained model's, which the reward prefers."""
    Path("wrong.py").write_text("def f(a, s, r): return [x != y for x, y in zip(s, r)]")
    flags = {"reward_function": "wrong:f", "exp_name": "rl"}
    tuning = {"init_from": model, "rl_training": True, "eval": False, "checkpoint_steps": 1}
    tuning |= {"lr": 1e-6, "max_rouge_drop": 1.5, "kl_target": 0}
    assert tfrl("train", data_path=data, max_iter=2, **tuning, **flags).json
    checkpoints = SummarizerRun(Path("runs/rl")).checkpoints
    last = checkpoints.latest()
    checkpoints.write(Checkpoint(2, {k: 0 * x for k, x in last.arrays.items()}, last.metadata))

    outcome = tfrl("eval", "--once", "--reward_based_eval", **flags)
    first, second = logged(Path("runs/rl/eval"))
    assert second["reward"] > first["reward"] and outcome.json["best_step"] == 1
    assert (first["rouge_drop"], first["rouge_drop_excess"]) == (0, 0)
    assert second["rouge_drop_excess"] == pytest.approx(first["rougeL"] - second["rougeL"] - 1.5)
    assert "Step 2 is beyond --max_rouge_drop" in outcome.err
    assert tfrl("train", max_iter=3, eval=False, **flags).json
    assert SummarizerRun(Path("runs/rl")).choose().checkpoint.step == 1
    unlimited = tfrl("eval", "--once", "--rerank", "--reward_based_eval", max_rouge_drop=0, **flags)
    assert unlimited.json["best_step"] > 1


def test_there_is_no_penalty_for_random_weights_or_for_a_run_that_had_none(tfrl, data, model):
    own = {"reward_function": "own:longest", "rl_training": True}
    assert tfrl("train", data_path=data, max_iter=1, **own, **TINY).json
    assert "kl" not in logged(Path("runs/default"))[-1]
    assert tfrl("train", log_root=model.parent, max_iter=151, kl_weight=0, **own).json
    assert tfrl("train", log_root=model.parent, max_iter=152, **own).json
    assert "kl" not in logged(model)[-1]


def test_the_critic_learns_advantages_of_any_scale(unsure, data):
    flags = {"init_from": unsure, "eval": False, "batch_size": 4, "max_iter": 2, "lr": 0.03}
    flags |= {"ac_training": True, "group_baseline": "rloo", "k": 2, "critic_warmup_batches": 1}
    huge = functools.partial(length, scale=1e9)  # The server refuses rewards beyond a million.
    run = package.train(data, reward_function=huge, dqn_layers="4", **flags).run_dir
    first, second = logged(run)
    assert first["reward"] > 1e9 and abs(first["mean_q"]) < 1
    assert abs(first["kl"]) < 1e-5 < second["kl"]


def test_a_closure_is_also_the_eval_jobs_reward(finished_run):
    threads, lock = set(), threading.Lock()  # A lock cannot be pickled.

    def reward(completions, **kwargs):
        with lock:
            threads.add(threading.current_thread())
        return length(completions)

    articles = [row["article"] for row in toy_pairs(60, seed=2)]
    flags = {"init_from": finished_run[0], "max_iter": 2, "batch_size": 4, "rl_training": True}
    run = package.train(articles, reward_function=[reward, length], reward_weights=[1, -2], **flags)
    (scores,) = logged(run.run_dir / "eval")
    assert scores["reward"] == pytest.approx(-scores["reward/length"])
    assert threads == {threading.current_thread()}


def test_a_missing_column_is_named_before_training(tfrl, data, model):
    outcome = tfrl("train", *BOTH, data_path=data, init_from=model, rl_training=True)
    outcome.refused("own:brief takes `Limit`", "no such column")
    assert not Path("runs/default/settings.json").exists()


def called(function, **cells):
    example = Example("7", "Article", "Reference", other_cells=json.dumps(cells))
    return RewardFunction("f", function)(
        [Completion(example, "Text", [9, 3])], Context(TrainerState())
    )


def test_the_form_of_the_call_follows_the_signature():
    assert called(lambda a, s, r, **_: [(a, s, r) == (["Article"], ["Text"], ["Reference"])]) == 1
    assert (
        called(lambda completions, topic: [(completions, topic) == (["Text"], [2])], topic=2) == 1
    )
    assert called(lambda prompts, completions, x, **_: [prompts == ["Article"]], x=2) == 1
    assert called(lambda completions, x, y: [completions == ["Text"]], x=1, y=2) == 1
    assert called(lambda articles, summaries, references=None, **_: [summaries == ["Text"]]) == 1
    assert called(lambda prompts, completions, references=0: [references == ["Reference"]]) == 1
    assert called(lambda **kwargs: [kwargs["abstract"] == ["Reference"]]) == 1
    chat = [{"role": "user", "content": "Article"}]
    reply = [{"role": "assistant", "content": "Text"}]
    assert (
        called(lambda **x: [(x["prompts"], x["completions"]) == ([chat], [reply])], prompt=chat)
        == 1
    )
    assert np.isnan(called(lambda **_: [None]))
    with pytest.raises(Error, match="gave high"):
        called(lambda **_: ["high"])


def test_a_third_argument_that_names_a_column_gets_that_column():
    example = Example("7", "Article", "Reference", other_cells=json.dumps({"answer": "42"}))
    function = RewardFunction("f", lambda prompts, completions, answer: [answer == ["42"]])
    function.check_columns({"answer"}, example)
    assert function([Completion(example, "Text", [9, 3])], Context(TrainerState())) == 1


def test_an_async_reward_runs_within_a_notebooks_loop():
    async def reward(**kwargs):
        return [2]

    async def cell():
        return called(reward)

    assert asyncio.run(cell()) == 2


@pytest.mark.parametrize("weights", ["1", "1,2,3", "1,x", "1,nan", "0,0"])
def test_wrong_weights_are_refused(weights):
    with pytest.raises(InputError, match="one number for each reward"):
        RewardConfig("a:b,bleu", weights)


def test_several_outputs_are_listed_and_a_reward_ranks_them(tfrl, model, data, tmp_path):
    articles = write_jsonl(tmp_path / "new.jsonl", toy_pairs(3, seed=3))
    best = tfrl("summarize", articles, model=model).json["summaries"]
    searched = tfrl("summarize", articles, model=model, num_outputs=3)
    texts = [[x["summary"] for x in outputs] for outputs in searched.json["outputs"]]
    assert [each[0] for each in texts] == best
    assert searched.out.splitlines()[:-1] == [text for each in texts for text in each]

    flags = {"model": model, "num_outputs": 5, "temperature": 3, "top_p": 0.99}
    drawn = tfrl("summarize", articles, **flags).json["outputs"]
    assert drawn != tfrl("summarize", articles, seed=1, **flags).json["outputs"]
    expected = [sorted((x["summary"] for x in each), key=len, reverse=True) for each in drawn]
    assert tfrl("summarize", articles, reward_function="own:longest", output="o.csv", **flags).json
    rows = list(csv.DictReader(Path("o.csv").read_text().splitlines()))
    assert [(row["rank"], float(row["reward"])) for row in rows] == [
        (str(rank), len(text)) for each in expected for rank, text in enumerate(each, 1)
    ]
    tfrl("decode", reward_function="bleu", **flags).refused("cannot choose")
    result = tfrl("decode", reward_function="own:longest", **flags).json
    outputs = read_jsonl(Path(result["output_dir"], "outputs.jsonl"))
    longest = np.reshape([len(row["summary"]) for row in outputs], (-1, 5)).max(1)
    assert result["reward"] == pytest.approx(longest.mean())

    summarizer = package.Summarizer(model, num_outputs=3, reward_function=length)
    ranked = summarizer.outputs([row["article"] for row in read_jsonl(articles)])
    assert [[x.summary for x in each] for each in ranked] == [
        sorted(each, key=len, reverse=True) for each in texts
    ]
