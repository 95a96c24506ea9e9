"""Policy gradients whose baseline is made of the model's own summaries, and needs no critic.

A sample's advantage is its reward less that of the greedy summary (Rennie et al. 2017; Paulus et
al. 2018), or with --group_baseline less those of the article's other samples. In shapes, B is the
batch, N the samples of each article, and T a summary's steps.
"""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfrl.nn.dropout import Seeds, seeds_of
from tfrl.summarizer.config import RunConfig
from tfrl.summarizer.data import TextBatch
from tfrl.summarizer.decoding import sample
from tfrl.summarizer.objectives import Key, Metrics
from tfrl.summarizer.policy_gradient import PolicyGradient, Sampled, group_advantages, sums_from
from tfrl.summarizer.rewards import Floats, Reward, Rewards, at_last_word, mean_of_scored
from tfrl.summarizer.seq2seq import DecoderOutput, Memory, Seq2Seq, safe_log
from tfrl.text.tokenizer import Batch
from tfrl.text.vocabulary import PAD, START, UNK

_LEAST_WRITABLE = 1e-6  # Below this, 1 − P(special tokens) is rounding error.


class Experience(NamedTuple):
    """What the loss needs."""

    words: tf.Tensor  # [B, N, T] the samples.
    advantages: tf.Tensor  # [B, N, T]


class SelfCritic(PolicyGradient):
    """REINFORCE, with the greedy summary's reward or the other samples' as its baseline."""

    def __init__(self, model: Seq2Seq, config: RunConfig, reward: Reward, **options: Any) -> None:
        super().__init__(model, config, reward, **options)
        self._settings, self._samples = config.objective.self_critical, config.objective.k
        self._has_greedy = self._settings.self_critic and not config.objective.has_groups
        self._act = self.parallel.joined(self._sample)

    def experience(self, batch: TextBatch, key: Key) -> tuple[Experience, Metrics]:
        """Returns --k samples of each article with their advantages, and the metrics to log."""
        # Any greedy summary comes after the samples.
        seeds = seeds_of(key, batch.offset, len(batch.rows))
        words, log_policy = (x.numpy() for x in self._act(batch.tensors, seeds))
        rewards = self.reward.score(batch, words)
        advantages = self._advantages(words, rewards)
        words, log_policy = words[:, : self._samples], log_policy[:, : self._samples]
        metrics = self.describe(Sampled(batch, words, rewards), log_policy)
        if self._has_greedy:
            metrics["greedy_reward"] = mean_of_scored(rewards.totals[:, -1])
        if self.start:  # Each word is charged for its own log-ratio, and for all later ones.
            at_start = self.start.log_policy(batch.tensors, words, words[..., None])[..., 0]
            log_ratios = np.where(words != PAD, log_policy - at_start, 0)
            advantages = advantages - self.controller.weight * sums_from(log_ratios)
            metrics |= {"kl": log_ratios.sum(2).mean(), "kl_weight": self.controller.weight}
        return Experience(words, advantages.astype(np.float32)), metrics

    def policy_loss(
        self, memory: Memory, output: DecoderOutput, experience: Experience
    ) -> tf.Tensor:
        """Returns − advantage × log π(word) at each step, [B, N × T]."""
        ids = tf.reshape(experience.words, tf.shape(output.hidden[..., :1]))
        log_policy = self.log_policy(memory, output, ids, experience.words)[..., 0]
        return -tf.reshape(experience.advantages, tf.shape(log_policy)) * log_policy

    def log_policy(
        self, memory: Memory, output: DecoderOutput, ids: tf.Tensor, words: tf.Tensor
    ) -> tf.Tensor:
        """Samples never hold special tokens, so π is P renormalised without them. K is 1."""
        with_special = tf.concat([ids, tf.zeros_like(ids) + tf.constant([UNK, PAD, START])], -1)
        log_probs = self.model.log_probs(memory, output, with_special, ids[..., 0] != PAD)
        special = tf.reduce_sum(tf.exp(log_probs[..., 1:]), -1, keepdims=True)
        return log_probs[..., :1] - safe_log(tf.maximum(1 - special, _LEAST_WRITABLE))

    def _sample(self, batch: Batch, seeds: Seeds) -> tuple[tf.Tensor, tf.Tensor]:
        memory, steps = self.model.encode(batch), batch.target.shape[1]
        return sample(self.model, memory, self._samples, self._has_greedy, steps, seeds)

    def _advantages(self, words: NDArray[np.int32], rewards: Rewards) -> Floats:
        """Returns the advantage of each word of the samples, [B, N, T]."""
        objective, totals = self.config.objective, self.scaled(rewards.totals)
        if objective.has_groups:
            advantages = group_advantages(totals, objective.group_baseline)
            return np.broadcast_to(advantages[..., None], words.shape)
        is_scaled = objective.safety.normalize_rewards
        returns = self._returns(at_last_word(words, totals) if is_scaled else rewards.per_word)
        advantages, baseline = np.split(returns, [self._samples], 1)
        # Without the reward of a sample or of its baseline, nothing is known about it.
        return np.nan_to_num(advantages - baseline if self._has_greedy else advantages)

    def _returns(self, rewards: Floats) -> Floats:
        """Returns what each word is credited with, given each word's reward. Both are [B, N, T]."""
        if self._settings.use_discounted_rewards:
            steps = np.arange(rewards.shape[2])
            returns = rewards @ np.tril(self.config.critic.gamma ** np.abs(steps[:, None] - steps))
            norms = np.linalg.norm(returns, axis=2, keepdims=True)
            return np.asarray(returns / np.maximum(norms, 1e-6))
        if self._settings.use_intermediate_rewards:
            return rewards
        return np.broadcast_to(rewards.sum(2, keepdims=True), rewards.shape)
