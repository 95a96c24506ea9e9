import math

import numpy as np
import pytest
import tensorflow as tf

from tfrl.rl.losses import all_action_loss
from tfrl.rl.returns import best_path_values, q_lambda_returns

# The online network prefers action 0 at step 1 and action 1 at step 2; the target, the opposite.
EPISODE = {
    "rewards": [[0.5, 0.25, 2.0]],
    "taken": [[0, 1, 0]],
    "lengths": [3],
    "online_q": [[[0.0, 9.0], [math.log(3), 0.0], [0.0, math.log(9)]]],
    "target_q": [[[70.0, 80.0], [1.0, 40.0], [20.0, 4.0]]],
    "log_policy": np.log(np.float32([[[0.5, 0.5], [0.5, 0.5], [0.75, 0.25]]])),
}


def returns(episode=EPISODE, **settings):
    return q_lambda_returns(**{k: tf.convert_to_tensor(v) for k, v in episode.items()}, **settings)


@pytest.mark.parametrize(
    ("temperature", "trace_decay", "discount", "expected"),
    [
        # Double DQN. Plain Q-learning would give 20.5 and 10.25.
        (0, 0, 0.5, [0.5 + 0.5 * 1, 0.25 + 0.5 * 4, 2]),
        # The choices are (3/4, 1/4) and (1/4, 3/4), so V is 10.75 and 8.
        (1, 0, 1, [11.25, 8.25, 2]),
        # G1 = 0.25 + 8 + 0.8 (2 − 20) and G0 = 0.5 + 10.75 + 0.8 (G1 − 40).
        (1, 0.8, 1, [-25.67, -6.15, 2]),
        # The actor's own choice, so V is 20.5 and 16.
        (math.inf, 1, 0.5, [0.5 + 0.5 * (20.5 - 0.75 - 40), 0.25 + 0.5 * (16 + 2 - 20), 2]),
    ],
)
def test_worked_numbers(temperature, trace_decay, discount, expected):
    found = returns(temperature=temperature, trace_decay=trace_decay, discount=discount)
    np.testing.assert_allclose(found[0], expected, rtol=1e-5)


def test_nothing_follows_an_episodes_end():
    found = returns(EPISODE | {"lengths": [2]}, temperature=1, trace_decay=0.8, discount=1)
    np.testing.assert_allclose(found[0], [0.5 + 10.75 + 0.8 * (0.25 - 40), 0.25, 0], rtol=1e-5)


def test_no_gradient_flows_into_a_target():
    networks = {name: tf.Variable(EPISODE[name]) for name in ("online_q", "target_q")}
    with tf.GradientTape() as tape:
        found = returns(EPISODE | networks, temperature=1, trace_decay=0.8, discount=1)
    assert tape.gradient(found, networks) == {"online_q": None, "target_q": None}


def test_the_policy_gradient_is_exact_in_the_mean_however_wrong_q_is():
    logits, truth = tf.Variable([0.3, -1.0, 0.8]), tf.constant([1.0, 5.0, -2.0])
    wrong = tf.Variable([[[7.0, 0.0, 3.0]]] * 3)
    with tf.GradientTape(persistent=True) as tape:
        policy = tf.nn.softmax(logits)
        exact = -tf.reduce_sum(policy * truth)
        each = all_action_loss(
            tf.stack([[logits]] * 3), wrong, tf.range(3)[:, None], truth[:, None]
        )
        mean = tf.reduce_sum(tf.stop_gradient(policy) * each[:, 0])
    np.testing.assert_allclose(tape.gradient(mean, logits), tape.gradient(exact, logits), atol=1e-5)
    assert tape.gradient(mean, wrong) is None


def test_true_q_adds_the_next_steps_best_until_the_episode_ends():
    rewards = tf.constant([[[1.0, 2], [-3, 4], [8, 16]]] * 2)
    ends = tf.constant([[[True, False], [False, False], [False, False]]] * 2)
    q = best_path_values(rewards, ends, tf.constant([3, 2]), 0.5).numpy()
    assert q[0].tolist() == [[1, 8], [5, 12], [8, 16]]
    assert q[1, :2].tolist() == [[1, 4], [-3, 4]]
