"""A rollout as the critic sees it. docs/critic.md explains each input."""

import tensorflow as tf

from tfrl.critic.episodes import Episodes, Feature, Schema
from tfrl.rl.actions import of_taken
from tfrl.summarizer import lcs
from tfrl.summarizer.config import RunConfig
from tfrl.summarizer.model import PointerGenerator
from tfrl.summarizer.sampling import Rollout, candidate_count
from tfrl.text.encoder import Batch
from tfrl.text.special import STOP

_STATE_FEATURES = (
    Feature("step"),
    Feature("stop_probability"),
    Feature("reference_length", privileged=True),
    Feature("score", privileged=True),
    Feature("expected_reward", privileged=True),
    Feature("matchable", privileged=True),
    Feature("matchable_in_article", privileged=True),
)
_CANDIDATE_FEATURES = (
    Feature("probability"),
    Feature("log_probability"),
    Feature("in_article"),
    Feature("written"),
    Feature("in_reference", privileged=True),
    Feature("reward", privileged=True),
    Feature("matchable", privileged=True),
    Feature("matchable_in_article", privileged=True),
)
# These bring each input to about unit size.
_OUTPUT_SCALE, _REWARD_SCALE, _LOG_SCALE = 0.1, 5.0, 0.2


def schema(model: PointerGenerator, config: RunConfig) -> Schema:
    return Schema(
        reward="lcs_f1",
        state_width=config.model.architecture.hidden_dim,
        max_steps=config.decoding.lengths.max_dec_steps,
        candidates=candidate_count(model, config.actor.candidates),
        state_features=_STATE_FEATURES,
        candidate_features=_CANDIDATE_FEATURES,
        rewards_known=True,
    )


def episodes(batch: Batch, rollout: Rollout) -> Episodes:
    """The rollout must span `max_dec_steps`."""
    source, reference = batch
    candidates, log_policy = rollout.candidates, rollout.log_policy
    policy = tf.exp(log_policy)
    steps = tf.shape(candidates)[1]
    step = tf.range(steps)
    before, after = lcs.progress(reference, rollout.words, candidates)
    rewards = after.score - before.score[..., None]

    length = lcs.reference_length(reference)[:, None]
    counted = lcs.is_counted(reference)
    in_article = counted & _among(reference, source[:, None])

    def share_left(words: tf.Tensor, progress: lcs.Progress) -> tf.Tensor:
        left = tf.cumsum(tf.pad(tf.cast(words, tf.int32), [[0, 0], [0, 1]]), 1, reverse=True)
        return tf.gather(left / tf.maximum(length, 1), progress.matched_until, batch_dims=1)

    earlier = tf.where(step[:, None] > step, rollout.words[:, None], -1)  # [B, T, T]
    state = {
        "step": step / steps,
        "stop_probability": tf.reduce_sum(tf.where(candidates == STOP, policy, 0.0), -1),
        "reference_length": length / steps,
        "score": before.score,
        "expected_reward": _REWARD_SCALE * tf.reduce_sum(policy * rewards, -1),
        "matchable": share_left(counted, before),
        "matchable_in_article": share_left(in_article, before),
    }
    candidate = {
        "probability": policy,
        "log_probability": _LOG_SCALE * log_policy,
        "in_article": _among(candidates, source[:, None, None]),
        "written": _among(candidates, earlier[:, :, None]),
        "in_reference": _among(candidates, reference[:, None, None]) & (candidates != STOP),
        "reward": _REWARD_SCALE * rewards,
        "matchable": share_left(counted, after),
        "matchable_in_article": share_left(in_article, after),
    }
    return Episodes(
        states=_OUTPUT_SCALE * rollout.outputs,
        actions=candidates,
        state_features=_stack(state, _STATE_FEATURES, rollout.words),
        candidate_features=_stack(candidate, _CANDIDATE_FEATURES, candidates),
        log_probabilities=log_policy,
        ends=(candidates == STOP) | (step == steps - 1)[:, None],
        candidate_rewards=rewards,
        lengths=rollout.lengths,
        taken=rollout.taken,
        rewards=of_taken(rewards, rollout.taken),
    )


def _among(words: tf.Tensor, others: tf.Tensor) -> tf.Tensor:
    return tf.reduce_any(words[..., None] == others, -1)


def _stack(
    values: dict[str, tf.Tensor], features: tuple[Feature, ...], like: tf.Tensor
) -> tf.Tensor:
    columns = [tf.cast(values[feature.name], tf.float32) for feature in features]
    return tf.stack([tf.broadcast_to(column, tf.shape(like)) for column in columns], -1)
