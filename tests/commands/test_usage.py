import os
import re
import subprocess
import sys

import numpy as np
import pytest

from tfrl.bin.main import COMMANDS, module_of, parser_of
from tfrl.errors import InputError
from tfrl.flags import FlagParser
from tfrl.summarizer import defaults
from tfrl.summarizer.config import Lengths, RunConfig
from tfrl.text.tokenized import TokenizedCorpus
from tfrl.text.vocabulary import Vocabulary
from tfrl.training.processes import core_count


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


def listed_flags(text):
    """Returns the names of the flags that a help text has an entry for."""
    return re.findall(r"(?m)^  --(?:\[no\])?(\w+) ", text)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_the_common_flags_and_helpfull_every_flag(tfrl, name):
    command = module_of(name)
    every = {*command.Options().flat(), "json"}
    if hasattr(command, "DEFAULT_RECIPE"):
        every.add("config")
    common = getattr(command, "COMMON_FLAGS", "").split() or every
    short, full = tfrl(name, "--help").out, tfrl(name, "--helpfull").out
    assert sorted(listed_flags(full)) == sorted(every)
    assert sorted(listed_flags(short)) == sorted(common)
    if hidden := len(every) - len(common):
        assert short.endswith(f"--helpfull` shows {hidden} more flags.\n")
    else:
        assert short == full
    assert len(common) <= 25, "Name the command's COMMON_FLAGS."


def test_help_groups_the_flags_under_titles(tfrl):
    sections = (text.partition(":\n") for text in tfrl("train", "--helpfull").out.split("\n\n"))
    groups = {title: listed_flags(body) for title, _, body in sections if listed_flags(body)}
    assert list(groups)[:3] == ["General", "Run", "Data"]
    assert groups["General"] == ["config", "json"]
    assert "emb_dim" in groups["Model"]  # Its class takes the title of the class that holds it.
    assert "vocab_path" in groups["Data"]  # Its own group overrides its class's title.
    assert "sampling_probability" in groups["Scheduled sampling"]  # The critic declares it too.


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
        (["train", "--rl_training", "--use_discounted_rewards", "--reward_function=a:b"], "whole"),
        (["neural-lp", "--gpu=cuda:0"], "a GPU's number"),
        (["train", "--rl_training", "--fixed_zeta"], "--partial_data_path"),
        (["train", "--rl_training", "--partial_data_path=x", "--rl_start_step=9999"], "be before"),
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
        (["decode", "--model=a", "--exp_name=b"], "name different runs"),
        (["decode", "--model=nowhere"], "has no checkpoint"),
        (["summarize", "--model=."], "has no checkpoint"),
        (["export", "--model=.", "--output_dir=out"], "has no checkpoint"),
        (["report", "--model=."], "has no checkpoint"),
        (["train", "--keep_vocabulary"], "needs --init_from"),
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
        (["dqn", "--env=CartPol-v1"], "Did you mean"),
        (["dqn", "--env=nowhere:Thing-v0"], "No module named 'nowhere'"),
        (["dqn", "--env=Pendulum-v1"], "action space Box, but DQN needs Discrete"),
        (["dqn", "--mode=eval"], "holds no run"),
        (["ppo", "--env=tests.agents.toys:Words-v0"], "observation space Text"),
        (["ppo", "--env_kwargs={a: 1}"], "not a JSON object"),
        (["dqn", "--env=tests.agents.toys:Locks-v0"], "action space MultiDiscrete"),
        (["ppo", "--env=tests.agents.toys:Keys-v0"], "action space MultiBinary"),
        (["ppo", "--minibatch=100"], "does not divide"),
        (["impala", "--batch_size=12"], "multiple of --envs"),
        (["impala-actor"], "--learner_address is required"),
        (["language-model"], "--data_path is required"),
        (["language-model", "--data_path=none*.txt"], "no such file"),
        (["language-model", "--data_path=."], "no .txt file"),
        (["language-model", "--hidden_size=8"], "--notie_weights"),
        (["language-model", "--mode=generate"], "holds no run"),
        (["active-learning"], "--data_path is required"),
        (["active-learning", "--data_path=x", "--budget=5"], "uses the whole --budget"),
        (["active-learning", "--pool=x"], "need --mode=select"),
        (["active-learning", "--mode=select", "--selector=policy", "--pool=x"], "holds no run"),
        (["text-games", "--games_dir=nowhere"], "no such folder"),
        (["text-games", "--games_dir=."], "0 .z8 games"),
        (["text-games", "--rooms=2"], "1, 6, 9 or 12"),
        (["text-games", "--mode=watch"], "--game is required"),
        (["recursive-learner", "--nlang=2"], "too few pairs"),
        (["recursive-learner", "--expression=1+1"], "need --mode=trace"),
        (["recursive-learner", "--mode=trace"], "holds no run"),
        (["evolve", "--benchmark=nowhere.yaml"], "No such file"),
        (["evolve", "--benchmark=atari", "--instances=Zork"], "no instance Zork"),
        (["evolve", "--mode=show"], "no such champion"),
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
    return RunConfig.from_flat(parser_of("train").parse(list(arguments)).values)


