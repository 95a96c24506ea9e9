"""The agents' parts, against environments whose values are known."""

import gymnasium
import numpy as np
import pytest
import scipy.special
import scipy.stats
import tensorflow as tf
from gymnasium.vector.utils import concatenate, create_empty_array

from tests.agents.toys import Locks, named
from tfrl.agents.config import DQNConfig, PPOConfig
from tfrl.agents.dqn import DQN
from tfrl.agents.envs import EnvFactory
from tfrl.agents.networks import DQNNetwork, build_actor_critic
from tfrl.agents.normalization import ReturnMoments, RunningMoments
from tfrl.agents.policy import NumpyPolicy
from tfrl.agents.ppo import PPO
from tfrl.agents.rollouts import Collector, Phase, episode_seeds
from tfrl.agents.spaces import Spaces
from tfrl.training.checkpoints import Checkpoint, by_path, values

SMALL = {"hidden1": 8, "hidden2": 8, "discount_rate": 0.5, "lr": 0.01}
ONE = np.ones((1, 1), np.float32)


def randomized(network):
    rng = np.random.default_rng(0)
    for variable in network.policy_variables:
        variable.assign(rng.normal(0, 0.5, variable.shape))
    return values(by_path(network.policy_variables))


def test_a_time_limit_keeps_the_true_last_observation():
    unrolls, episodes = Collector(EnvFactory(named("Counter")), 2, [0]).collect(
        lambda _: np.zeros(2, int), 5
    )
    assert unrolls.observations[1, :, 0].tolist() == [0, 1, 2, 0, 1]
    assert unrolls.next_observations[1, :, 0].tolist() == [1, 2, 3, 1, 2]
    assert unrolls.ends[1].tolist() == [False, False, True, False, False]
    assert not unrolls.terminated.any()
    assert episodes == [(3, 3), (3, 3)]


@pytest.mark.parametrize("kind", [DQN, PPO])
def test_values_bootstrap_through_a_time_limit_but_not_a_termination(kind):
    dqn = DQNConfig(**SMALL, pre_step=0, update_target_timing=64, min_epsilon=1.0)
    config = dqn if kind is DQN else PPOConfig(**SMALL, envs=1, rollout_steps=16, minibatch=8)
    agent = kind(EnvFactory(named("Endless")), config)
    for name, value in [("Endless", 2), ("Final", 1)]:  # One agent, so that it compiles once.
        agent.env_factory = EnvFactory(named(name))
        agent.start(0)
        for step in range(0, 1600, 16):
            agent.step(step)
        if kind is DQN:
            agent._replay = type(agent._replay)(100)
        actual = agent.policy().outputs(ONE) if kind is DQN else agent._network.value(ONE)
        np.testing.assert_allclose(actual, value, atol=0.1)


@pytest.mark.parametrize(("double", "target"), [(False, 1 + 0.5 * 40), (True, 1 + 0.5 * 1)])
def test_a_round_uses_the_target_network_and_sets_priorities(eager, double, target):
    sizes = {"pre_step": 0, "round_steps": 1, "round_updates": 1, "bsize": 1, "min_epsilon": 0}
    config = DQNConfig(**SMALL, **sizes, double=double, decay_epsilon=1, priority_exponent=1.0)
    agent = DQN(EnvFactory(named("Endless")), config)
    state = {name: 0 * array for name, array in agent.state().items()}
    state |= {"policy2/bias": np.array([5.0, 0]), "target_policy2/bias": np.array([1.0, 40])}
    agent.restore(Checkpoint(0, state, {}))
    assert agent.step(1).metrics["loss"] == pytest.approx((target - 5) ** 2)
    assert agent.state()["replay/_errors"] == pytest.approx([abs(target - 5)], abs=0.01)
    assert agent.state()["target_policy2/bias"].tolist() == [1, 40]
    online = agent.state()["policy2/bias"].tolist()
    agent.step(config.update_target_timing - 1)
    assert agent.state()["target_policy2/bias"].tolist() == online != [5, 0]


def test_dueling_adds_a_value_to_the_centred_advantages_that_act():
    spaces, observations = Spaces(3, 4), np.eye(3, dtype=np.float32)
    network = DQNNetwork(3, 4, dueling=True)
    advantages = NumpyPolicy(randomized(network), spaces, "relu").outputs(observations)
    network.variables[-2].assign(0 * network.variables[-2])
    network.variables[-1].assign([7.0])
    expected = 7 + advantages - advantages.mean(1, keepdims=True)
    np.testing.assert_allclose(network(observations), expected, atol=1e-4)


