"""Agents on a user's own environment, from Python, and what can be done with the trained policy."""

import base64
import io
import re
import shutil
from pathlib import Path

import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import wrappers
from PIL import Image

import tfrl as package
from tests.agents.toys import Locks, Signs, named
from tests.support import logged
from tfrl.agents.envs import EnvFactory
from tfrl.agents.rollouts import episode_returns

SMALL = {"hidden1": 16, "hidden2": 16, "lr": 0.01, "valid_episodes": 12, "eval_episodes": 30}
DQN = {"pre_step": 64, "steps": 320, "validations": 2, **SMALL}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class FarSigns(Signs):
    """Its observations are 999 and 1001, and its reward is 25."""

    observation_space = gymnasium.spaces.Box(0, 2000, (1,))

    def observe(self):
        return super().observe() + 1000

    def reward_for(self, action):
        return 25 * super().reward_for(action)


def wrapped(transform=lambda x: np.clip(x, -10, 10)):
    """The wrappers of CleanRL's PPO."""
    env = wrappers.NormalizeObservation(FarSigns(terminates=True))
    env = wrappers.TransformObservation(env, transform, env.observation_space)
    return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda x: np.clip(x, -10, 10))


gymnasium.register("Wrapped-v0", wrapped)


def test_ppo_learns_structured_spaces_and_its_policy_is_exported_reported_and_continued(tfrl):
    sizes = {"steps": 4096, "validations": 2, "env_kwargs": {"prize": 300}, **SMALL}
    policy = package.train_agent("ppo", named("Locks"), exp_name="a", **sizes)
    assert policy.result["return"] == 300 and policy.run_dir == Path("runs/a")

    envs = gymnasium.vector.SyncVectorEnv([Locks] * 200)
    observations, _ = envs.reset(seed=0)
    actions = policy.act(observations)
    assert all(env.step(action)[1] == 1 for env, action in zip(envs.envs, actions, strict=True))
    assert 0.7 < np.mean(policy.sample(observations) == actions) < 1
    assert policy.value(observations).mean() == pytest.approx(300, rel=0.2)
    one = Locks().reset(seed=0)[0]
    assert Locks.action_space.contains(policy.act(one)) and isinstance(policy.value(one), float)
    with pytest.raises(package.InputError, match="door"):
        policy.act({"view": one["view"]})

    names = tfrl("export", model="runs/a", output_dir="out").json["inputs"]
    assert names == ["observations_door", "observations_view_0", "observations_view_1"]
    serve = tf.saved_model.load("out/1").signatures["serving_default"]
    inputs = dict(zip(names, [observations["door"], *observations["view"]], strict=True))
    np.testing.assert_array_equal(serve(**inputs)["actions"], actions)
    with pytest.raises(tf.errors.InvalidArgumentError, match="out of range"):
        serve(**inputs | {"observations_door": 0 * observations["door"]})
    tfrl("export", model="runs/a", output_dir="out", beam_size=2).refused("for summarizers")

    page = Path(tfrl("report", model="runs/a").json["output"])
    assert "imports only if you name it" in page.read_text()
    assert tfrl("report", model="runs/a", env=named("Locks")).status == 0
    gif = base64.b64decode(re.search(r'base64,([^"]+)', page.read_text())[1])
    assert Image.open(io.BytesIO(gif)).n_frames == 2 and "earns 300 " in page.read_text()

    flags = {"env": named("Locks"), "init_from": "runs/a", "steps": 1, "lr": 1e-9, "epochs": 1}
    assert tfrl("ppo", exp_name="b", **flags).json["return"] == 1
    tfrl("ppo", exp_name="a", env=named("Locks"), init_from="runs/b").refused("init_from is")
    tfrl("ppo", exp_name="c", hidden1=8, **flags).refused("--hidden1=16")
    tfrl("ppo", exp_name="c", init_from="runs/a").refused("was trained with", "--init_from")


