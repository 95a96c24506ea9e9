import dataclasses
import math
import threading

import keras
import numpy as np
import pytest

from tests.critic import toy
from tfrl.critic.config import CriticConfig
from tfrl.critic.learner import CriticLearner
from tfrl.critic.types import Episodes
from tfrl_server.critic import MOST_DEATHS, Behind, Critic, LearnerDown, watch
from tfrl_server.validation import validate_episodes


def make(schema=toy.SCHEMA, **flags):
    keras.utils.set_random_seed(0)
    return CriticLearner(schema, CriticConfig.from_flat(flags))


def update(learner, episodes, schema=toy.SCHEMA):
    return learner.update(
        validate_episodes(episodes, schema), np.ones(len(episodes.states), np.float32)
    )


def q_of(learner, episodes, schema=toy.SCHEMA):
    return learner.estimate(validate_episodes(episodes, schema)).q[0]


@pytest.mark.parametrize(
    ("flags", "value"),
    [
        ({}, math.e / (1 + math.e)),
        ({"dqn_temperature": 0.0, "dqn_lambda": 0.0}, 1.0),
        ({"dqn_temperature": math.inf, "dueling_net": True}, 0.5),
    ],
)
def test_it_learns_the_true_values_with_and_without_what_is_privileged(flags, value):
    """`value` is that of the second step when the coin shows heads."""
    learner = make(**flags)
    for seed in range(400):
        update(learner, toy.episodes(512, seed))
    heads, tails = (toy.episodes(1, coin=coin) for coin in (True, False))
    np.testing.assert_allclose(q_of(learner, heads), [[value, value + 0.2], [0, 1]], atol=0.02)
    np.testing.assert_allclose(q_of(learner, tails), [[0, 0.2], [0, 0]], atol=0.02)
    blind = [q_of(learner, e._replace(candidate_rewards=None)) for e in (heads, tails)]
    np.testing.assert_array_equal(*blind)
    np.testing.assert_allclose(blind[0], [[0.3 * value, 0.3 * value + 0.2], [0, 0.3]], atol=0.05)


@pytest.mark.parametrize(
    ("flags", "value"),
    [
        ({"calculate_true_q": True}, 1.0),
        ({"dqn_scheduled_sampling": True, "sampling_probability": 0.4}, 0.6 * 1 + 0.4 * 0.5),
    ],
)
def test_true_q_looks_ahead_to_the_best_action_and_estimates_to_the_actors(flags, value):
    learner = make(dqn_temperature=math.inf, gamma=0.9, **flags)
    for seed in range(200):
        update(learner, toy.episodes(256, seed, coin=True))
    expected = [[0.9 * value, 0.9 * value + 0.2], [0, 1]]
    np.testing.assert_allclose(q_of(learner, toy.episodes(1, coin=True)), expected, atol=0.02)


@pytest.mark.parametrize("dueling", [False, True])
def test_the_wide_network_learns_raw_values_and_ranks_every_action(dueling):
    schema = dataclasses.replace(toy.SCHEMA, action_count=5, state_width=16)
    flags = {"dqn_temperature": 0.0, "dqn_lambda": 0.0, "dqn_lr": 0.01, "dueling_net": dueling}
    learner = make(schema, dqn_network="vocabulary", **flags)
    for seed in range(300):
        full = toy.episodes(64, seed, coin=True)
        full = full._replace(states=np.tile(full.states, 8), rewards=3 * full.rewards - 1)
        update(learner, full._replace(actions=4 - 3 * full.actions), schema)
    asked = full._replace(actions=np.tile(np.arange(5, dtype=np.int32), (64, 2, 1)))
    everything = q_of(learner, Episodes(asked.states, asked.actions, asked.state_features), schema)
    np.testing.assert_allclose(everything[:, [4, 1]], [[1, 1.6], [-1, 2]], atol=0.03)
    actions, q = learner.best_actions(full.states[:1], 5)
    np.testing.assert_allclose(q[0], np.sort(everything)[:, ::-1], atol=1e-5)
    np.testing.assert_allclose(np.take_along_axis(everything, actions[0], 1), q[0], atol=1e-5)


