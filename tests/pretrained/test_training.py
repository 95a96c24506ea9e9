"""Tiny pretrained models through the commands: training, resuming, the other jobs and export."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

import tfrl as package
from tests.pretrained.tiny import MODELS, batch_of, expected, load
from tests.support import logged, run, serving, toy_pairs, write_jsonl
from tfrl import models
from tfrl.summarizer.run import SummarizerRun

ARTICLES = ["Later again, we saw Zork buy eggs.", "Today, we saw Klmn buy boats."]
SMALL = {"eval": False, "batch_size": 4, "length_buckets": 1, "max_enc_steps": 24}


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """The summary is the article's last word, so a model must read to be right."""
    folder = tmp_path_factory.mktemp("pairs")
    rows = [row | {"abstract": row["abstract"].split()[-1]} for row in toy_pairs(416)]
    for split, part in {"train": rows[:400], "valid": rows[400:408], "test": rows[408:]}.items():
        write_jsonl(folder / f"{split}.jsonl", part)
    return folder


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, pairs):
    """A T5 run with its eval job, which has learnt the task. Do not change it."""
    root = tmp_path_factory.mktemp("tuned")
    flags = {"lr": 0.02, "max_iter": 600, "length_buckets": 1, "batch_size": 16}
    outcome = run(root, "train", log_root=root, data_path=pairs, init_from=MODELS / "t5", **flags)
    assert outcome.json["step"] == 600
    return root / "default"


def weights(folder):
    return SummarizerRun(folder).checkpoints.latest().arrays


def test_t5_learns_and_its_eval_job_keeps_the_best(tfrl, tuned, pairs, tmp_path, eager):
    assert logged(tuned / "eval")[-1]["rougeL"] == 100
    model = shutil.copytree(tuned, tmp_path / "run")
    assert tfrl("decode", model=model).json["rougeL"] == 100
    assert package.Summarizer(model).summarize([*ARTICLES, ""]) == ["eggs", "boats", ""]
    seen = shutil.copy(pairs / "train.jsonl", tmp_path / "held_out.jsonl")
    tfrl("decode", model=model, data_path=seen).refused("was trained on all 400")


def test_actor_critic_runs_over_grpc_and_its_critic_is_queried(tfrl, tuned, pairs, tmp_path, eager):
    place = {"log_root": tmp_path, "exp_name": "run"}
    with serving(tmp_path, dqn_layers="4", dqn_batch_size=4):
        flags = SMALL | {"init_from": tuned, "data_path": pairs, "freeze_encoder": True, "k": 2}
        del flags["max_enc_steps"]
        outcome = tfrl(
            "train", "--ac_training", max_iter=2, critic_warmup_batches=4, **flags, **place
        )
        assert outcome.json["critic_updates"] > 0
        assert logged(tmp_path / "run")[-1]["reward"] > 0.5
        actions = tfrl("critic-query", article=ARTICLES[0], top_k=3, **place).json["actions"]
        assert "▁eggs".startswith(actions[0]["token"])
        assert all(np.isfinite(action["q"]) for action in actions)
        assert tfrl("decode", "--guided", critic_weight=0.1, **place).json["rougeL"] == 100
        page = Path(tfrl("report", examples=2, **place).json["output"]).read_text()
    assert "Tuned from" in page
    assert "<th>Q</th>" in page
    assert "p<sub>gen</sub>" not in page


@pytest.mark.parametrize(
    ("variant", "flags"),
    [
        ("bart", {"freeze_encoder": True, "dropout": 0.1}),
        ("smollm", {"lora_rank": 2, "rl_training": True, "k": 2}),
    ],
)
def test_a_resumed_run_ends_bit_for_bit(tfrl, pairs, tmp_path, variant, flags, eager):
    source = shutil.copytree(MODELS / variant, tmp_path / "source")
    flags = SMALL | flags | {"data_path": pairs, "log_root": tmp_path, "init_from": source}
    flags |= {"lr_decay": 0, "lr": 0.01}
    assert tfrl("train", exp_name="whole", max_iter=3, **flags).json["step"] == 3
    assert tfrl("train", exp_name="parts", max_iter=1, **flags).json["step"] == 1
    first = weights(tmp_path / "parts")
    shutil.rmtree(source)
    assert tfrl("train", exp_name="parts", max_iter=3, **flags).json["step"] == 3
    whole, parts = weights(tmp_path / "whole"), weights(tmp_path / "parts")
    assert whole.keys() == parts.keys()
    for name, array in whole.items():
        np.testing.assert_array_equal(parts[name], array, name)
    own = [name for name in whole if name.startswith(("bart/", "llama/"))]
    assert all("/decoder" in name for name in own)
    assert sum(np.any(whole[name] != first[name]) for name in own) > 0.9 * len(own)
    tfrl("train", exp_name="parts", **flags | {"lora_rank": 4}).refused("lora_rank is")