def test_the_small_recipe_is_the_default():
    assert configured("--config=small") == configured()


def test_the_command_line_overrides_a_recipe_in_any_order(tmp_path):
    config = configured("--lr=0.5", "--config=paper", "--coverage=True")
    assert (config.optimization.lr, config.optimization.optimizer) == (0.5, "adagrad")
    assert config.model.coverage
    (own := tmp_path / "own.cfg").write_text("# mine\r\n--max_iter=7\r\n\r\n--nocoverage\r\n")
    config = configured(f"--config={own}")
    assert (config.training.max_iter, config.model.coverage) == (7, False)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_refuses_two_values_unless_it_is_meant_to_repeat(name):
    for flag in parser_of(name).declarations():
        twice = [f"--{flag.name}=1", f"--{flag.name}=0"]
        if flag.kind is tuple:
            assert parser_of(name).parse(twice).values[flag.name] == ("1", "0")
        elif flag.repeats:
            assert parser_of(name).parse(twice).values[flag.name] == "1,0"
        else:
            with pytest.raises(InputError, match=f"--{flag.name} is given twice"):
                parser_of(name).parse(twice)


@pytest.mark.parametrize(
    ("arguments", "causes"),
    [
        (["ask", "--graph=a.tsv", "--graph", "b.tsv"], ["--graph", "a.tsv", "b.tsv"]),
        (["train", "--coverage", "--nocoverage"], ["--coverage is given twice"]),
        (["train", "--coverage", "False", "-coverage"], ["--coverage is given twice"]),
        (["neural-lp", "--exps_dir=a", "--log_root=b"], ["--exps_dir", "--log_root"]),
    ],
)
def test_two_values_are_refused_in_any_spelling(tfrl, arguments, causes):
    tfrl(*arguments).refused(*causes)


def test_one_value_may_be_given_twice():
    config = configured("--lr=0.5", "--coverage", "--lr=5e-1", "--coverage=true")
    assert (config.optimization.lr, config.model.coverage) == (0.5, True)


def test_the_command_line_overrides_a_flag_file_in_any_order(tmp_path):
    (own := tmp_path / "own.cfg").write_text("--lr=0.25\n--max_iter=7\n")
    for arguments in ([f"--flagfile={own}", "--lr=0.5"], ["--lr=0.5", "--flagfile", str(own)]):
        config = configured(*arguments)
        assert (config.optimization.lr, config.training.max_iter) == (0.5, 7)


def test_keywords_are_parsed_like_a_command_line(tmp_path):
    (own := tmp_path / "own.cfg").write_text("--lr=0.25\n--max_iter=7\n")
    parser = FlagParser("train", RunConfig, default_recipe="none")
    keywords = {"lr": 0.5, "coverage": False, "config": "paper", "flagfile": own}
    config = RunConfig.from_flat(parser.parse_keywords(keywords).values)
    assert (config.optimization.lr, config.model.coverage) == (0.5, False)
    assert (config.training.max_iter, config.optimization.optimizer) == (7, "adagrad")
    with pytest.raises(InputError, match="--lr is given twice"):
        parser.parse_keywords({"lr": [0.5, 0.25]})
    with pytest.raises(InputError, match="hiden_dim"):
        parser.parse_keywords({"hiden_dim": 3})


def test_auto_sizes_follow_the_corpus():
    def sized(count, article, summary, words):
        lengths = np.tile([article, summary], count)
        tokens = TokenizedCorpus([""], np.zeros(0), np.cumsum([0, *lengths]), False)
        counts = {f"w{rank}": count // rank for rank in range(1, words)}
        sizes = defaults.model_sizes(tokens, Vocabulary(counts))
        return sizes | defaults.schedule(count, Lengths.from_flat(sizes), is_tuning=False)

    usual, news, few = sized(9000, 56, 15, 9000), sized(9000, 500, 90, 9000), sized(99, 9, 3, 50)
    assert news["max_dec_steps"] > usual["max_dec_steps"] == 16
    assert max(news["max_iter"], few["max_iter"]) < usual["max_iter"] / 2
    assert usual["vocab_size"] == 4 + 9000 // 16  # In 2.56 epochs, 16 are seen 40 times.
    assert (few["vocab_size"], few["max_enc_steps"]) == (53, 9)
    assert sized(9000, 500, 15, 9000)["max_enc_steps"] == 160  # However short the summaries are.


def test_windows_is_sent_to_wsl():
    script = "import sys; sys.platform = 'win32'; import tfrl.bin.main"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, "WSL" in done.stderr, "Traceback" in done.stderr) == (1, True, False)


def test_cores_are_counted_without_affinities_as_on_macos(monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity")
    monkeypatch.setattr(os, "cpu_count", lambda: 7)
    assert core_count() == 7
