"""A run never passes off an old result as a new one, or training rows as a test."""

import dataclasses
import shutil
import tarfile
from pathlib import Path

import pytest

from tests.support import TINY, read_jsonl, serving, toy_pairs, write_jsonl
from tfrl.summarizer.run import SummarizerRun
from tfrl.training.checkpoints import CheckpointManager

RELEASED = Path(__file__).parents[1] / "compatibility" / "formats-1.tar.xz"

pytestmark = pytest.mark.usefixtures("eager")


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The flags of an actor-critic run that the first release stored, beside its dataset."""
    with tarfile.open(RELEASED) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return {"log_root": ".", "exp_name": "summarizer"}


@pytest.mark.parametrize("change", [{"lr": 0.5}, {"seed": 7}, {"max_iter": 20}, {"beam_size": 9}])
def test_a_finished_run_refuses_a_flag_that_no_step_would_use(tfrl, model, change):
    before, (name,) = (model / "settings.json").read_text(), change
    tfrl("train", log_root=model.parent, **change).refused(f"--{name}=", "--max_iter above 150")
    assert (model / "settings.json").read_text() == before


def test_a_finished_run_takes_its_own_flags_and_data_or_more_steps(tfrl, tmp_path, model, data):
    moved = shutil.copytree(data, tmp_path / "moved")
    assert tfrl("train", log_root=tmp_path, data_path=moved, **TINY).json["step"] == 150
    fewer = write_jsonl(tmp_path / "fewer.jsonl", read_jsonl(data / "train.jsonl")[1:])
    outcome = tfrl("train", "--keep_vocabulary", log_root=tmp_path, data_path=fewer)
    outcome.refused("is finished", "--data_path")
    assert tfrl("train", log_root=tmp_path, lr=0.001, max_iter=151).json["step"] == 151
    assert SummarizerRun(model).config.optimization.lr == 0.001


def test_a_resume_refuses_another_starting_model(tfrl, tmp_path, model, data):
    other = shutil.copytree(model, tmp_path / "other")
    flags = {"log_root": tmp_path, "exp_name": "tuned", "data_path": data}
    flags |= {"config": "small_finetune"}
    assert tfrl("train", init_from=model, max_iter=1, **flags).status == 0
    tfrl("train", init_from=other, max_iter=2, **flags).refused(f"with --init_from={model}")
    assert tfrl("train", init_from=f"{model}/", max_iter=2, **flags).json["step"] == 2
    tfrl("train", log_root=tmp_path, init_from=other, max_iter=151).refused("without --init_from")


def test_a_released_run_resumes_with_the_init_from_that_it_did_not_record(tfrl, released):
    outcome = tfrl("train", "--noac_training", init_from="some/run", max_iter=153, **released)
    assert outcome.json["step"] == 153


def test_a_resume_that_the_critic_refuses_changes_no_setting(tfrl, released):
    files = [Path("summarizer", name) for name in ("settings.json", "config.txt")]
    before = [file.read_text() for file in files]
    tfrl("train", candidates=8, max_iter=153, **released).refused("candidates")
    assert [file.read_text() for file in files] == before


def test_train_leaves_a_rule_learners_folder_alone(tfrl, released):
    before = Path("rules/settings.json").read_text()
    outcome = tfrl("train", log_root=".", exp_name="rules", data_path="dataset", max_iter=1, **TINY)
    outcome.refused("rule run", "--exp_name")
    assert Path("rules/settings.json").read_text() == before


def test_eval_scores_an_actor_critic_run_with_longer_summaries(tfrl, released):
    scored = tfrl("eval", "--once", max_dec_steps=30, **released).json
    assert scored["rougeL"] > 90
    assert "mean_q" in scored


def test_a_suggested_command_names_its_run(tfrl, released):
    manager = CheckpointManager(Path("summarizer/train"))
    manager.save(dataclasses.replace(manager.latest(), step=153))
    outcome = tfrl("summarize", stdin="We saw Zork buy eggs.", **released)
    assert "`tfrl eval --once --log_root=. --exp_name=summarizer`" in outcome.err


def test_training_rows_are_never_scored_as_a_test(tfrl, tmp_path, data, model):
    rows = list(toy_pairs(12, seed=4))
    corpus = write_jsonl(tmp_path / "test.jsonl", rows[:8])
    flags = {"log_root": tmp_path, "exp_name": "tuned", "config": "small_finetune"}
    tuned = tfrl("train", init_from=model, data_path=corpus, max_iter=1, **flags).json["run_dir"]
    tfrl("decode", model=tuned).refused("was trained on all 8", "--split=train")
    assert "8 train examples" in tfrl("decode", model=tuned, split="train").out

    # It knows them in another file and letter case, and knows those of the run that it began from.
    corpus.unlink()
    tfrl("compare", f"--runs=A:{tuned}").refused("gives no test split")
    shouted = [row | {"article": row["article"].upper()} for row in rows[:8]]
    mixed = [*shouted, *read_jsonl(data / "train.jsonl")[:3], *rows[8:]]
    outcome = tfrl("decode", model=tuned, data_path=write_jsonl(tmp_path / "mixed.jsonl", mixed))
    assert "trained on 11 of the 15" in outcome.err
    scored = read_jsonl(Path(outcome.json["output_dir"], "reference.jsonl"))
    assert [row["text"] for row in scored] == [row["abstract"] for row in rows[8:]]
    assert tfrl("compare", f"--runs=A:{tuned}").json["groups"]["A"]["examples"] == 4


def test_a_released_run_is_not_tested_on_training_rows_either(tfrl, tmp_path, released):
    copy = shutil.copy("dataset/train.jsonl", "held_out.jsonl")
    tfrl("decode", data_path=copy, **released).refused("was trained on all")
    assert tfrl("decode", **released).json["rougeL"] > 90
    corpus = write_jsonl(tmp_path / "toy.jsonl", toy_pairs(120))
    assert tfrl("prepare", input=corpus, output_dir="dataset", seed=1).status == 0
    tfrl("decode", **released).refused("has changed since")
    tfrl("compare", "--runs=A:summarizer").refused("has changed since")
    flags = {"data_path": "dataset", "log_root": ".", "exp_name": "tuned"}
    assert tfrl("train", "--noeval", init_from="summarizer", max_iter=1, **flags).status == 0
    tfrl("decode", **flags).refused("has changed since")


def test_decodings_keep_apart_and_reports_take_the_runs_own(tfrl, tmp_path, model):
    wrong = [row | {"abstract": "unrelated"} for row in toy_pairs(4, seed=2)]
    variants = [
        {"data_path": write_jsonl(tmp_path / "wrong.jsonl", wrong)},
        {},
        {"length_penalty": 10},
        {"avoid_trigrams": False},
        {"min_dec_steps": 4},
    ]
    results = [tfrl("decode", model=model, **flags).json for flags in variants]
    assert len({result["output_dir"] for result in results}) == len(variants)
    assert tfrl("decode", model=model, **variants[2]).json["output_dir"] == results[2]["output_dir"]
    assert results[0]["rougeL"] == 0 < results[4]["rougeL"] < results[1]["rougeL"]

    own = results[1]["rougeL"]
    assert tfrl("compare", f"--runs=A:{model}").json["groups"]["A"]["rougeL"] == pytest.approx(own)
    assert f"{own:.2f}" in Path(tfrl("report", model=model).json["output"]).read_text()

    # After more training, the old summaries are no longer the run's.
    assert tfrl("train", log_root=tmp_path, max_iter=151).status == 0
    assert "-ckpt-151." in tfrl("compare", f"--runs=A:{model}").err


def test_decode_counts_what_it_truncated(tfrl, tmp_path, model):
    rows = list(toy_pairs(3, seed=2))
    rows[1]["article"] += " And so on and on."
    flags = {"model": model, "data_path": write_jsonl(tmp_path / "rows.jsonl", rows)}
    outcome = tfrl("decode", **flags)
    assert (outcome.json["truncated_articles"], outcome.json["truncated_summaries"]) == (1, 0)
    assert "1 of 3 articles were truncated to their first 12 tokens" in outcome.out
    assert tfrl("decode", max_dec_steps=2, beam_size=1, **flags).json["truncated_summaries"] == 3


def test_a_report_with_a_critics_address_scores_the_plain_search(tfrl, tmp_path, released):
    Path("summarizer").rename("run")
    with serving(tmp_path) as (_, address):
        page = tfrl("report", model="run", critic_address=address, examples=1).json["output"]
    assert "<th>Q</th>" in Path(page).read_text()
    (folder,) = Path("run").glob("decode_*")
    assert "guided" not in folder.name
