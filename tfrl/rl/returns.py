"""Advantages and value targets along unrolls. Shapes: B unrolls, T steps.

An unroll may hold the end of one episode and the start of the next. A time limit is an end, but not
a termination: its step still bootstraps from the episode's true last observation.
"""

from typing import NamedTuple

import tensorflow as tf


class Steps(NamedTuple):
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


def generalized_advantages(steps: Steps, trace_decay: float) -> Targets:
    """A_t = δ_t + γλ A_{t+1} (Schulman et al. 2016, eq. 16). λ = 1 gives Monte Carlo returns."""
    advantages = _backward_sums(_td_errors(steps), trace_decay * _links(steps))
    return Targets(tf.stop_gradient(steps.values + advantages), tf.stop_gradient(advantages))


def v_trace(steps: Steps, log_ratios: tf.Tensor, rho_bar: float, c_bar: float) -> Targets:
    """Espeholt et al. 2018, eq. 1 and section 4.2. log_ratios: log π/μ of the actions, [B, T]."""
    log_ratios.shape.assert_has_rank(2)
    rho, c = (tf.minimum(tf.exp(log_ratios), bar) for bar in (rho_bar, c_bar))
    errors, links = _td_errors(steps), _links(steps)
    corrections = _backward_sums(rho * errors, c * links)
    advantages = rho * (errors + links * tf.pad(corrections[:, 1:], [[0, 0], [0, 1]]))
    return Targets(tf.stop_gradient(steps.values + corrections), tf.stop_gradient(advantages))


def _td_errors(steps: Steps) -> tf.Tensor:
    for part in steps:
        part.shape.assert_has_rank(2)
    return steps.rewards + steps.discounts * steps.next_values - steps.values


def _links(steps: Steps) -> tf.Tensor:
    return tf.where(steps.ends, 0.0, steps.discounts)


def _backward_sums(terms: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
    """x_t = term_t + factor_t x_{t+1}, with nothing after the last step."""
    by_time = tuple(tf.stop_gradient(tf.transpose(x)) for x in (terms, factors))
    start = tf.zeros_like(by_time[0][0])
    return tf.transpose(tf.scan(lambda later, x: x[0] + x[1] * later, by_time, start, reverse=True))
