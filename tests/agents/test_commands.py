import json
import re
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import tfrl as package
from tests.agents.toys import named
from tests.support import logged, run
from tfrl.agents import config as configs
from tfrl.agents.dqn import DQN
from tfrl.bin.main import parser_of
from tfrl.flags import recipes_of
from tfrl.training.checkpoints import CheckpointManager

SMALL = {"hidden1": 8, "hidden2": 8, "lr": 0.01, "exp_name": "a", "valid_episodes": 8}
IDLE = {"steps": 64, "validations": 2, "pre_step": 999, "eval_episodes": 2, **SMALL}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_dqn_learns_resumes_and_loads_as_a_policy(tfrl):
    own = {"env": named("Signs"), "pre_step": 64, "priority_exponent": 0.6, **SMALL}
    first = tfrl("dqn", "--double", "--dueling", steps=320, validations=2, **own).json
    assert (first["return"], first["step"]) == (1, 320)
    policy = package.Policy("runs/a")
    assert (policy.act([-1]), policy.act([[1], [-1]]).tolist()) == (5, [6, 5])
    assert policy.value([[1], [-1]]) == pytest.approx([1, 1], abs=0.1)
    assert 0 < np.mean(policy.sample(np.ones((2000, 1))) == 5) < 0.03
    for misuse in ([1, 2], [np.nan], ([1], {})):
        with pytest.raises(package.InputError, match="must be 1 finite numbers"):
            policy.act(misuse)

    again = {"env": named("Signs"), "exp_name": "a"}
    assert tfrl("dqn", **again).json == first
    tfrl("dqn", exp_name="a").refused("imports only if you name it", f"--env={named('Signs')}")
    tfrl("dqn", "--nodouble", **again).refused("double is True, not False")
    tfrl("ppo", **again).refused("a run of `tfrl dqn`")
    tfrl("dqn", mode="eval", exp_name="a", env="CartPole-v1").refused("4 observed numbers")
    tfrl("dqn", lr=0.5, **again).refused("--lr=0.01, not 0.5", "Raise --steps")

    assert "Resuming from step 320" in tfrl("dqn", steps=336, **again).err
    state = CheckpointManager(Path("runs/a/train")).latest().arrays
    assert (len(state["replay/rewards"]), state["optimizer/iteration"]) == (336, 18 * 16)
    assert sum("episode/return" in row for row in logged(Path("runs/a"))) == 336


@pytest.mark.parametrize(("env", "preset"), [("Signs", "cartpole"), ("Aim", "original")])
def test_ppo_learns_discrete_and_continuous_actions(tfrl, env, preset):
    sizes = {"envs": 4, "rollout_steps": 32, "minibatch": 64, "steps": 8000, "validations": 2}
    result = tfrl("ppo", config=preset, env=named(env), **sizes, **SMALL).json
    assert result["return"] == pytest.approx(1, abs=0.03)
    assert result["return"] == tfrl("ppo", mode="eval", env=named(env), exp_name="a").json["return"]
    expected = [[-0.5, 1], [0.5, 1]] if env == "Aim" else [5, 6]
    np.testing.assert_allclose(package.Policy("runs/a").act([[-1], [1]]), expected, atol=0.2)


def test_the_best_checkpoint_outlives_worse_ones_and_a_stop(tfrl, monkeypatch):
    scores = iter([1, 5, 2, 3, 4, 4])

    def evaluate(agent, best=None):
        if best:
            return {"valid/return": 5}
        if (score := next(scores)) == 2:
            signal.raise_signal(signal.SIGTERM)
        return {"valid/return": score}

    monkeypatch.setattr(DQN, "evaluate", evaluate)
    settings = IDLE | {"steps": 9600, "validations": 6, "round_steps": 16, "pre_step": 10**6}
    tfrl("dqn", **settings).refused("Stopped", "is saved", status=1)
    assert not Path("runs/a/result.json").exists()
    result = tfrl("dqn", **settings).json
    assert (result["best_step"], result["valid_return"], result["step"]) == (3200, 5, 9600)


