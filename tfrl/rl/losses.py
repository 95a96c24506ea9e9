"""Losses whose gradients are policy gradients. Shapes: B episodes, T steps, K actions."""

import tensorflow as tf


def gather_taken(values: tf.Tensor, taken: tf.Tensor) -> tf.Tensor:
    """Returns the taken action's values. values: [B, T, K, ...]; taken: [B, T] -> [B, T, ...]."""
    taken.shape.assert_has_rank(2)
    return tf.gather(values, taken, axis=2, batch_dims=2)


def all_action_loss(
    logits: tf.Tensor, q: tf.Tensor, taken: tf.Tensor, returns: tf.Tensor
) -> tf.Tensor:
    """Returns the actor-critic loss of each step, −Σ_a π(a) Q(a) − (G − Q(a_t)) log π(a_t).

    The first term learns from every action's Q (Bahdanau et al. 2017). The second corrects Q's
    error on the action that was taken, by the return G. No gradient flows into Q or G.

    logits, q: [B, T, K]; taken, returns: [B, T] -> [B, T].
    """
    logits.shape.assert_has_rank(3)
    returns.shape.assert_has_rank(2)
    q, returns = tf.stop_gradient(q), tf.stop_gradient(returns)
    log_policy = tf.nn.log_softmax(logits)
    expected = tf.reduce_sum(tf.exp(log_policy) * q, -1)
    return -expected - (returns - gather_taken(q, taken)) * gather_taken(log_policy, taken)


def clipped_surrogate_loss(
    log_ratios: tf.Tensor, advantages: tf.Tensor, clip: tf.Tensor | float
) -> tf.Tensor:
    """Returns PPO's loss, −min(ρA, clip(ρ, 1 − ε, 1 + ε) A) (Schulman et al. 2017, eq. 7).

    ρ is an action's probability now over that when it was taken, and ε is `clip`. No gradient flows
    into A. log_ratios, advantages: [B] -> [B].
    """
    log_ratios.shape.assert_has_rank(1)
    advantages.shape.assert_has_rank(1)
    ratios, advantages = tf.exp(log_ratios), tf.stop_gradient(advantages)
    clipped = tf.clip_by_value(ratios, 1 - clip, 1 + clip)
    return -tf.minimum(ratios * advantages, clipped * advantages)
