"""What earlier versions stored must open, and what they offered must stay."""

import contextlib
import json
import signal
import sys
import tarfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.applications.tiny import LENGTH
from tests.compatibility import surface
from tests.compatibility.store import ARTICLE, KERAS_MODELS
from tests.critic.serving import served
from tests.support import logged, serving
from tests.test_model_conformance import assert_same, with_random_weights
from tfrl import Policy, Rules
from tfrl.critic.local_server import remote_critic
from tfrl.files.documents import Format
from tfrl.files.writing import ResumableOutput
from tfrl.summarizer.inference import SummaryResult
from tfrl.summarizer.run import SummarizerRun
from tfrl.text.config import DataOptions
from tfrl.training import checkpoints


def unpacked(*kinds):
    folder = Path(__file__).parent
    archives = [path for kind in kinds for path in sorted(folder.glob(f"{kind}-*.tar.xz"))]
    assert len(archives) >= len(kinds)

    @pytest.fixture(params=archives, ids=lambda path: path.name)
    def unpack(request, tmp_path):
        with tarfile.open(request.param) as archive:
            archive.extractall(tmp_path, filter="data")
        with contextlib.chdir(tmp_path):
            yield tmp_path

    return unpack


stored, agent_runs, applications = map(unpacked, ("formats", "solo", "applications"))
journals = unpacked("journals")

default_run, pretrained_run = unpacked("defaults"), unpacked("pretrained", "frozen-encoder")
rewards_run, guarded_run = unpacked("rewards"), unpacked("guarded")
keras_models, policies = unpacked("keras-models"), unpacked("policies")
normalized_agent, labelling = unpacked("normalized-agent"), unpacked("labelling")


def test_nothing_public_is_removed_and_all_of_it_is_listed():
    listed, present = set(surface.FILE.read_text().splitlines()), surface.surface()
    assert not listed - present, "Programs may rely on these."
    assert not present - listed, "Run `python -m tests.compatibility.surface`."


def test_a_stored_run_and_dataset_summarize_evaluate_and_resume(tfrl, stored, eager):
    place = {"log_root": ".", "exp_name": "summarizer"}
    outcome = tfrl("summarize", stdin=ARTICLE, **place)
    assert outcome.json["summaries"] == ["Zork has eggs"]
    assert "bestmodel-152" in outcome.err
    assert tfrl("eval", "--once", **place).json["best_step"] == 152
    outcome = tfrl("train", "--noac_training", max_iter=153, **place)
    assert outcome.json["loss"] < 0.2
    assert "Resuming from step 152" in outcome.err
    assert "tokenized again" not in outcome.err


def test_a_stored_default_run_knows_its_articles_and_its_decoding(tfrl, default_run, eager):
    (folder,) = Path("default_run").glob("decode_*")
    place = {"log_root": ".", "exp_name": "default_run"}
    assert tfrl("decode", **place).json["output_dir"] == str(folder)
    assert tfrl("train", data_path="pairs", **place).json["step"] == 200
    seen = Path("pairs/train.jsonl").rename("held_out.jsonl")
    tfrl("decode", data_path=seen, **place).refused("was trained on all 120")


def test_a_stored_pretrained_run_and_its_export_write_what_they_did(tfrl, pretrained_run, eager):
    written = json.loads(Path("written.json").read_text())
    for model in ("tuned", "export/1"):
        result = tfrl("summarize", "article.txt", model=model).json
        assert result["summaries"] == written["summaries"]
        assert result["scores"] == pytest.approx(written["scores"], abs=1e-4)
    assert "Resuming from step 20" in tfrl("train", log_root=".", exp_name="tuned", max_iter=21).err


