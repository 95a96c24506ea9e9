"""What the four applications have in common, mostly as real processes."""

import importlib.resources
import importlib.util
import os
import signal
import statistics
from pathlib import Path

import psutil
import pytest

from tests.applications.tiny import FLAGS, LENGTH, tagged_text
from tests.support import Process, run, wait_until
from tfrl.bin.main import module_of, parser_of
from tfrl.errors import Error
from tfrl.training.checkpoints import CheckpointManager
from tfrl.training.processes import workers

LONGER = {
    "active-learning": {"episode_train": 200, "validations": 50},
    "text-games": {"epochs": 150, "validations": 50},
    "recursive-learner": {"max_episodes": 8000, "valid_every": 160},
    "evolve": {"num_iter": 500},
}


@pytest.mark.parametrize(
    ("command", "module"),
    [("active-learning", "pycrfsuite"), ("text-games", "textworld"), ("evolve", "ale_py")],
)
def test_a_missing_extra_is_named(tfrl, monkeypatch, command, module):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda x: None if x == module else find(x))
    tfrl(command).refused(module, "[applications]")


@pytest.mark.parametrize("command", FLAGS)
def test_every_recipe_is_valid(command):
    module = module_of(command)
    folder = importlib.resources.files("tfrl.configs") / command.replace("-", "_")
    recipes = [parser_of(command).read_recipe(path.stem) for path in Path(folder).glob("*.cfg")]
    assert len({module.Options.from_flat(recipe) for recipe in recipes}) == len(recipes) >= 3


def test_a_workers_death_is_an_error_and_its_own_errors_come_back():
    with workers(2) as mapped:
        assert os.getpid() not in mapped(eval, ["__import__('os').getpid()"] * 4)
        with pytest.raises(ValueError, match="invalid literal"):
            list(mapped(int, ["1", "x"]))
        with pytest.raises(Error, match="worker process died"):
            list(mapped(os._exit, [1]))


@pytest.mark.long
@pytest.mark.parametrize("command", FLAGS)
def test_a_killed_run_leaves_no_process_and_resumes(tmp_path, command):
    Path("tags.txt").write_text(tagged_text())
    flags, saved = (
        FLAGS[command] | LONGER[command],
        CheckpointManager(Path("runs", command, "train")),
    )
    with Process(tmp_path, command, **flags) as process:
        process.until(saved.steps)
        others = psutil.Process(process.popen.pid).children()
        assert process.finish(signal.SIGKILL).status == -signal.SIGKILL
    wait_until(
        lambda: not any(x.is_running() and x.status() != psutil.STATUS_ZOMBIE for x in others), 10
    )
    step, outcome = saved.steps()[-1], run(tmp_path, command)
    assert f"Resuming from step {step}" in outcome.err
    assert outcome.json and saved.steps()[-1] >= flags[LENGTH.get(command, "num_iter")] > step


def finished(folder, command, **flags):
    with Process(folder, command, **flags) as process:
        process.popen.wait(2 * 3600)  # Only against a hang: other tests share the cores.
        return process.finish().json


@pytest.mark.long
def test_the_policy_beats_random_selection_on_chunking(tmp_path):
    if not (path := os.environ.get("TFRL_CONLL2000")):
        pytest.skip("TFRL_CONLL2000 names the folder of CoNLL-2000's chunking files.")
    assert finished(tmp_path, "active-learning", data_path=path)["accuracy"] >= 0.706


@pytest.mark.long
def test_related_formulas_evolve_better_together(tmp_path):
    result = finished(tmp_path, "evolve", config="regression", instances="polynomials")
    together = statistics.fmean(result["returns"].values())
    for method in ("single_task", "random_search"):
        assert together > 2 + statistics.fmean(x[method] for x in result["baselines"].values())


@pytest.mark.long
def test_the_agent_wins_unseen_games(tmp_path):
    metrics = finished(tmp_path, "text-games")
    assert metrics["score"] >= 0.9 > metrics["uniform_score"] and metrics["wins"] >= 0.8


@pytest.mark.long
def test_the_recursive_learner_extrapolates(tmp_path):
    runs = [finished(tmp_path, "recursive-learner", seed=n, exp_name=n) for n in range(3)]
    for terms, least in (("5", 0.9), ("10", 0.8)):
        assert statistics.median(one["accuracy_by_terms"][terms] for one in runs) >= least


@pytest.mark.long
@pytest.mark.parametrize(
    ("config", "least"),
    [
        ("classic", {"CartPole-v1": 475, "Acrobot-v1": -120}),
        ("kung_fu", {"ALE/KungFuMaster-v5:9": 500, "ALE/KungFuMaster-v5:10": 500}),
    ],
)
def test_evolved_programs_play_well(tmp_path, config, least):
    returns = finished(tmp_path, "evolve", config=config)["returns"]
    assert all(returns[task] >= bound for task, bound in least.items())
