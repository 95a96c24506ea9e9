import numpy as np
import pytest
import tensorflow as tf

from tfrl.rl.losses import clipped_surrogate_loss
from tfrl.rl.returns import Transitions, generalized_advantages, one_step_returns, v_trace


def worked(discounts=(0.9, 0.9, 0.9), ends=(False,) * 3, next_values=(1.0, 1.5, 2.0)):
    parts = (1.0, 0.0, 2.0), discounts, ends, (0.5, 1.0, 1.5), next_values
    return Transitions(*(tf.constant([part]) for part in parts))


def test_gae_gives_the_worked_numbers():
    targets = generalized_advantages(worked(), 0.8)
    np.testing.assert_allclose(targets.advantages[0], [2.84432, 2.006, 2.3], rtol=1e-6)
    np.testing.assert_allclose(targets.values[0], [3.34432, 3.006, 3.8], rtol=1e-6)


def test_v_trace_gives_the_worked_numbers():
    targets = v_trace(worked(), tf.math.log([[2.0, 0.5, 1.0]]), 1.0, 1.0)
    np.testing.assert_allclose(targets.values[0], [2.989, 2.21, 3.8], rtol=1e-6)
    np.testing.assert_allclose(targets.advantages[0], [2.489, 1.21, 2.3], rtol=1e-6)


@pytest.mark.parametrize(("discount", "value"), [(0.9, 1 + 0.9 * 10), (0.0, 1)])
def test_a_time_limit_bootstraps_a_termination_does_not_and_both_cut(discount, value):
    steps = worked((discount, 0.9, 0.9), (True, False, False), (10.0, 1.5, 2.0))
    for targets in (generalized_advantages(steps, 0.8), v_trace(steps, tf.zeros([1, 3]), 1, 1)):
        assert float(targets.values[0, 0]) == pytest.approx(value)
        assert float(targets.advantages[0, 0]) == pytest.approx(value - 0.5)


def test_both_equal_the_papers_sums_over_random_episodes():
    rng = np.random.default_rng(0)
    r, v, after, log_ratios = rng.normal(size=(4, 6, 9)).astype(np.float32)
    ends = rng.random((6, 9)) < 0.3
    after[:, :-1] = np.where(ends[:, :-1], after[:, :-1], v[:, 1:])
    d = np.where(ends & (rng.random((6, 9)) < 0.5), 0, 0.9).astype(np.float32)
    delta, (rho, c) = r + d * after - v, (np.minimum(np.exp(log_ratios), x) for x in (1.5, 0.7))
    gae, vs = np.zeros((6, 9)), v.astype(float)
    for b, s in np.ndindex(6, 9):
        for t in range(s, 9):
            gae[b, s] += (0.9 * 0.8) ** (t - s) * delta[b, t]
            vs[b, s] += 0.9 ** (t - s) * c[b, s:t].prod() * rho[b, t] * delta[b, t]
            if ends[b, t]:
                break
    following = np.where(ends, after, np.column_stack([vs[:, 1:], after[:, -1]]))

    steps = Transitions(*map(tf.constant, (r, d, ends, v, after)))
    with tf.GradientTape() as tape:
        tape.watch(steps.values)
        found = (
            *generalized_advantages(steps, 0.8),
            *v_trace(steps, tf.constant(log_ratios), 1.5, 0.7),
        )
    np.testing.assert_allclose(found, [gae + v, gae, vs, rho * (r + d * following - v)], atol=1e-5)
    assert tape.gradient(found, steps.values) is None


def test_the_surrogate_stops_pushing_only_beyond_the_clip_in_the_advantages_direction():
    log_ratios = tf.math.log([1.5, 1.5, 0.5, 0.5, 1.1])
    with tf.GradientTape() as tape:
        tape.watch(log_ratios)
        loss = clipped_surrogate_loss(log_ratios, tf.constant([2.0, -2, 2, -2, 2]), 0.2)
    np.testing.assert_allclose(loss, [-2.4, 3, -1, 1.6, -2.2], rtol=1e-6)
    np.testing.assert_allclose(tape.gradient(loss, log_ratios), [0, 3, -1, 0, -2.2], rtol=1e-6)


def test_double_dqn_values_the_online_networks_choice():
    online, target = tf.constant([[5.0, 0]] * 2), tf.constant([[1.0, 40]] * 2)
    step = tf.constant([1.0, 1]), tf.constant([0.5, 0])
    with tf.GradientTape() as tape:
        tape.watch(target)
        double, plain = (one_step_returns(*step, chooser, target) for chooser in (online, target))
    np.testing.assert_allclose([double, plain], [[1.5, 1], [21, 1]])
    assert tape.gradient([double, plain], target) is None