def test_a_seed_repeats_a_run_and_zero_is_a_seed(tfrl):
    def episodes(name, seed):
        assert tfrl("dqn", **IDLE | {"steps": 200, "exp_name": name, "seed": seed}).status == 0
        return [row for row in logged(Path("runs", name)) if "episode/return" in row]

    assert episodes("a", 0) == episodes("b", 0) != episodes("c", 1)


def test_divergence_ends_the_run_and_saves_nothing_broken(tfrl, eager):
    settings = IDLE | {
        "pre_step": 0,
        "lr": 1e30,
        "steps": 999,
        "round_steps": 1,
        "round_updates": 1,
    }
    tfrl("dqn", **settings).refused("diverged", "--lr", status=1)
    assert not CheckpointManager(Path("runs/a/train")).steps()


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ("Raising", "ZeroDivisionError('division by zero') at " + __file__.rpartition("/")[0]),
        ("NanReward", "a reward that is not finite"),
        ("InfObservation", "an observation that is not finite"),
        ("Wide", "outside its space of 3 observed numbers"),
    ],
)
def test_a_broken_environment_is_named(tfrl, env, cause):
    tfrl("dqn", env=named(env), **IDLE).refused(f"{env}-v0", cause, status=1)


def test_a_missing_extra_is_named(tfrl, monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    tfrl("ppo").refused("gymnasium", "`agents` extra")


def test_an_environment_brings_its_recipe_unless_one_is_given(tfrl):
    def stored(name, **more):
        more |= IDLE | {"exp_name": name, "env": "Acrobot-v1", "max_episode_steps": 5}
        assert tfrl("dqn", **more).json["return"] == -5
        return json.loads(Path("runs", name, "settings.json").read_text())["flags"]

    assert stored("own")["bsize"] == parser_of("dqn").read_recipe("acrobot")["bsize"] != 32
    assert stored("given", config="minimal")["bsize"] == 32


@pytest.mark.parametrize("kind", [configs.DQNConfig, configs.PPOConfig, configs.ImpalaConfig])
def test_every_recipe_is_valid(kind):
    command = kind.__name__.removesuffix("Config").lower()
    recipes = [parser_of(command).read_recipe(name) for name in recipes_of(command)]
    assert recipes
    assert all(kind.from_flat(recipe).flat().items() >= recipe.items() for recipe in recipes)


def test_a_flag_is_checked_against_the_recipe_that_it_changes(tfrl, eager):
    settings = {"env": "Pendulum-v1", "max_episode_steps": 2, "steps": 1, "epochs": 1, **SMALL}
    assert tfrl("ppo", minibatch=2048, **settings).json["step"] == 4096


def test_the_docs_example_plays_an_episode(tfrl, capsys):
    assert tfrl("dqn", **IDLE | {"exp_name": "dqn-CartPole-v1"}).status == 0
    page = Path(__file__).parents[2] / "docs/how-to/agents.md"
    exec(re.search(r"(?s)```python\n(import gymnasium, tfrl.*?)```", page.read_text())[1], {})
    assert float(capsys.readouterr().out) >= 8


@pytest.mark.long
@pytest.mark.parametrize(
    ("command", "env", "least"),
    [
        ("dqn", "CartPole-v1", 475),
        ("dqn --double", "CartPole-v1", 475),
        ("dqn", "Acrobot-v1", -100),
        ("dqn --double", "Acrobot-v1", -100),
        ("ppo", "CartPole-v1", 475),
        ("ppo", "Pendulum-v1", -250),
        ("impala", "CartPole-v1", 450),
    ],
)
def test_a_default_recipe_solves_its_environment(tmp_path, command, env, least):
    runs = [run(tmp_path, *command.split(), env=env, seed=n, exp_name=n) for n in range(3)]
    assert np.median([outcome.json["return"] for outcome in runs]) >= least
