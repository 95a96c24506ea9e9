"""`run-summarization`, with the originals' command lines."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest

from tests.support import Process, logged, read_jsonl, record, serving, toy_pairs
from tfrl.bin import run_summarization
from tfrl.bin.main import parser_of
from tfrl.summarizer.config import RunConfig
from tfrl.summarizer.run import SummarizerRun
from tfrl.training.checkpoints import CheckpointManager

# All 84, with RLSeq2Seq's defaults.
FLAGS = """mode=train data_path= vocab_path= log_root= exp_name= single_pass=0 hidden_dim=256
emb_dim=128 vocab_size=50000 batch_size=64 max_enc_steps=400 max_dec_steps=100 beam_size=4
min_dec_steps=35 lr=0.15 adagrad_init_acc=0.1 max_grad_norm=2 rand_unif_init_mag=0.02
trunc_norm_init_std=1e-4 pointer_gen=True coverage=False cov_loss_wt=1 convert_to_coverage_model=0
restore_best_model=0 debug=0 enc_hidden_dim=256 dec_hidden_dim=256 max_iter=55000 decode_after=0
decode_from=train example_queue_threads=4 batch_queue_threads=2 bucketing_cache_size=100
embedding=None gpu_num=0 dqn_gpu_num=0 avoid_trigrams=1 intradecoder=0 use_temporal_attention=0
matrix_attention=0 share_decoder_weights=0 rl_training=0 self_critic=1 eta=0 fixed_eta=0 gamma=0.99
use_discounted_rewards=0 use_intermediate_rewards=0 reward_function=rouge_l/f_score
convert_to_reinforce_model=0 scheduled_sampling=0 sampling_probability=0
fixed_sampling_probability=0 hard_argmax=1 greedy_scheduled_sampling=0 E2EBackProp=0 alpha=1 k=1
scheduled_sampling_final_dist=1 decay_function=linear ac_training=0 dqn_layers=512,256,128
dueling_net=1 dqn_replay_buffer_size=100000 dqn_batch_size=100 dqn_sleep_time=2
dqn_target_update=10000 dqn_polyak_averaging=1 calculate_true_q=0 dqn_scheduled_sampling=0
dqn_pretrain=0 dqn_pretrain_steps=10000 full_data_path= partial_data_path= zeta=0 fixed_zeta=0
zeta_clipping=0.5 rl_start_step=0 partial_decoding=1 decode_name= train_size=287226
eval_interval=200 rouge_based_eval=0 partial_rewarding=0"""
SMALL = {"hidden_dim": 8, "emb_dim": 6, "vocab_size": 500, "max_enc_steps": 12, "max_dec_steps": 5}
SMALL |= {"batch_size": 4, "length_buckets": 1, "min_dec_steps": 1}
RECIPES = {
    "pointer_generator": 3,
    "scheduled_sampling_hard": 0,
    "scheduled_sampling_soft": 0,
    "scheduled_sampling_e2e": 0,
    "self_critic": 2,
    "published": 3,
    "actor_critic": 4,
    "transfer": 3,
}


def translated(*arguments):
    given = parser_of("run-summarization").parse(list(arguments)).values
    options = run_summarization.Options.from_flat(run_summarization.DEFAULTS | given)
    return run_summarization.command_flags(options, given)


@pytest.fixture
def files(tmp_path):
    """The originals' `finished_files`."""
    folder = tmp_path / "finished_files"
    (folder / "chunked").mkdir(parents=True)
    for seed, split in enumerate(("train", "val", "test")):
        rows = [(row["article"].lower(), row["abstract"].lower()) for row in toy_pairs(8, seed)]
        records = (record(f"<b> {article}", f"<s> {summary} . </s>") for article, summary in rows)
        (folder / "chunked" / f"{split}_000.bin").write_bytes(b"".join(records))
    (folder / "vocab").write_text("has 9\n. 8\nwe 7\nsaw 6\nbuy 5\n")
    return folder


@pytest.fixture
def original(tfrl, tmp_path, files):
    def run(mode, *arguments, folder=files, corpora=("data_path",), **given):
        split = {"train": "train", "eval": "val", "decode": "test"}[mode]
        common = dict.fromkeys(corpora, folder / "chunked" / f"{split}_*")
        common |= {"vocab_path": folder / "vocab", "log_root": tmp_path, "exp_name": "run"}
        return tfrl("run-summarization", *arguments, mode=mode, **common | SMALL | given)

    return run