@pytest.mark.long
def test_accumulation_and_two_devices_match_one_step(tfrl, pairs, tmp_path, eager):
    flags = SMALL | {"data_path": pairs, "log_root": tmp_path, "init_from": MODELS / "flan_t5"}
    flags |= {
        "max_iter": 2,
        "lora_rank": 2,
        "freeze_encoder": True,
        "optimizer": "adagrad",
        "lr": 1,
    }
    assert tfrl("train", exp_name="one", **flags).json["step"] == 2
    split = {"strategy": "mirrored", "cpu_devices": 2, "accumulate_steps": 2}
    assert run(tmp_path, "train", exp_name="split", **split, **flags).json["step"] == 2
    one, parts = weights(tmp_path / "one"), weights(tmp_path / "split")
    assert max(np.abs(x).max() for name, x in one.items() if name.endswith("lora_b")) > 0.01
    for name, array in one.items():
        np.testing.assert_allclose(parts[name], array, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("variant", ["flan_t5", "llama3"])
def test_an_export_has_lora_merged_under_the_original_names(tfrl, pairs, tmp_path, variant, eager):
    flags = SMALL | {"data_path": pairs, "log_root": tmp_path, "init_from": MODELS / variant}
    prompt = "we saw {article}:"
    assert tfrl("train", max_iter=1, lora_rank=2, lr=0.1, prompt=prompt, **flags).json
    export = {"log_root": tmp_path, "output_dir": tmp_path / "out", "format": "huggingface"}
    folder = Path(tfrl("export", **export).json["output_dir"])
    original = {}
    for file in (MODELS / variant).glob("*.safetensors"):
        original |= safetensors.numpy.load_file(file)
    exported = safetensors.numpy.load_file(folder / "model.safetensors")
    assert {k: x.shape for k, x in exported.items()} == {k: x.shape for k, x in original.items()}
    assert json.loads((folder / "config.json").read_text())["dtype"] == "float32"

    trained, tokenizer = models.load(tmp_path / "default"), models.load_tokenizer(folder)
    batch = batch_of(tokenizer, expected(variant)[:2]).tensors
    np.testing.assert_allclose(models.load(folder)(batch), trained(batch), atol=1e-4)
    assert np.abs(load(variant, prompt=prompt)[0](batch) - trained(batch)).max() > 0.1
    # A run that starts from this one takes the adapters into its weights.
    flags |= {"init_from": tmp_path / "default", "exp_name": "next", "lora_rank": 0}
    assert tfrl("train", max_iter=1, lr=1e-12, **flags).json
    np.testing.assert_allclose(models.load(tmp_path / "next")(batch), trained(batch), atol=1e-4)
    cause = "the other format" if variant == "flan_t5" else "only a T5"
    tfrl("export", **export | {"format": "savedmodel"}).refused(cause)


def test_t5s_saved_model_takes_raw_strings(tfrl, tuned, tmp_path, eager):
    articles = [*ARTICLES, "", "we saw eggs " * 40]
    with pytest.warns(UserWarning, match="truncated"):
        summaries, scores = package.Summarizer(tuned).summarize(articles, return_scores=True)
    folder = tfrl("export", model=tuned, output_dir=tmp_path).json["output_dir"]
    loaded = tf.saved_model.load(folder)
    served = loaded.signatures["serving_default"](articles=tf.constant(articles))
    assert [text.decode() for text in served["summaries"].numpy()] == summaries
    np.testing.assert_allclose(served["scores"], scores, atol=1e-4)
    assert served["truncated"].numpy().tolist() == [False, False, False, True]
    tfrl("export", model=MODELS / "bart", output_dir=tmp_path).refused("--format=huggingface")


@pytest.mark.parametrize(
    ("variant", "flags", "cause"),
    [
        ("t5", {"hidden_dim": 64}, "Only the pointer-generator can take --hidden_dim"),
        ("t5", {"coverage": True}, "--coverage"),
        ("t5", {"config": "auto"}, "--auto_size"),
        ("t5", {"scheduled_sampling": True, "sampling_probability": 0.1}, "--scheduled_sampling"),
        ("t5", {"vocab_path": "vocab"}, "--vocab_path"),
        ("smollm", {"freeze_encoder": True}, "--lora_rank instead"),
        ("smollm", {"max_enc_steps": 500}, "512 positions"),
        (None, {"lora_rank": 4}, "--lora_rank needs a pretrained model"),
        (None, {"prompt": "{article}"}, "--prompt needs a pretrained model"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused(tfrl, pairs, tmp_path, variant, flags, cause):
    start = {"init_from": MODELS / variant} if variant else {}
    tfrl("train", data_path=pairs, log_root=tmp_path, **start, **flags).refused(cause)
    assert not list(tmp_path.iterdir())


def test_a_small_corpus_gets_the_pretrained_command(tfrl, pairs, tmp_path, eager):
    outcome = tfrl("train", data_path=pairs, log_root=tmp_path, max_iter=1, hidden_dim=4, **SMALL)
    assert f"tfrl train --init_from=hf://google-t5/t5-small --data_path={pairs}" in outcome.err
    export = {"log_root": tmp_path, "output_dir": tmp_path / "out", "format": "huggingface"}
    tfrl("export", **export).refused("has no pointer-generator")
    tfrl("summarize", log_root=tmp_path, prompt="{article}", stdin="A.").refused("--prompt needs")


def test_a_lora_run_keeps_only_adapters_as_its_start_and_rewards_get_its_ids(tmp_path, eager):
    tokenizer, seen = models.load_tokenizer(MODELS / "qwen2").folder.read_tokenizer(), []

    def reward(completions, completion_ids, **kwargs):
        seen.extend(zip(completions, completion_ids, strict=True))
        return [len(text) for text in completions]

    flags = SMALL | {"init_from": MODELS / "qwen2", "log_root": tmp_path, "lora_rank": 2}
    flags |= {"group_baseline": "grpo", "k": 2, "max_iter": 2, "max_dec_steps": 4, "lr": 0.1}
    prompts = [row["article"] for row in toy_pairs(40)]
    run_dir = package.train(prompts, reward_function=reward, accumulate_steps=2, **flags).run_dir
    assert all(text == tokenizer.decode(ids).strip() for text, ids in seen)
    assert all("lora_" in name for name in SummarizerRun(run_dir).start().arrays)
    first, second = logged(run_dir)
    assert abs(first["kl"]) < 1e-4 < abs(second["kl"])
