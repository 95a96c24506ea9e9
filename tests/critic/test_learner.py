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
from tfrl_server.serving import MAX_DEATHS, supervise
from tfrl_server.state import CriticState, InsertFailed, LearnerBehind
from tfrl_server.validation import validate_episodes


def make_learner(schema=toy.SCHEMA, **flags):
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
    learner = make_learner(**flags)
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
    learner = make_learner(dqn_temperature=math.inf, gamma=0.9, **flags)
    for seed in range(200):
        update(learner, toy.episodes(256, seed, coin=True))
    expected = [[0.9 * value, 0.9 * value + 0.2], [0, 1]]
    np.testing.assert_allclose(q_of(learner, toy.episodes(1, coin=True)), expected, atol=0.02)


@pytest.mark.parametrize("dueling", [False, True])
def test_the_vocabulary_wide_network_learns_raw_values_and_ranks_every_action(dueling):
    schema = dataclasses.replace(toy.SCHEMA, action_count=5, state_width=16)
    flags = {"dqn_temperature": 0.0, "dqn_lambda": 0.0, "dqn_lr": 0.01, "dueling_net": dueling}
    learner = make_learner(schema, dqn_network="vocabulary", **flags)
    for seed in range(300):
        full = toy.episodes(64, seed, coin=True)
        full = full._replace(states=np.tile(full.states, 8), rewards=3 * full.rewards - 1)
        update(learner, full._replace(actions=4 - 3 * full.actions), schema)
    query = full._replace(actions=np.tile(np.arange(5, dtype=np.int32), (64, 2, 1)))
    all_q = q_of(learner, Episodes(query.states, query.actions, query.state_features), schema)
    np.testing.assert_allclose(all_q[:, [4, 1]], [[1, 1.6], [-1, 2]], atol=0.03)
    actions, q = learner.best_actions(full.states[:1], 5)
    np.testing.assert_allclose(q[0], np.sort(all_q)[:, ::-1], atol=1e-5)
    np.testing.assert_allclose(np.take_along_axis(all_q, actions[0], 1), q[0], atol=1e-5)


def test_state_vectors_and_action_ids_are_enough():
    schema = dataclasses.replace(toy.SCHEMA, state_features=(), rewards_known=False)
    learner = make_learner(schema, dqn_temperature=0.0, gamma=0.5)
    for seed in range(400):
        full = toy.episodes(64, seed, coin=True)
        update(
            learner, full._replace(state_features=None, ends=None, candidate_rewards=None), schema
        )
    q = q_of(learner, Episodes(full.states, full.actions), schema)
    np.testing.assert_allclose(q, [[0.5, 0.7], [0, 1]], atol=0.02)


def test_the_online_network_chooses_and_the_target_network_values():
    schema = dataclasses.replace(toy.SCHEMA, rewards_known=False)
    learner = make_learner(schema, dqn_layers="1", dqn_temperature=0.0, dqn_lambda=0.0)
    for network, q in ((learner.online, [5, 0]), (learner.target, [1, 40])):
        network.set_weights([np.zeros_like(w) for w in network.get_weights()])
        network.blind.of_action.assign(np.float32(q)[:, None])
        network.blind.q.kernel.assign([[1.0]])
    episode = toy.episodes(1)._replace(
        candidate_rewards=None, taken=np.int32([[0, 1]]), rewards=np.float32([[0.5, 2]])
    )
    metrics, errors = update(learner, episode, schema)
    assert metrics["mean_return"] == 0.5 + 1
    assert metrics["loss"] == pytest.approx(((5 - 1.5) ** 2 + (0 - 2) ** 2) / 2)
    assert errors == pytest.approx([(3.5 + 2) / 2])


def test_the_target_network_follows_softly_or_by_copies():
    soft, hard = (
        make_learner(dqn_polyak_rate=0.25),
        make_learner(dqn_polyak_averaging=False, dqn_target_update=3),
    )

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
    learner, episodes = make_learner(), toy.episodes(4)
    update(learner, episodes)
    before = q_of(learner, episodes)
    for variable in learner.online.variables:
        variable.assign_add(np.ones(variable.shape))
    np.testing.assert_array_equal(q_of(learner, episodes), before)
    update(learner, episodes)
    assert not np.allclose(q_of(learner, episodes), before)


def test_the_learner_neither_runs_ahead_nor_falls_behind():
    state = CriticState(CriticConfig(dqn_batch_size=8, dqn_replay_ratio=3.0, dqn_max_lag=4), seed=0)
    state.open(toy.SCHEMA)
    assert state.learn(timeout=0) is None
    for sequence in (1, 2):
        state.add(toy.episodes(8), "a", sequence, timeout=0)
    with pytest.raises(LearnerBehind):
        state.add(toy.episodes(8), "a", 3, timeout=0)
    assert sum(state.learn(timeout=0) is not None for _ in range(9)) == 6
    state.add(toy.episodes(8), "a", 3, timeout=0)
    assert state.status()[:4] == (6, 24, 24, 3)
    state.give_up("no reason")
    with pytest.raises(InsertFailed, match="keeps crashing: no reason"):
        state.add(toy.episodes(8), "a", 4, timeout=0)


def test_the_supervisor_restarts_a_thread_that_dies():
    stop, threads = threading.Event(), []

    def work():
        threads.append(threading.current_thread())
        if len(threads) == 4 * MAX_DEATHS:
            stop.set()
        if len(threads) % 3 == 0:
            raise RuntimeError("every third call")
        return True

    assert supervise(work, stop) is None
    assert len(set(threads)) == MAX_DEATHS + 2
    assert threading.current_thread() not in threads


def test_the_supervisor_gives_up_on_a_thread_that_only_dies():
    errors = []

    def work():
        errors.append(RuntimeError(len(errors)))
        raise errors[-1]

    assert supervise(work, threading.Event()) is errors[-1]
    assert len(errors) == MAX_DEATHS