def test_gymnasiums_normalizing_wrappers_are_saved_frozen_and_report_raw_returns(tfrl):
    flags = {"env": f"{__name__}:Wrapped-v0", "exp_name": "a"}
    assert tfrl("dqn", **flags, **DQN).json["return"] == 25
    assert tfrl("dqn", mode="eval", eval_episodes=9, **flags).json["return"] == 25
    assert {row.get("episode/return") for row in logged(Path("runs/a"))} == {None, 0, 25}
    assert package.Policy("runs/a").act([[999], [1001]]).tolist() == [5, 6]
    assert tfrl("export", model="runs/a", output_dir="out").status == 0
    serve = tf.saved_model.load("out/1").signatures["serving_default"]
    assert serve(tf.constant([[999.0], [1001.0]]))["actions"].numpy().tolist() == [5, 6]
    with pytest.raises(package.InputError, match="outer one"):
        EnvFactory(lambda: wrapped(np.tanh))


def test_an_unregistered_environment_keeps_its_own_time_limit():
    assert EnvFactory(lambda: wrappers.TimeLimit(Signs(), 50_000)).time_limit == 50_000


def test_a_resumed_run_validates_its_best_policy_again(tfrl, monkeypatch):
    flags = DQN | {"env": named("Signs"), "exp_name": "a", "rmsize": 64, "decay_epsilon": 10**6}
    assert tfrl("dqn", **flags).json["valid_return"] == 1
    before = Signs.reward_for
    monkeypatch.setattr(Signs, "reward_for", lambda self, action: (1 - before(self, action)) / 2)
    result = tfrl("dqn", **flags | {"steps": 640}).json
    assert (result["best_step"], result["return"]) == (640, 0.5)
    shutil.rmtree("runs/a/train")
    tfrl("dqn", **flags).refused("a new run would overwrite them")
    assert package.Policy("runs/a").result["return"] == 0.5


def test_a_function_makes_the_environment_and_a_callback_stops_the_run(tfrl):
    seen = []

    def stop_at_the_third(step, logs):
        seen.append((step, logs["epsilon"]))
        callback.model.stop_training = len(seen) == 3

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=stop_at_the_third)
    flags = DQN | {"pre_step": 999, "callbacks": [callback]}
    policy = package.train_agent("dqn", lambda: gymnasium.make("FrozenLake-v1"), **flags)
    assert seen == [(0, 1), (16, 1), (32, 1)] and policy.result["best_step"] == 48
    assert policy.act(0) in range(4) and policy.act([0, 15]).shape == (2,)
    tfrl("dqn", exp_name=policy.run_dir.name).refused("came from a Python function")
    with pytest.raises(package.InputError, match="is_slippery"):
        package.train_agent("dqn", lambda: gymnasium.make("FrozenLake-v1", is_slippery=False))
    longer = EnvFactory(lambda: gymnasium.make("Endless-v0"), max_episode_steps=7)
    assert episode_returns(longer, lambda _: np.zeros(1, int), [0]) == 7
    for algorithm, env, cause in [
        ("impala", Signs, "other processes"),
        ("ppo", Signs(), "several copies"),
        ("ppo", dict, "makes no Gymnasium environment"),
        ("sac", Signs, "one of dqn"),
    ]:
        with pytest.raises(package.InputError, match=cause):
            package.train_agent(algorithm, env)


@pytest.mark.long
def test_dqn_crosses_the_frozen_lake():
    flags = {"env_kwargs": {"is_slippery": False}, "steps": 20_000}
    assert package.train_agent("dqn", "FrozenLake-v1", **flags).result["return"] == 1


@pytest.mark.long
def test_ppo_learns_pendulum_whatever_the_scale_of_its_observations():
    def make(factor):
        space = gymnasium.spaces.Box(-8 * factor, 8 * factor, (3,))
        return wrappers.TransformObservation(
            gymnasium.make("Pendulum-v1"), lambda x: factor * x, space
        )

    flags = {"steps": 500_000, "validations": 5, "seed": 100}
    usual, scaled = (
        package.train_agent("ppo", make, env_kwargs={"factor": x}, exp_name=x, **flags).result
        for x in (1, 1000)
    )
    assert usual["return"] > -300 and abs(scaled["return"] - usual["return"]) < 100