def test_all_84_flags_are_taken_and_defaults_are_the_originals():
    everything = [f"--{flag}" for flag in FLAGS.split()]
    assert len(set(everything)) == 84
    given, default = (RunConfig.from_flat(translated(*a)).flat() for a in (everything, []))
    ours = {"eta", "gamma", "train_size", "enc_hidden_dim", "dec_hidden_dim", "eval_examples"}
    critics = {name for name in given if name.startswith(("dqn_", "dueling"))}
    assert {name for name in given if given[name] != default[name]} <= ours | critics
    assert (given["dqn_layers"], default["optimizer"]) == ("512,256,128", "adagrad")
    assert translated("--rl_training", "True", "--use_discounted_rewards=1")["gamma"] == 0.99
    transfer = translated("--full_data_path=x")
    assert [transfer[k] for k in ("data_path", "train_size", "avoid_trigrams")] == ["x", 287226, 0]


def test_a_flag_without_effect_says_so(original, tmp_path, eager):
    assert original("train", convert_to_coverage_model=True, coverage=True).status == 0
    assert not (tmp_path / "run").exists()
    given = {"batch_queue_threads": 3, "alpha": 2, "dqn_batch_size": 5, "decode_after": 1}
    outcome = original("train", max_iter=1, **given)
    assert outcome.json["step"] == 1
    assert [name for name in given if f"--{name}" not in outcome.err] == []
    assert "ignores --batch_size, --length_buckets, --lr" in (
        original("decode", single_pass=1, lr=0.1).err
    )


def test_stages_take_their_own_flags_and_can_go_back_to_the_best(original, tmp_path, eager):
    folder, shape = tmp_path / "run", {"intradecoder": True, "enc_hidden_dim": 5}
    (vectors := tmp_path / "vectors.txt").write_text("1 6\nhas 1 2 3 4 5 6\n")
    assert original("train", max_iter=1, embedding=vectors, lr=1e-6, **shape).json["step"] == 1
    first = CheckpointManager(folder / "train").latest().arrays
    np.testing.assert_allclose(first["pointer_generator/embedding"][4], np.arange(1, 7), atol=1e-4)
    assert original("eval", "--once", embedding=vectors, enc_hidden_dim=5).json["best_step"] == 1

    assert original("train", max_iter=3, rl_training=True, eta=0.25, **shape).json["step"] == 3
    assert [row.get("eta") for row in logged(folder)] == [None, 0.25, 0.5]
    assert original("train", restore_best_model=1).json["step"] == 1
    assert CheckpointManager(folder / "train" / "superseded").steps() == [3]
    assert original("train", max_iter=2, enc_hidden_dim=5).json["step"] == 2
    assert [row.get("eta") for row in logged(folder)] == [None, None]
    original("train", max_iter=3).refused("enc_hidden_dim is 5, not 8")
    result = original("decode", single_pass=True, decode_after=6, enc_hidden_dim=5).json
    name = "decode_test_train_12maxenc_4beam_1mindec_5maxdec_train-ckpt-2"
    assert sorted(path.name for path in (folder / name / "decoded").iterdir()) == [
        f"00000{n}_decoded.txt" for n in (6, 7)
    ]
    assert result["examples"] == 2


def test_transfer_trains_on_both_corpora_and_reports_both(original, tmp_path, data, eager):
    given = {"corpora": ["full_data_path"], "partial_data_path": data, "eval_interval": 2}
    assert original("train", max_iter=2, rl_training=True, **given).json["step"] == 2
    assert [(row["zeta"], "partial_reward" in row) for row in logged(tmp_path / "run")] == [
        (0, True),
        (0.5, True),
    ]
    result = original("eval", "--once", **given).json
    assert result["loss"] == result["partial_loss"] != result["full_loss"]
    assert {"full_policy_loss", "partial_rougeL"} <= result.keys()
    result = original("decode", single_pass=1, decode_name="x", beam_size=1, **given).json
    assert (result["examples"], Path(result["output_dir"]).name[:22]) == (
        len(read_jsonl(data / "test.jsonl")),
        "decode_test_partial_x_",
    )