def test_stored_prompts_and_a_run_with_a_penalty_resume(tfrl, rewards_run, eager, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    flags = {"log_root": ".", "exp_name": "tuned", "reward_function": "stored_reward:brief"}
    assert tfrl("train", max_iter=4, **flags).json["loss"] is None
    *_, before, after = logged(Path("tuned"))
    assert after["kl"] != 0
    assert after["kl_weight"] == pytest.approx(before["kl_weight"] * np.exp(-0.02), rel=0.01)


def test_a_stored_guarded_run_keeps_its_columns_and_its_best_checkpoint(guarded_run):
    run = SummarizerRun(Path("tuned"))
    assert run.choose().checkpoint.step == 5  # All have one reward, so the earliest is the best.
    assert run.ranked().state.scores[5]["rouge_drop_excess"] == 0
    assert run.config.objective.safety.kl_ramp
    assert all("has" in x.abstract for x in run.dataset(DataOptions()).examples("valid"))


def test_stored_keras_models_give_the_outputs_that_they_gave(keras_models):
    for name in KERAS_MODELS:
        _, arguments = with_random_weights(name)
        outputs = keras.saving.load_model(f"{name}.keras")(*arguments)
        assert_same(outputs, list(np.load(f"{name}.npz").values()), 1e-4)


def test_a_stored_critic_serves_what_it_had_learnt(tfrl, stored, eager):
    (stored / "summarizer").rename(stored / "run")
    with serving(stored) as (server, _):
        question = {"article": ARTICLE, "prefix": "Zork has", "reference": "Zork has eggs"}
        best = tfrl("critic-query", model="run", **question).json["actions"][0]
        status = server.finish(signal.SIGTERM).json
    assert (best["token"], best["q"]) == ("eggs", pytest.approx(0.2, abs=0.1))
    assert (status["updates"], status["episodes"], status["replay_size"]) == (8, 64, 16)


def test_a_critic_that_was_stored_without_an_id_gets_a_lasting_one(tfrl, stored):
    def status(run, **flags):
        with served(stored / run, **flags) as address:
            return tfrl("critic-status", critic_address=address).json

    frozen = status("frozen", frozen_from="summarizer")
    assert not (stored / "summarizer" / "dqn" / "identity.json").exists()
    with served(stored / "other") as address:
        question = {"model": "summarizer", "article": ARTICLE, "critic_address": address}
        tfrl("critic-query", **question).refused("another critic", frozen["critic_id"])
    first = status("summarizer")
    (stored / "summarizer").rename(stored / "renamed")
    assert frozen["critic_id"] == first["critic_id"] == status("renamed")["critic_id"]


def test_stored_journals_and_ids_are_read(tfrl, journals):
    identity, pairing = journals / "run" / "dqn" / "identity.json", remote_critic(Path("trainer"))
    place = {"folder": str(identity.parent)}  # As if it were restored to where it was made.
    identity.write_text(json.dumps(json.loads(identity.read_text()) | place))
    with served(journals / "run") as address:
        status = tfrl("critic-status", critic_address=address).json
    assert (status["episodes"], status["critic_id"]) == (12, pairing.critic_id)
    saved = ResumableOutput(Path("out.csv")).saved("digest", SummaryResult)
    assert saved == [SummaryResult("Zork has eggs", -0.5, True, False)]


def test_a_stored_export_loads(stored):
    serve = tf.saved_model.load("export/1").signatures["serving_default"]
    assert serve(tf.constant([ARTICLE]))["summaries"].numpy().tolist() == [b"Zork has eggs"]


def test_a_stored_rule_run_answers_and_resumes(tfrl, stored):
    answers = tfrl("ask", model="rules", relation="lives in", head="p0").json["answers"]
    for found, then in zip(answers, json.loads(Path("answers.json").read_text()), strict=True):
        assert found["entity"] == then["entity"]
        assert found["confidence"] == pytest.approx(then["confidence"])
    for name in ("rules/rules.csv", "rules/rules.anyburl"):
        assert Rules("rules", rules=name).ask("lives in", head="p0")[0].entity == "town0"
    outcome = tfrl("neural-lp", log_root=".", exp_name="rules", max_epoch=3)
    assert outcome.json["epochs"] == 3
    assert "Resuming after epoch 2" in outcome.err


@pytest.mark.parametrize("command", ["dqn", "ppo", "impala", "language-model"])
def test_a_stored_agent_or_language_model_scores_as_it_did_and_resumes(
    tfrl, agent_runs, eager, command
):
    then = json.loads(Path(command, "result.json").read_text())["figures"]
    place, is_agent = {"log_root": ".", "exp_name": command}, "return" in then
    place |= {"eval_episodes": 3} if is_agent else {}
    key = "return" if is_agent else "perplexity"
    assert tfrl(command, **place).json[key] == pytest.approx(then[key], rel=1e-3)
    outcome = tfrl(command, **place, **{"steps" if is_agent else "num_iters": then["step"] + 1})
    assert outcome.json["step"] > then["step"]
    assert f"Resuming from step {then['step']}" in outcome.err


@pytest.mark.parametrize(
    "command",
    ["active-learning", pytest.param("text-games", marks=pytest.mark.long), "recursive-learner"],
)
def test_a_stored_application_scores_as_it_did_and_resumes(tfrl, applications, eager, command):
    then = json.loads(Path(command, "result.json").read_text())["figures"]
    assert tfrl(command, log_root=".").status == 0
    assert json.loads(Path(command, "result.json").read_text())["figures"] == pytest.approx(then)
    outcome = tfrl(command, log_root=".", **{LENGTH[command]: then["step"] + 1})
    assert outcome.json["step"] > then["step"]
    assert f"Resuming from step {then['step']}" in outcome.err


@pytest.mark.parametrize("command", ["active-learning", "recursive-learner"])
def test_a_stored_policy_scores_as_it_did(tfrl, policies, eager, command):
    then = json.loads(Path(command, "result.json").read_text())["figures"]
    assert tfrl(command, log_root=".").status == 0
    assert json.loads(Path(command, "result.json").read_text())["figures"] == pytest.approx(then)


def test_a_stored_normalizing_agent_and_its_export_act_as_they_did(tfrl, normalized_agent):
    policy = Policy("ppo")
    assert (
        tfrl("ppo", mode="eval", log_root=".", exp_name="ppo").json["return"]
        == policy.result["return"]
    )
    hands = tuple(np.mgrid[4:22, 1:11, :2].reshape(3, -1))
    serve = tf.saved_model.load("export/1").signatures["serving_default"]
    actions = serve(**{f"observations_{n}": x for n, x in enumerate(hands)})["actions"].numpy()
    assert (actions == policy.act(hands)).all() and 0 < actions.mean() < 1


def test_a_stored_round_of_labelling_tags_and_goes_on(tfrl, labelling):
    Path("new.txt").write_text("the\ncafé\nate\n12\n")
    tagged = tfrl("active-learning", mode="tag", input="new.txt", log_root=".").json
    assert tagged["labels"] == [["DET", "NOUN", "VERB", "NUM"]]
    Path("more.txt").write_text("a DET\nyak NOUN\n")
    curve = tfrl("active-learning", mode="select", labelled="[dm]*.txt", log_root=".").json["curve"]
    assert [point["sequences"] for point in curve] == [20, 21]


def test_a_stored_champion_replays_as_it_did(tfrl, applications):
    then = tfrl("evolve", log_root=".", processes=1).json["returns"]
    replayed = tfrl("evolve", log_root=".", mode="replay").json["champions"]
    assert {one["task"]: one["return"] for one in replayed} == then


@pytest.mark.parametrize(
    ("file", "key", "command"),
    [
        ("dataset/dataset.json", "version", "train --data_path=dataset"),
        ("dataset/dataset.json", "version", "prepare --input=dataset --output_dir=dataset"),
        ("summarizer/settings.json", "version", "summarize --model=summarizer"),
        ("summarizer/settings.json", "tokenizer", "summarize --model=summarizer"),
        ("summarizer/eval/state.json", "version", "summarize --model=summarizer"),
        (
            "summarizer/dqn/settings.json",
            "version",
            "critic-server --log_root=. --exp_name=summarizer --port=0",
        ),
        (
            "export/1/assets.extra/tfrl.json",
            "version",
            "export --model=summarizer --output_dir=export",
        ),
        ("rules/settings.json", "version", "neural-lp --log_root=. --exp_name=rules"),
    ],
)
def test_a_newer_document_is_refused_by_name(tfrl, stored, file, key, command):
    content = json.loads(Path(file).read_text())
    Path(file).write_text(newer := json.dumps(content | {key: 99}))
    name = content["format"] if key == "version" else "tokenizer"
    tfrl(*command.split()).refused(file, f"{name} version 99 is newer", "Upgrade")
    assert Path(file).read_text() == newer


@pytest.mark.parametrize(
    ("folder", "command"), [("train", "train"), ("dqn/train", "critic-server --port=0")]
)
def test_a_newer_checkpoint_is_refused_and_not_passed_over(
    tfrl, stored, monkeypatch, folder, command
):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "_FORMAT", Format("tfrl checkpoint", 99, dict))
        checkpoints.CheckpointManager(stored / "summarizer" / folder).write(
            checkpoints.Checkpoint(999, {}, {})
        )
    outcome = tfrl(*command.split(), log_root=".", exp_name="summarizer")
    outcome.refused("ckpt-999", "tfrl checkpoint version 99 is newer")
