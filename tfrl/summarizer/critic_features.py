"""A rollout as the critic sees it. docs/critic.md explains each input."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tfrl.critic.types import Episodes, Feature, Schema
from tfrl.rl.losses import gather_taken
from tfrl.summarizer import rewards as lcs
from tfrl.summarizer.config import LCS, RunConfig
from tfrl.summarizer.decoding import Rollout, candidate_count
from tfrl.summarizer.seq2seq import Seq2Seq
from tfrl.text.tokenizer import Batch
from tfrl.text.vocabulary import STOP, UNK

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


class Choices(NamedTuple):
    """M states of each article: a rollout's steps, or a beam's hypotheses."""

    step: tf.Tensor  # [M], or [] for all
    earlier: tf.Tensor  # [B, M, T] the words written so far, and any special token for the rest.
    outputs: tf.Tensor  # [B, M, H]
    candidates: tf.Tensor  # [B, M, K]
    log_policy: tf.Tensor  # [B, M, K]


Values = dict[str, tf.Tensor]  # By feature.


def schema(model: Seq2Seq, config: RunConfig) -> Schema:
    """Only LCS gives every candidate's reward. With any other, nothing is privileged."""
    reward = config.objective.reward.reward_function
    known, is_vocabulary_wide = reward == LCS, config.critic.network.is_vocabulary_wide
    return Schema(
        reward="lcs_f1" if known else reward,
        state_width=model.hidden_size,
        max_steps=config.decoding.lengths.max_dec_steps,
        candidates=candidate_count(model, config.objective.actor.candidates),
        action_count=model.vocab_size * is_vocabulary_wide,
        state_features=tuple(f for f in _STATE_FEATURES if known or not f.privileged),
        candidate_features=tuple(f for f in _CANDIDATE_FEATURES if known or not f.privileged),
        rewards_known=known,
    )


def blind(schema: Schema, source: tf.Tensor, choices: Choices) -> Episodes:
    """A query without a reference."""
    return _query(schema, source, choices, {}, {})


def episodes(
    schema: Schema,
    batch: Batch,
    rollout: Rollout,
    match_ids: Callable[[tf.Tensor], tf.Tensor] = tf.identity,
) -> Episodes:
    """Without `rewards`, unless the schema knows them."""
    step = tf.range(tf.shape(rollout.words)[1])
    earlier = tf.where(step[:, None] > step, rollout.words[:, None], UNK)
    choices = Choices(step, earlier, rollout.outputs, rollout.candidates, rollout.log_policy)
    outcome = {"lengths": rollout.lengths, "taken": rollout.taken}
    if not schema.rewards_known:
        return blind(schema, batch.source, choices)._replace(**outcome)
    matched_batch = batch._replace(source=match_ids(batch.source), target=match_ids(batch.target))
    matched = rollout._replace(
        words=match_ids(rollout.words), candidates=match_ids(rollout.candidates)
    )
    state, candidate, rewards = _privileged(matched_batch, matched, schema.max_steps)
    return _query(schema, batch.source, choices, state, candidate)._replace(
        **outcome, candidate_rewards=rewards, rewards=gather_taken(rewards, rollout.taken)
    )


def _query(
    schema: Schema, source: tf.Tensor, choices: Choices, state: Values, candidate: Values
) -> Episodes:
    candidates, policy, last = choices.candidates, tf.exp(choices.log_policy), schema.max_steps - 1
    state = state | {
        "step": tf.minimum(choices.step, last) / schema.max_steps,
        "stop_probability": tf.reduce_sum(tf.where(candidates == STOP, policy, 0.0), -1),
    }
    candidate = candidate | {
        "probability": policy,
        "log_probability": _LOG_SCALE * choices.log_policy,
        "in_article": _among(candidates, source[:, None, None]),
        "written": _among(candidates, choices.earlier[:, :, None]),
    }
    is_beyond = (candidates >= schema.action_count) & (schema.action_count > 0)
    return Episodes(
        states=_OUTPUT_SCALE * choices.outputs,
        actions=tf.where(is_beyond, UNK, candidates),
        state_features=_stack(state, schema.state_features, candidates[..., 0]),
        candidate_features=_stack(candidate, schema.candidate_features, candidates),
        log_probabilities=choices.log_policy,
        ends=(candidates == STOP) | (choices.step >= last)[..., None],
    )


def _privileged(batch: Batch, rollout: Rollout, steps: int) -> tuple[Values, Values, tf.Tensor]:
    """What the reference tells about states and candidates, and the candidates' rewards."""
    source, reference, candidates = batch.source, batch.target, rollout.candidates
    before, after = lcs.progress(reference, rollout.words, candidates)
    rewards = after.score - before.score[..., None]
    length = lcs.reference_length(reference)[:, None]
    counted = lcs.is_counted(reference)
    in_article = counted & _among(reference, source[:, None])

    def share_left(words: tf.Tensor, progress: lcs.Progress) -> tf.Tensor:
        left = tf.cumsum(tf.pad(tf.cast(words, tf.int32), [[0, 0], [0, 1]]), 1, reverse=True)
        return tf.gather(left / tf.maximum(length, 1), progress.matched_until, batch_dims=1)

    state = {
        "reference_length": length / steps,
        "score": before.score,
        "expected_reward": _REWARD_SCALE * tf.reduce_sum(tf.exp(rollout.log_policy) * rewards, -1),
        "matchable": share_left(counted, before),
        "matchable_in_article": share_left(in_article, before),
    }
    candidate = {
        "in_reference": _among(candidates, reference[:, None, None]) & (candidates != STOP),
        "reward": _REWARD_SCALE * rewards,
        "matchable": share_left(counted, after),
        "matchable_in_article": share_left(in_article, after),
    }
    return state, candidate, rewards


def _among(words: tf.Tensor, others: tf.Tensor) -> tf.Tensor:
    return tf.reduce_any(words[..., None] == others, -1)


def _stack(values: Values, features: tuple[Feature, ...], like: tf.Tensor) -> tf.Tensor:
    """A privileged feature that is not known is zero, and is not read."""
    columns = [
        tf.cast(values.get(f.name, 0) if f.privileged else values[f.name], tf.float32)
        for f in features
    ]
    return tf.stack([tf.broadcast_to(column, tf.shape(like)) for column in columns], -1)
