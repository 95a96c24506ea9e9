"""Turns the actor's samples into the critic's episodes. See docs/explanation/critic.md.

A *privileged* feature depends on the reference summary, so only training can supply it. In shapes,
B is the batch, M an article's states, T the steps, K a state's candidates, and H the states' width.
"""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tfrl.critic.types import Episodes, Feature, Schema
from tfrl.rl.losses import gather_taken
from tfrl.summarizer.config import LCS, RunConfig
from tfrl.summarizer.decoding import Rollout, candidate_count
from tfrl.summarizer.rewards import Progress, is_counted, progress, reference_length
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
_HIDDEN_SCALE, _REWARD_SCALE, _LOG_SCALE = 0.1, 5.0, 0.2
_MAX_NAME_LENGTH = 256  # That a server takes.


class DecoderStates(NamedTuple):
    """M decoder states of each article: a rollout's steps, or a beam's hypotheses."""

    step: tf.Tensor  # [M], or [] if all are at one step.
    prefixes: tf.Tensor  # [B, M, T] the tokens written so far, and any special token for the rest.
    hidden: tf.Tensor  # [B, M, H]
    candidates: tf.Tensor  # [B, M, K]
    log_policy: tf.Tensor  # [B, M, K]


MatchIds = Callable[[tf.Tensor], tf.Tensor]  # A tokenizer's `match_ids`.
_Features = dict[str, tf.Tensor]  # The values of features, by their names.


def schema(model: Seq2Seq, config: RunConfig) -> Schema:
    """Returns the description of this run's episodes, which the critic is built from.

    Only the LCS reward is known for every candidate. With any other, no feature is privileged.
    """
    reward = config.objective.reward.name
    is_lcs = reward == LCS
    return Schema(
        reward="lcs_f1" if is_lcs else reward[:_MAX_NAME_LENGTH],
        state_width=model.hidden_size,
        max_steps=config.decoding.lengths.max_dec_steps,
        candidates=candidate_count(model, config.objective.actor.candidates),
        action_count=model.vocab_size if config.critic.network.is_vocabulary_wide else 0,
        state_features=tuple(f for f in _STATE_FEATURES if is_lcs or not f.privileged),
        candidate_features=tuple(f for f in _CANDIDATE_FEATURES if is_lcs or not f.privileged),
        rewards_known=is_lcs,
    )


def episodes(
    schema: Schema, batch: Batch, rollout: Rollout, match_ids: MatchIds = tf.identity
) -> Episodes:
    """Returns a rollout's episodes, which lack `rewards` unless the schema knows them.

    `match_ids` is the tokenizer's. Tokens are compared with the reference through it.
    """
    query = rollout_query(schema, batch, rollout, match_ids)
    rewards = gather_taken(query.candidate_rewards, rollout.taken) if schema.rewards_known else None
    return query._replace(lengths=rollout.lengths, taken=rollout.taken, rewards=rewards)


def rollout_query(schema: Schema, batch: Batch, rollout: Rollout, match_ids: MatchIds) -> Episodes:
    """Returns a query about each step of a rollout, which does not say what was taken there."""
    step = tf.range(tf.shape(rollout.words)[1])
    prefixes = tf.where(step[:, None] > step, rollout.words[:, None], UNK)
    states = DecoderStates(step, prefixes, rollout.hidden, rollout.candidates, rollout.log_policy)
    if not schema.rewards_known:
        return states_query(schema, batch.source, states)
    rewards, of_state, of_candidate = _rewards_and_privileged_features(
        batch, rollout, schema.max_steps, match_ids
    )
    query = states_query(schema, batch.source, states, of_state, of_candidate)
    return query._replace(candidate_rewards=rewards)


def states_query(
    schema: Schema,
    source: tf.Tensor,
    states: DecoderStates,
    of_state: _Features | None = None,
    of_candidate: _Features | None = None,
) -> Episodes:
    """Returns a query about `states` of the articles `source` [B, S].

    `of_state` and `of_candidate` are the privileged features, if the reference is known.
    """
    candidates, policy, last = states.candidates, tf.exp(states.log_policy), schema.max_steps - 1
    of_state = (of_state or {}) | {
        "step": tf.minimum(states.step, last) / schema.max_steps,
        "stop_probability": tf.reduce_sum(tf.where(candidates == STOP, policy, 0.0), -1),
    }
    of_candidate = (of_candidate or {}) | {
        "probability": policy,
        "log_probability": _LOG_SCALE * states.log_policy,
        "in_article": _is_in(candidates, source[:, None, None]),
        "written": _is_in(candidates, states.prefixes[:, :, None]),
    }
    is_beyond = (candidates >= schema.action_count) & (schema.action_count > 0)
    return Episodes(
        states=_HIDDEN_SCALE * states.hidden,
        actions=tf.where(is_beyond, UNK, candidates),
        state_features=_stack(of_state, schema.state_features, candidates[..., 0]),
        candidate_features=_stack(of_candidate, schema.candidate_features, candidates),
        log_probabilities=states.log_policy,
        ends=(candidates == STOP) | (states.step >= last)[..., None],
    )


def _rewards_and_privileged_features(
    batch: Batch, rollout: Rollout, steps: int, match_ids: MatchIds
) -> tuple[tf.Tensor, _Features, _Features]:
    """Returns each candidate's LCS reward, and the privileged features of states and candidates."""
    source, reference = match_ids(batch.source), match_ids(batch.target)
    candidates = match_ids(rollout.candidates)
    before, after = progress(reference, match_ids(rollout.words), candidates)
    rewards = after.score - before.score[..., None]
    length = reference_length(reference)[:, None]
    counted = is_counted(reference)
    in_article = counted & _is_in(reference, source[:, None])

    def share_left(mask: tf.Tensor, match: Progress) -> tf.Tensor:
        """Returns the share of the reference that is in `mask` and comes after the last match."""
        left = tf.cumsum(tf.pad(tf.cast(mask, tf.int32), [[0, 0], [0, 1]]), 1, reverse=True)
        return tf.gather(left / tf.maximum(length, 1), match.matched_until, batch_dims=1)

    of_state = {
        "reference_length": length / steps,
        "score": before.score,
        "expected_reward": _REWARD_SCALE * tf.reduce_sum(tf.exp(rollout.log_policy) * rewards, -1),
        "matchable": share_left(counted, before),
        "matchable_in_article": share_left(in_article, before),
    }
    of_candidate = {
        "in_reference": _is_in(candidates, reference[:, None, None]) & (candidates != STOP),
        "reward": _REWARD_SCALE * rewards,
        "matchable": share_left(counted, after),
        "matchable_in_article": share_left(in_article, after),
    }
    return rewards, of_state, of_candidate


def _is_in(words: tf.Tensor, others: tf.Tensor) -> tf.Tensor:
    return tf.reduce_any(words[..., None] == others, -1)


def _stack(values: _Features, features: tuple[Feature, ...], like: tf.Tensor) -> tf.Tensor:
    """Stacks the features on a last axis. An unknown privileged one is zero, and is not read."""
    columns = [
        tf.cast(values.get(f.name, 0) if f.privileged else values[f.name], tf.float32)
        for f in features
    ]
    return tf.stack([tf.broadcast_to(column, tf.shape(like)) for column in columns], -1)
