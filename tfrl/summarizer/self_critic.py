"""Self-critical policy gradient (Rennie et al. 2017; Paulus et al. 2018)."""

import functools
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfrl.nn.dropout import Seeds, seeds_of
from tfrl.summarizer.config import RunConfig
from tfrl.summarizer.data import TextBatch
from tfrl.summarizer.decoding import sample
from tfrl.summarizer.objectives import Figures, Key
from tfrl.summarizer.rewards import Reward
from tfrl.summarizer.seq2seq import DecoderOutput, Memory, Seq2Seq, safe_log
from tfrl.text.tokenizer import Batch
from tfrl.text.vocabulary import PAD, START, UNK
from tfrl.training.distribute import Compiler, compiled

_LEAST_WRITABLE = 1e-6  # Below this, 1 − P(special) is rounding.


class Experience(NamedTuple):
    words: Any  # [B, N, T] the samples.
    advantages: Any  # [B, N, T]


class SelfCritic:
    def __init__(
        self,
        model: Seq2Seq,
        config: RunConfig,
        reward: Reward,
        compiler: Compiler = compiled,
    ) -> None:
        self._model = model
        self._reward = reward
        self._config = config.objective.self_critical
        self._samples = config.objective.k
        self._discount = config.critic.gamma
        acting = functools.partial(_act, model, self._samples, self._config.self_critic)
        self._act = compiler(acting)

    def experience(self, page: TextBatch, key: Key) -> tuple[Experience, Figures]:
        words = self._act(page.tensors, seeds_of(key, page.offset, len(page.rows))).numpy()
        paid = self._reward.paid(page, words)
        credit, baseline = np.split(self._credit(paid), [self._samples], 1)
        words, totals = words[:, : self._samples], paid.sum(2)
        figures = {
            "reward": totals[:, : self._samples].mean(),
            "sample_length": (words != PAD).sum(2).mean(),
        }
        if self._config.self_critic:
            credit, figures["greedy_reward"] = credit - baseline, totals[:, -1].mean()
        return Experience(words, credit.astype(np.float32)), figures

    def losses(self, memory: Memory, output: DecoderOutput, experience: Experience) -> tf.Tensor:
        """Samples never hold special tokens, so π is P renormalised without them."""
        words = tf.reshape(experience.words, tf.shape(output.hidden[..., :1]))
        asked = tf.concat([words, tf.zeros_like(words) + tf.constant([UNK, PAD, START])], -1)
        log_p = self._model.log_probs(memory, output, asked, words[..., 0] != PAD)
        writable = tf.maximum(1 - tf.reduce_sum(tf.exp(log_p[..., 1:]), -1), _LEAST_WRITABLE)
        log_policy = log_p[..., 0] - safe_log(writable)
        return -tf.reshape(experience.advantages, tf.shape(log_policy)) * log_policy

    def _credit(self, paid: NDArray[Any]) -> NDArray[Any]:
        """What each word is credited with, from what each was paid. [B, N, T]."""
        if self._config.use_discounted_rewards:
            ahead = np.subtract.outer(*[np.arange(paid.shape[2])] * 2)
            returns = paid @ np.tril(self._discount ** np.abs(ahead))
            norms = np.linalg.norm(returns, axis=2, keepdims=True)
            return np.asarray(returns / np.maximum(norms, 1e-6))
        if self._config.use_intermediate_rewards:
            return paid
        return np.broadcast_to(paid.sum(2, keepdims=True), paid.shape)


def _act(model: Seq2Seq, samples: int, greedy: bool, batch: Batch, seeds: Seeds) -> tf.Tensor:
    return sample(model, model.encode(batch), samples, greedy, batch.target.shape[1], seeds)
