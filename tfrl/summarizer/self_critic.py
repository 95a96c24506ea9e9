"""Self-critical policy gradient (Rennie et al. 2017; Paulus et al. 2018).

A sample's advantage is its reward less that of the greedy summary. In shapes, B is the batch, N the
samples of each article, and T a summary's steps.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfrl.nn.dropout import Seeds, seeds_of
from tfrl.summarizer.config import RunConfig
from tfrl.summarizer.data import TextBatch
from tfrl.summarizer.decoding import sample
from tfrl.summarizer.objectives import Key, Metrics, Objective
from tfrl.summarizer.rewards import Reward
from tfrl.summarizer.seq2seq import DecoderOutput, Memory, Seq2Seq, safe_log
from tfrl.text.tokenizer import Batch
from tfrl.text.vocabulary import PAD, START, UNK

_LEAST_WRITABLE = 1e-6  # Below this, 1 − P(special tokens) is rounding error.


class Experience(NamedTuple):
    """What the loss needs."""

    words: tf.Tensor  # [B, N, T] the samples.
    advantages: tf.Tensor  # [B, N, T]


class SelfCritic(Objective):
    """REINFORCE, with the greedy summary's reward as its baseline."""

    def __init__(self, model: Seq2Seq, config: RunConfig, reward: Reward, **options: Any) -> None:
        super().__init__(model, config, **options)
        self._reward = reward
        self._settings, self._samples = config.objective.self_critical, config.objective.k
        self._act = self.parallel.joined(self._sample)

    def step(self, batches: Sequence[TextBatch], step: int) -> Metrics:
        """Samples, computes the advantages, and updates the model."""
        with self.cluster.all_or_none():
            results = [
                self.experience(batch, self.sampling_key(corpus, step))
                for corpus, batch in enumerate(batches)  # Only TransferRL has a second corpus.
            ]
        experiences, metrics = zip(*results, strict=True)
        return self.update(batches, step, experiences, metrics)

    def experience(self, batch: TextBatch, key: Key) -> tuple[Experience, Metrics]:
        """Returns --k samples of each article with their advantages, and the metrics to log."""
        # With a baseline, the greedy summary comes after the samples.
        words = self._act(batch.tensors, seeds_of(key, batch.offset, len(batch.rows))).numpy()
        rewards = self._reward.compute_rewards(batch, words)
        advantages, baseline = np.split(self._returns(rewards), [self._samples], 1)
        words, totals = words[:, : self._samples], rewards.sum(2)
        metrics = {
            "reward": totals[:, : self._samples].mean(),
            "sample_length": (words != PAD).sum(2).mean(),
        }
        if self._settings.self_critic:
            advantages = advantages - baseline
            metrics["greedy_reward"] = totals[:, -1].mean()
        return Experience(words, advantages.astype(np.float32)), metrics

    def policy_loss(
        self, memory: Memory, output: DecoderOutput, experience: Experience
    ) -> tf.Tensor:
        """Returns − advantage × log π(word) at each step, [B, N × T].

        Samples never hold special tokens, so π is P renormalised without them.
        """
        words = tf.reshape(experience.words, tf.shape(output.hidden[..., :1]))
        ids = tf.concat([words, tf.zeros_like(words) + tf.constant([UNK, PAD, START])], -1)
        log_probs = self.model.log_probs(memory, output, ids, words[..., 0] != PAD)
        writable = tf.maximum(1 - tf.reduce_sum(tf.exp(log_probs[..., 1:]), -1), _LEAST_WRITABLE)
        log_policy = log_probs[..., 0] - safe_log(writable)
        return -tf.reshape(experience.advantages, tf.shape(log_policy)) * log_policy

    def _sample(self, batch: Batch, seeds: Seeds) -> tf.Tensor:
        memory, steps = self.model.encode(batch), batch.target.shape[1]
        return sample(self.model, memory, self._samples, self._settings.self_critic, steps, seeds)

    def _returns(self, rewards: NDArray[Any]) -> NDArray[Any]:
        """Returns what each word is credited with, given each word's reward. Both are [B, N, T]."""
        if self._settings.use_discounted_rewards:
            steps = np.arange(rewards.shape[2])
            returns = rewards @ np.tril(self.config.critic.gamma ** np.abs(steps[:, None] - steps))
            norms = np.linalg.norm(returns, axis=2, keepdims=True)
            return np.asarray(returns / np.maximum(norms, 1e-6))
        if self._settings.use_intermediate_rewards:
            return rewards
        return np.broadcast_to(rewards.sum(2, keepdims=True), rewards.shape)
