import subprocess
import sys

import pytest

from tfrl.bin import flags, train
from tfrl.bin.main import COMMANDS
from tfrl.summarizer.config import RunConfig
from tfrl.summarizer.sizing import sizes


def test_help_needs_no_tensorflow():
    script = f"""
import contextlib, sys
from tfrl.bin.main import main
for name in {list(COMMANDS)}:
    sys.argv = ["tfrl", name, "--help"]
    with contextlib.suppress(SystemExit):
        main()
assert "tensorflow" not in sys.modules
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.count("Usage: tfrl") == len(COMMANDS)


def test_help_lists_only_that_commands_flags(tfrl):
    text = tfrl("rouge", "--help").out
    assert "--[no]stem" in text
    assert "--hidden_dim" not in text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["trian"], "No command is named 'trian'"),
        (["train", "--hiden_dim=3"], "hidden_dim"),
        (["train", "--batch_size=many"], "batch_size"),
        (["train", "--batch_size=0"], "--batch_size must be at least 1"),
        (["train", "--lr=nan"], "--lr must be above 0"),
        (["train", "--optimizer=sgd"], "one of adam, adagrad"),
        (["train", "--dqn_layers=64;64"], "widths like 64,64"),
        (["train", "--config=huge"], "paper, small, small_finetune"),
        (["train", "a.bin", "b.bin"], "quote globs"),
        (["train"], "Give --data_path"),
        (["train", "--data_path=nowhere"], "nowhere: no such file"),
        (["train", "--critic_address=localhost:1"], "without --ac_training"),
        (["train", "--init_from=nowhere"], "has no checkpoint"),
        (["train", "--rl_training", "--eta=0"], "would switch RL off"),
        (["train", "--ac_training", "--fixed_eta"], "needs an --eta"),
        (["train", "--scheduled_sampling"], "would never sample"),
        (["train", "--E2EBackProp"], "needs --scheduled_sampling"),
        (["train", "--calculate_true_q"], "needs --ac_training"),
        (["train", "--dqn_pretrain"], "without --ac_training"),
        (["train", "--ac_training", "--use_discounted_rewards"], "--noac_training"),
        (["train", "--ac_training", "--calculate_true_q", "--reward_function=bleu"], "True Q"),
        (
            ["train", "--rl_training", "--use_intermediate_rewards", "--reward_function=a:b"],
            "whole",
        ),
        (["train", "--rl_training", "--fixed_zeta"], "--partial_data_path"),
        (["train", "--rl_training", "--partial_data_path=x", "--rl_start_step=9999"], "be later"),
        (["train", "--reward_function=rouge"], "nor like package.module:function"),
        (["train", "--reward_function=no_such_module:f"], "cannot be loaded"),
        (["train", "--reward_function=math:pi"], "not a function"),
        (["run-summarization", "--exp_name=a", "--single_pass=1"], "needs --mode=decode"),
        (["run-summarization", "--exp_name=a", "--restore_best_model"], "no best checkpoint"),
        (["run-summarization", "--data_path=x"], "--log_root is required"),
        (["import-checkpoint", "--checkpoint=x"], "--vocab_path is required"),
        (["compare", "--runs=nowhere"], "not LABEL:GLOB"),
        (["compare", "--runs=a:nowhere"], "no run or decoded folder"),
        (["prepare", "--input=x"], "--output_dir is required"),
        (["decode", "--model=nowhere"], "has no checkpoint"),
        (["summarize", "--model=."], "has no checkpoint"),
        (["eval", "--once"], "has no checkpoint"),
        (["eval", "--wait_seconds=0.2"], "has no checkpoint"),
        (["neural-lp"], "--datadir is required"),
        (["neural-lp", "--datadir=."], "holds no train file"),
        (["neural-lp", "--datadir=nowhere"], "nowhere: No such file"),
        (["neural-lp", "--resplit", "--no_extra_facts"], "exclude each other"),
        (["neural-lp", "--accuracy"], "needs --top_k=1"),
        (["neural-lp", "--from_model_ckpt=nowhere"], "is not a checkpoint"),
        (["neural-lp", "--preds=a", "--truths=truths.pckl"], "pickle can run code"),
        (["ask", "--model=.", "--all"], "has no model.npz"),
        (["rouge", "--decoded=a", "--reference=b"], "a: No such file"),
    ],
)
def test_bad_usage_exits_2_with_its_cause_and_writes_nothing(
    tfrl, tmp_path, monkeypatch, arguments, cause
):
    monkeypatch.chdir(tmp_path)
    tfrl(*arguments).refused(cause)
    assert not list(tmp_path.iterdir())


def configured(*arguments):
    return RunConfig.from_flat(flags.parse("train", train, list(arguments)).values)


def test_the_small_recipe_is_the_default():
    assert configured("--config=small") == configured()


def test_the_command_line_overrides_a_recipe_in_any_order(tmp_path):
    config = configured("--lr=0.5", "--config=paper", "--coverage=True")
    assert (config.updates.lr, config.updates.optimizer) == (0.5, "adagrad")
    assert config.model.coverage
    (own := tmp_path / "own.cfg").write_text("# mine\r\n--max_iter=7\r\n\r\n--nocoverage\r\n")
    config = configured(f"--config={own}")
    assert (config.training.max_iter, config.model.coverage) == (7, False)


def test_the_quick_start_takes_fewer_steps_on_long_or_few_texts():
    short, long = {"p5": 3, "p95": 15}, {"p5": 30, "p95": 500}
    usual, news, few = sizes(9000, long, short), sizes(9000, long, long), sizes(99, long, short)
    assert news.lengths["max_dec_steps"] > usual.lengths["max_dec_steps"] == 16
    assert max(news.mle_steps, few.mle_steps) < usual.mle_steps / 2