def test_state_vectors_and_action_ids_are_enough():
    schema = dataclasses.replace(toy.SCHEMA, state_features=(), rewards_known=False)
    learner = make(schema, dqn_temperature=0.0, gamma=0.5)
    for seed in range(400):
        full = toy.episodes(64, seed, coin=True)
        update(
            learner, full._replace(state_features=None, ends=None, candidate_rewards=None), schema
        )
    q = q_of(learner, Episodes(full.states, full.actions), schema)
    np.testing.assert_allclose(q, [[0.5, 0.7], [0, 1]], atol=0.02)


def test_the_online_network_chooses_and_the_target_network_values():
    schema = dataclasses.replace(toy.SCHEMA, rewards_known=False)
    learner = make(schema, dqn_layers="1", dqn_temperature=0.0, dqn_lambda=0.0)
    for network, q in ((learner.online, [5, 0]), (learner.target, [1, 40])):
        network.set_weights([np.zeros_like(w) for w in network.get_weights()])
        network.blind.of_action.assign(np.float32(q)[:, None])
        network.blind.q.kernel.assign([[1.0]])
    episode = toy.episodes(1)._replace(
        candidate_rewards=None, taken=np.int32([[0, 1]]), rewards=np.float32([[0.5, 2]])
    )
    figures, errors = update(learner, episode, schema)
    assert figures["mean_return"] == 0.5 + 1
    assert figures["loss"] == pytest.approx(((5 - 1.5) ** 2 + (0 - 2) ** 2) / 2)
    assert errors == pytest.approx([(3.5 + 2) / 2])


def test_the_target_network_follows_softly_or_by_copies():
    soft, hard = make(dqn_polyak_rate=0.25), make(dqn_polyak_averaging=False, dqn_target_update=3)

    def flat(network):
        return np.concatenate([weight.ravel() for weight in network.get_weights()])

    start = flat(soft.target)
    update(soft, toy.episodes(8))
    np.testing.assert_allclose(
        flat(soft.target), 0.75 * start + 0.25 * flat(soft.online), atol=1e-7
    )
    for step in (1, 2, 3):
        update(hard, toy.episodes(8))
        np.testing.assert_array_equal(flat(hard.target), flat(hard.online) if step == 3 else start)


def test_estimates_never_see_weights_that_are_being_changed():
    learner, episodes = make(), toy.episodes(4)
    update(learner, episodes)
    before = q_of(learner, episodes)
    for variable in learner.online.variables:
        variable.assign_add(np.ones(variable.shape))
    np.testing.assert_array_equal(q_of(learner, episodes), before)
    update(learner, episodes)
    assert not np.allclose(q_of(learner, episodes), before)


def test_the_learner_neither_runs_ahead_nor_falls_behind():
    critic = Critic(CriticConfig(dqn_batch_size=8, dqn_replay_ratio=3.0, dqn_max_lag=4), seed=0)
    critic.open(toy.SCHEMA)
    assert critic.learn(patience=0) is None
    for sequence in (1, 2):
        critic.add(toy.episodes(8), "a", sequence, patience=0)
    with pytest.raises(Behind):
        critic.add(toy.episodes(8), "a", 3, patience=0)
    assert sum(critic.learn(patience=0) is not None for _ in range(9)) == 6
    critic.add(toy.episodes(8), "a", 3, patience=0)
    assert critic.status()[:4] == (6, 24, 24, 3)
    critic.give_up("no reason")
    with pytest.raises(LearnerDown):
        critic.add(toy.episodes(8), "a", 4, patience=0)


def test_the_watcher_restarts_a_thread_that_dies():
    stop, threads = threading.Event(), []

    def work():
        threads.append(threading.current_thread())
        if len(threads) == 4 * MOST_DEATHS:
            stop.set()
        if len(threads) % 3 == 0:
            raise RuntimeError("every third call")
        return True

    assert watch(work, stop) is None
    assert len(set(threads)) == MOST_DEATHS + 2
    assert threading.current_thread() not in threads


def test_the_watcher_gives_up_on_a_thread_that_only_dies():
    errors = []

    def work():
        errors.append(RuntimeError(len(errors)))
        raise errors[-1]

    assert watch(work, threading.Event()) is errors[-1]
    assert len(errors) == MOST_DEATHS
