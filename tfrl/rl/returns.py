"""Returns, advantages and value targets: GAE, V-trace, and Double Q-learning with and without λ.

GAE and V-trace work along unrolls, which may hold the end of one episode and the start of the next.
A time limit is an end, but not a termination: its step still bootstraps from the episode's true
last observation. The Q(λ) targets work on whole episodes, padded to one length.

Shapes: B unrolls or episodes, T steps, K actions.
"""

from typing import NamedTuple

import tensorflow as tf

from tfrl.rl.losses import gather_taken


class Transitions(NamedTuple):
    """The steps of B unrolls, with their value estimates. Each field is [B, T]."""

    rewards: tf.Tensor
    discounts: tf.Tensor  # γ, or 0 where the episode terminated.
    ends: tf.Tensor  # bool: terminated, or truncated by a time limit.
    values: tf.Tensor
    next_values: tf.Tensor  # Of the observation that the step led to, before any reset.


class Targets(NamedTuple):
    """What a value function and a policy learn from. Both are [B, T], and without gradient."""

    values: tf.Tensor
    advantages: tf.Tensor


def generalized_advantages(steps: Transitions, trace_decay: float) -> Targets:
    """Returns GAE's advantages, A_t = δ_t + γλ A_{t+1} (Schulman et al. 2016, eq. 16), and V + A.

    δ is the TD error and λ is `trace_decay`. With λ = 1, V + A is the Monte Carlo return.
    """
    advantages = _backward_sums(_td_errors(steps), trace_decay * _trace_discounts(steps))
    return Targets(tf.stop_gradient(steps.values + advantages), tf.stop_gradient(advantages))


def v_trace(steps: Transitions, log_ratios: tf.Tensor, rho_bar: float, c_bar: float) -> Targets:
    """Returns V-trace's off-policy targets (Espeholt et al. 2018, eq. 1 and section 4.2).

    `log_ratios`, [B, T], is log π/μ of each action, for the learner's policy π and the actor's μ.
    The ratios are truncated at `rho_bar` in the TD errors, and at `c_bar` in the traces.
    """
    log_ratios.shape.assert_has_rank(2)
    rho, c = (tf.minimum(tf.exp(log_ratios), bar) for bar in (rho_bar, c_bar))
    errors, discounts = _td_errors(steps), _trace_discounts(steps)
    corrections = _backward_sums(rho * errors, c * discounts)
    advantages = rho * (errors + discounts * tf.pad(corrections[:, 1:], [[0, 0], [0, 1]]))
    return Targets(tf.stop_gradient(steps.values + corrections), tf.stop_gradient(advantages))


def _td_errors(steps: Transitions) -> tf.Tensor:
    for part in steps:
        part.shape.assert_has_rank(2)
    return steps.rewards + steps.discounts * steps.next_values - steps.values


def _trace_discounts(steps: Transitions) -> tf.Tensor:
    """Returns the discounts with 0 at every end, so that no sum runs into the next episode."""
    return tf.where(steps.ends, 0.0, steps.discounts)


def _backward_sums(terms: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
    """Returns x_t = term_t + factor_t x_{t+1}, with nothing after the last step. All are [B, T]."""
    time_major = tuple(tf.stop_gradient(tf.transpose(x)) for x in (terms, factors))
    zeros = tf.zeros_like(time_major[0][0])
    sums = tf.scan(lambda after, step: step[0] + step[1] * after, time_major, zeros, reverse=True)
    return tf.transpose(sums)


def double_q_value(
    online_q: tf.Tensor, target_q: tf.Tensor, log_policy: tf.Tensor, temperature: float
) -> tf.Tensor:
    """Returns a state's value: the target network's Q of the online network's choice of action.

    That is Double Q-learning (van Hasselt et al. 2016), with the choice softmax(log π + Q / τ). It
    is argmax Q at the temperature τ = 0, and π itself at τ = ∞. [..., K] each -> [...].
    """
    if temperature == 0:
        choice = tf.one_hot(tf.argmax(online_q, -1), tf.shape(online_q)[-1])
    else:
        choice = tf.nn.softmax(log_policy + online_q / temperature)
    return tf.reduce_sum(choice * target_q, -1)


def one_step_returns(
    rewards: tf.Tensor, discounts: tf.Tensor, choosing_q: tf.Tensor, target_q: tf.Tensor
) -> tf.Tensor:
    """Returns Double DQN's target, r + γ Q⁻(s′, argmax Q(s′, ·)), without gradient.

    Q is `choosing_q` and Q⁻ is `target_q`, both of the next state. If they are the same, this is
    plain DQN. rewards, discounts: [B]; choosing_q, target_q: [B, K] -> [B].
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
    """Returns Double Q(λ) targets (Harutyunyan et al. 2016), zero on padding and without gradient.

    G_t = r_t + γ[V_{t+1} + λ(G_{t+1} − Q⁻(s_{t+1}, a_{t+1}))], with nothing after an episode's end.
    V is `double_q_value`, Q⁻ is `target_q`, and λ is `trace_decay`. A temperature of 0 with λ = 0
    is textbook Double DQN.

    rewards, taken: [B, T]; lengths: [B]; online_q, target_q, log_policy: [B, T, K] -> [B, T].
    """
    rewards.shape.assert_has_rank(2)
    lengths.shape.assert_has_rank(1)
    online_q.shape.assert_has_rank(3)
    steps = tf.shape(rewards)[1]
    mask = tf.sequence_mask(lengths, steps)
    value = double_q_value(online_q, target_q, log_policy, temperature)
    bootstrap = tf.where(mask, value - trace_decay * gather_taken(target_q, taken), 0.0)
    next_bootstrap = tf.pad(bootstrap[:, 1:], [[0, 0], [0, 1]])
    increments = tf.where(mask, rewards, 0.0) + discount * next_bootstrap
    # G_t = increment_t + γλ G_{t+1}, unrolled into one product.
    ahead = tf.cast(tf.range(steps)[:, None] - tf.range(steps), tf.float32)
    decay = tf.where(ahead >= 0, tf.pow(float(discount * trace_decay), tf.abs(ahead)), 0.0)
    return tf.stop_gradient(increments @ decay)


def best_path_values(
    rewards: tf.Tensor, ends: tf.Tensor, lengths: tf.Tensor, discount: float
) -> tf.Tensor:
    """Returns RLSeq2Seq's true Q, Q_t(a) = r_t(a) + γ max Q_{t+1}, along the episode's own states.

    Nothing follows a candidate that ends the episode, or the last step.
    rewards, ends: [B, T, K]; lengths: [B] -> [B, T, K].
    """
    rewards.shape.assert_has_rank(3)
    has_next = tf.sequence_mask(lengths - 1, tf.shape(rewards)[1])[..., None]
    factors = discount * tf.cast(has_next & ~ends, tf.float32)
    time_major = tuple(tf.transpose(x, [1, 0, 2]) for x in (rewards, factors))

    def back_up(next_q: tf.Tensor, step: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        reward, factor = step
        return reward + factor * tf.reduce_max(next_q, -1, keepdims=True)

    q = tf.scan(back_up, time_major, tf.zeros_like(time_major[0][0]), reverse=True)
    return tf.transpose(q, [1, 0, 2])