@pytest.mark.parametrize("spaces", [Spaces(3, 4), Spaces(3, 2, 0, (-1, -1), (1, 1))], ids=str)
def test_numpy_acts_by_the_distribution_that_learns(spaces):
    network = build_actor_critic(spaces, PPOConfig(**SMALL))
    policy = NumpyPolicy(randomized(network), spaces, "tanh")
    observations = np.ones((4000, 3), np.float32)
    actions = policy.sample(observations, np.random.default_rng(0))
    expected = network.distribution(tf.constant(observations))
    actual = policy.log_probs(observations, actions)
    np.testing.assert_allclose(actual, expected.log_prob(actions), atol=1e-4)
    np.testing.assert_allclose(policy.greedy(observations), expected.mode(), atol=1e-5)
    if spaces.is_continuous:
        fit = scipy.stats.kstest(np.ravel((actions - expected.mean()) / expected.stddev()), "norm")
    else:
        probs = expected.probs_parameter()[0].numpy().astype(float)
        fit = scipy.stats.chisquare(np.bincount(actions), 4000 * probs / probs.sum())
    assert fit.pvalue > 0.01


def test_multidiscrete_dimensions_are_independent_softmaxes():
    spaces = Spaces(3, 5, choices=(2, 3), first_choices=(0, 0))
    network = build_actor_critic(spaces, PPOConfig(**SMALL))
    policy, ones = NumpyPolicy(randomized(network), spaces, "tanh"), np.ones((6000, 3), np.float32)
    logits = policy.outputs(ones)[0].astype(float)
    joint = np.outer(scipy.special.softmax(logits[:2]), scipy.special.softmax(logits[2:]))
    actions, learned = (
        policy.sample(ones, np.random.default_rng(0)),
        network.distribution(tf.constant(ones)),
    )
    assert scipy.stats.chisquare(np.bincount(actions @ [3, 1]), 6000 * joint.ravel()).pvalue > 0.01
    for log_probs in (policy.log_probs(ones, actions), learned.log_prob(actions)):
        np.testing.assert_allclose(np.exp(log_probs), joint[*actions.T], rtol=1e-4)
    np.testing.assert_allclose(learned.entropy(), scipy.special.entr(joint).sum(), rtol=1e-4)


def test_observations_are_flattened_as_gymnasium_does():
    spaces, space = EnvFactory(named("Locks")).spaces, Locks.observation_space
    space.seed(0)
    samples = [space.sample() for _ in range(9)]
    expected = [gymnasium.spaces.flatten(space, sample) for sample in samples]
    np.testing.assert_array_equal(list(map(spaces.encode, samples)), expected)
    batch = concatenate(space, samples, create_empty_array(space, 9))
    np.testing.assert_array_equal(spaces.encode(batch), expected)
    with pytest.raises(ValueError, match="out of range"):
        spaces.encode(samples[0] | {"door": 0})


def test_running_statistics_are_those_of_everything_so_far():
    rng, returns = np.random.default_rng(0), ReturnMoments(0.5)
    rows, moments = rng.normal(1000, 3, (2, 9, 4)), RunningMoments("", (4,))
    for part in (rows[:, :2], rows[:, 2:]):
        moments.update(part)
    np.testing.assert_allclose([moments.mean, moments.std], [rows.mean((0, 1)), rows.std((0, 1))])
    for ends in ([False, False], [True, False]):
        returns.update_from_rewards(np.ones((1, 2)), np.array([ends]))
    assert returns.std == pytest.approx(np.std([1, 1.5, 1.75, 1]))


def test_epsilon_follows_both_schedules():
    linear = DQNConfig(pre_step=100, decay_epsilon=1000, min_epsilon=0.1)
    assert [linear.epsilon(step) for step in (99, 500, 5000)] == [1, 0.5, 0.1]
    assert DQNConfig(pre_step=8, round_steps=2, epsilon_factor=0.5).epsilon(14) == 0.125


def test_seeds_repeat_and_phases_share_none():
    seeds = [episode_seeds(phase, [0], 500) for phase in Phase]
    assert len({seed for some in seeds for seed in some}) == 1500
    assert seeds[0] == episode_seeds(Phase.TRAINING, [0], 500) != episode_seeds(0, [1], 500)