@pytest.mark.long
def test_pretraining_ends_with_the_actor_unmoved_and_its_critic_then_serves(
    tfrl, original, tmp_path, eager
):
    given = {
        "ac_training": True,
        "rl_training": True,
        "dqn_batch_size": 4,
        "critic_warmup_batches": 0,
    }
    given |= {"dqn_network": "vocabulary", "dueling_net": True, "dqn_pretrain_steps": 5}
    result = original("train", dqn_pretrain=True, max_iter=1, **given).json
    assert (result["step"], result["critic_updates"] >= 5) == (0, True)
    trained = original("train", calculate_true_q=True, max_iter=3, **given).json
    assert trained["step"] == 3
    saved = CheckpointManager(tmp_path / "run" / "dqn" / "train").steps()
    assert saved[-1] > saved[0] >= 5

    result = original("eval", "--once", **given).json
    assert np.isfinite([result["mean_q"], result["policy_loss"], result["td_error"]]).all()
    plain = original("decode", single_pass=1).json
    text = Path(plain["output_dir"], "decoded.jsonl").read_text()
    with serving(tmp_path / "frozen", frozen_from=tmp_path / "run") as (_, address):
        given |= {"critic_address": address}
        guided = original("decode", single_pass=1, critic_weight=1e6, **given).json
        assert Path(guided["output_dir"], "decoded.jsonl").read_text() != text
        question = {"model": tmp_path / "run", "article": "we saw", "critic_address": address}
        likeliest = tfrl("critic-query", top_k=6, **question).json["actions"]
        best = tfrl("critic-query", "--by_q", top_k=2, **question).json["actions"]
        expected = sorted(likeliest, key=lambda action: -action["q"])[:2]
        assert [a["q"] for a in best] == pytest.approx([a["q"] for a in expected], abs=1e-6)
        original("train", max_iter=4, **given).refused("is frozen")
    assert CheckpointManager(tmp_path / "run" / "dqn" / "train").steps() == saved


def test_the_split_is_named_by_the_files_and_not_by_their_folder(tfrl, tmp_path, model, eager):
    (folder := tmp_path / "train_and_test").mkdir()
    (folder / "val_0.bin").write_bytes(record("we saw eggs", "<s> eggs </s>"))
    given = {"mode": "decode", "log_root": model, "data_path": folder / "val_*", "single_pass": 1}
    result = tfrl("run-summarization", max_dec_steps=3, **given).json
    assert Path(result["output_dir"]).name.startswith("decode_val_")


def test_continuous_decoding_feeds_the_attention_viewer(tmp_path, model):
    (tmp_path / "val_0.bin").write_bytes(record("we saw <img> buy eggs", "<s> <img> has <i> </s>"))
    given = {"mode": "decode", "log_root": model, "data_path": tmp_path / "val_*"}
    file = model / "decode" / "attn_vis_data.json"
    with Process(tmp_path, "run-summarization", max_enc_steps=9, max_dec_steps=3, **given) as job:
        job.until(file.exists)
        assert job.finish(signal.SIGINT).json["examples"] >= 1
    shown = json.loads(file.read_text())
    assert shown["article_lst"] == ["we", "saw", "__&lt;img&gt;__", "buy", "eggs"]
    assert shown["abstract_str"] == "__&lt;img&gt;__ has !!__&lt;i&gt;__!!"
    assert "<" not in "".join(shown["decoded_lst"])
    np.testing.assert_allclose(np.sum(shown["attn_dists"], 1), 1, rtol=1e-5)
    assert np.shape(shown["attn_dists"]) == (len(shown["decoded_lst"]), 5)
    assert np.shape(shown["p_gens"]) == (len(shown["decoded_lst"]), 1)


@pytest.mark.long
@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_runs_through_its_stages(original, tmp_path, files, recipe):
    """Set TFRL_FINISHED_FILES to a real `finished_files` folder to use that."""
    given = {"folder": Path(os.environ.get("TFRL_FINISHED_FILES", files))}
    given |= {"max_enc_steps": 60, "max_dec_steps": 15}
    if recipe == "transfer":
        given["corpora"] = "full_data_path", "partial_data_path"
    stages = [f"{recipe}_{number + 1}" for number in range(RECIPES[recipe])] or [recipe]
    for number, stage in enumerate(stages, 1):
        short = {"max_iter": 3 * number, "critic_warmup_batches": 2, "dqn_pretrain_steps": 4}
        short |= {"rl_start_step": 3} if recipe == "transfer" else {}
        if number > 1:
            assert (
                original("train", config=stage, convert_to_reinforce_model=1, **given).status == 0
            )
        step = original("train", config=stage, **given, **short).json["step"]
        assert step == (3 if stage == "actor_critic_2" else 3 * number)
    assert original("eval", "--once", config=stage, eval_interval=8, **given).json["step"] == step
    stage = "pointer_generator_decode" if recipe == "pointer_generator" else stage
    result = original("decode", config=stage, single_pass=1, **given).json
    assert "rouge_l_f_score" in Path(result["output_dir"], "ROUGE_results.txt").read_text()
    assert SummarizerRun(tmp_path / "run").config.model.coverage == stage.endswith(("_3", "decode"))
