"""Advantages and value targets along unrolls. Shapes: B unrolls, T steps.

An unroll may hold the end of one episode and the start of the next. A time limit is an end, but not
a termination: its step still bootstraps from the episode's true last observation.

Double Q(λ) targets (van Hasselt et al. 2016; Harutyunyan et al. 2016).

Shapes: B episodes, T steps, K actions.
"""

from typing import NamedTuple

import tensorflow as tf

from tfrl.rl.losses import gather_taken


class Transitions(NamedTuple):
    """All are [B, T]."""

    rewards: tf.Tensor
    discounts: tf.Tensor  # γ, or 0 where the episode terminated.
    ends: tf.Tensor  # bool: terminated, or cut by a time limit.
    values: tf.Tensor
    next_values: tf.Tensor  # Of the observation that the step led to, before any reset.


class Targets(NamedTuple):
    """Both are [B, T], and without gradient."""

    values: tf.Tensor
    advantages: tf.Tensor


def generalized_advantages(steps: Transitions, trace_decay: float) -> Targets:
    """A_t = δ_t + γλ A_{t+1} (Schulman et al. 2016, eq. 16). λ = 1 gives Monte Carlo returns."""
    advantages = _backward_sums(_td_errors(steps), trace_decay * _links(steps))
    return Targets(tf.stop_gradient(steps.values + advantages), tf.stop_gradient(advantages))


def v_trace(steps: Transitions, log_ratios: tf.Tensor, rho_bar: float, c_bar: float) -> Targets:
    """Espeholt et al. 2018, eq. 1 and section 4.2. log_ratios: log π/μ of the actions, [B, T]."""
    log_ratios.shape.assert_has_rank(2)
    rho, c = (tf.minimum(tf.exp(log_ratios), bar) for bar in (rho_bar, c_bar))
    errors, links = _td_errors(steps), _links(steps)
    corrections = _backward_sums(rho * errors, c * links)
    advantages = rho * (errors + links * tf.pad(corrections[:, 1:], [[0, 0], [0, 1]]))
    return Targets(tf.stop_gradient(steps.values + corrections), tf.stop_gradient(advantages))


def _td_errors(steps: Transitions) -> tf.Tensor:
    for part in steps:
        part.shape.assert_has_rank(2)
    return steps.rewards + steps.discounts * steps.next_values - steps.values


def _links(steps: Transitions) -> tf.Tensor:
    return tf.where(steps.ends, 0.0, steps.discounts)


def _backward_sums(terms: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
    """x_t = term_t + factor_t x_{t+1}, with nothing after the last step."""
    by_time = tuple(tf.stop_gradient(tf.transpose(x)) for x in (terms, factors))
    start = tf.zeros_like(by_time[0][0])
    return tf.transpose(tf.scan(lambda later, x: x[0] + x[1] * later, by_time, start, reverse=True))


def double_q_value(
    online_q: tf.Tensor, target_q: tf.Tensor, log_policy: tf.Tensor, temperature: float
) -> tf.Tensor:
    """The online network chooses and the target network values. [..., K] each -> [...].

    The choice is softmax(log π + Q / τ): argmax Q at τ = 0, and π itself at τ = ∞.
    """
    if temperature == 0:
        choice = tf.one_hot(tf.argmax(online_q, -1), tf.shape(online_q)[-1])
    else:
        choice = tf.nn.softmax(log_policy + online_q / temperature)
    return tf.reduce_sum(choice * target_q, -1)


def one_step_returns(
    rewards: tf.Tensor, discounts: tf.Tensor, choosing_q: tf.Tensor, target_q: tf.Tensor
) -> tf.Tensor:
    """r + γ Q⁻(s′, argmax Q(s′, ·)), which is plain DQN if the target network also chooses.

    rewards, discounts: [B]; both Qs are of the next state, [B, K] -> [B], without gradient.
    """
    rewards.shape.assert_has_rank(1)
    discounts.shape.assert_has_rank(1)
    value = double_q_value(choosing_q, target_q, tf.zeros_like(target_q), temperature=0)
    return tf.stop_gradient(rewards + discounts * value)


def q_lambda_returns(
    *,
    rewards: tf.Tensor,
    taken: tf.Tensor,
    lengths: tf.Tensor,
    online_q: tf.Tensor,
    target_q: tf.Tensor,
    log_policy: tf.Tensor,
    temperature: float,
    trace_decay: float,
    discount: float,
) -> tf.Tensor:
    """G_t = r_t + γ[V_{t+1} + λ(G_{t+1} − Q⁻(s_{t+1}, a_{t+1}))], with nothing after the end.

    rewards, taken: [B, T]; lengths: [B]; the rest [B, T, K] -> [B, T], zero on padding and
    without gradient. τ = 0 with λ = 0 is textbook Double DQN.
    """
    rewards.shape.assert_has_rank(2)
    lengths.shape.assert_has_rank(1)
    online_q.shape.assert_has_rank(3)
    steps = tf.shape(rewards)[1]
    real = tf.sequence_mask(lengths, steps)
    value = double_q_value(online_q, target_q, log_policy, temperature)
    bootstrap = tf.where(real, value - trace_decay * gather_taken(target_q, taken), 0.0)
    increments = tf.where(real, rewards, 0.0) + discount * tf.pad(
        bootstrap[:, 1:], [[0, 0], [0, 1]]
    )
    # G_t = increment_t + γλ G_{t+1}, unrolled into one product.
    ahead = tf.cast(tf.range(steps)[:, None] - tf.range(steps), tf.float32)
    decay = tf.where(ahead >= 0, tf.pow(float(discount * trace_decay), tf.abs(ahead)), 0.0)
    return tf.stop_gradient(increments @ decay)


def best_path_values(
    rewards: tf.Tensor, ends: tf.Tensor, lengths: tf.Tensor, discount: float
) -> tf.Tensor:
    """RLSeq2Seq's true Q: Q_t(a) = r_t(a) + γ max Q_{t+1}, along the episode's own states.

    rewards, ends: [B, T, K]; lengths: [B] -> [B, T, K]. Nothing follows an end or the last step.
    """
    rewards.shape.assert_has_rank(3)
    has_next = tf.sequence_mask(lengths - 1, tf.shape(rewards)[1])[..., None]
    factors = discount * tf.cast(has_next & ~ends, tf.float32)
    steps = tuple(tf.transpose(x, [1, 0, 2]) for x in (rewards, factors))
    q = tf.scan(
        lambda later, step: step[0] + step[1] * tf.reduce_max(later, -1, keepdims=True),
        steps,
        tf.zeros_like(steps[0][0]),
        reverse=True,
    )
    return tf.transpose(q, [1, 0, 2])
