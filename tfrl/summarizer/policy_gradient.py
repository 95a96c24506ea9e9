"""What self-critic and actor-critic share: scaled rewards, baselines, the KL penalty and metrics.

docs/explanation/objectives.md gives the equations. In shapes, B is the batch, N the samples of each
article, and T a summary's steps. A summary's reward is NaN if no reward function applies to it.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfrl.summarizer.config import RunConfig
from tfrl.summarizer.data import TextBatch
from tfrl.summarizer.kl_penalty import KlController, StartingModel
from tfrl.summarizer.objectives import Experience, Metrics, Objective
from tfrl.summarizer.rewards import Floats, Reward, Rewards, mean_of_scored
from tfrl.summarizer.seq2seq import DecoderOutput, Memory, Seq2Seq
from tfrl.text.vocabulary import PAD
from tfrl.training.checkpoints import Arrays

# Scaled rewards have about the deviation of ROUGE-L, for which the other defaults were chosen.
REWARD_DEVIATION = 0.25
_MAX_DEVIATIONS = 10.0  # A scaled reward is clipped this far from the mean.
_ROUNDING = 1e-12  # Rewards that differ by a smaller share of their size are equal.
_SHOWN_ARTICLES, _SHOWN_CHARACTERS = 2, 500


class Sampled(NamedTuple):
    """A batch with the summaries that were drawn for it."""

    batch: TextBatch
    words: NDArray[np.int32]  # [B, N, T]
    rewards: Rewards


class PolicyGradient(Objective):
    """The base of the objectives that learn from the rewards of their own samples.

    Args:
        model: The network to train.
        config: The run's settings.
        reward: What scores the samples.
        start: The weights at the first RL step, by path. Only the KL penalty needs them.
        **options: Those of `Objective`.
    """

    def __init__(
        self,
        model: Seq2Seq,
        config: RunConfig,
        reward: Reward,
        start: Arrays | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, config, **options)
        self.reward, self._safety = reward, config.objective.safety
        self.scale, self.controller = RewardScale(), KlController(self._safety)
        self.start: StartingModel | None = None
        self._latest: Sampled | None = None
        if self._safety.normalize_rewards:
            self.variables += self.scale.variables
        if self._safety.kl_weight:
            assert start is not None
            self.start = StartingModel(model, start, self.log_policy, self.parallel)
            self.variables += self.controller.variables

    def log_policy(
        self, memory: Memory, output: DecoderOutput, ids: tf.Tensor, words: tf.Tensor
    ) -> tf.Tensor:
        """Returns what the sampler's log π is for `ids` [B, N × T, K], along `words` [B, N, T]."""
        raise NotImplementedError

    def experience(self, batch: TextBatch, key: tuple[int, ...]) -> tuple[Experience, Metrics]:
        """Samples --k summaries of each article. Returns what the loss needs, and the metrics."""
        raise NotImplementedError

    def begin_step(self, step: int) -> float:
        self.controller.begin_step((step + 1) / self.config.training.max_iter)
        return self.controller.learning_rate_share

    def step(self, batches: Sequence[TextBatch], step: int) -> Metrics:
        """Samples and scores summaries, updates the model, and then adapts the scale and weight."""
        self.reward.begin_step(step, self.config.training.max_iter)
        with self.cluster.all_or_none():
            results = [
                self.experience(batch, self.sampling_key(corpus, step))
                for corpus, batch in enumerate(batches)  # Only TransferRL has a second corpus.
            ]
        experiences, sample_metrics = zip(*results, strict=True)
        pooled = [self._pooled_over_workers(each) for each in sample_metrics]
        metrics = self.update(batches, step, experiences, pooled)
        if self.optimizer and math.isfinite(metrics["gradient_norm"]):
            if self._safety.normalize_rewards:
                self.scale.update(metrics["reward"], metrics["reward_std"])
            if self.start:
                self.controller.update(metrics["kl"])
        return metrics | self.reward.context.metrics

    def _pooled_over_workers(self, metrics: Metrics) -> Metrics:
        """Returns the whole batch's values of the metrics that are not means over articles."""
        if self.cluster.workers == 1:
            return metrics
        own = {name: metrics[name] for name in ("reward", "reward_calls", "sample_length")}
        own["square"] = metrics["reward"] ** 2 + metrics["reward_std"] ** 2
        own["nats"] = metrics["entropy"] * metrics["sample_length"]
        means = self.cluster.mean_of_workers(own)
        return metrics | {
            "reward_std": math.sqrt(max(means["square"] - means["reward"] ** 2, 0)),
            "reward_calls": means["reward_calls"] * self.cluster.workers,
            "entropy": means["nats"] / means["sample_length"],
        }

    def scaled(self, totals: Floats) -> Floats:
        """Returns summaries' rewards on the scale that the loss and the critic expect."""
        return self.scale.scaled(totals) if self._safety.normalize_rewards else totals

    def describe(self, sampled: Sampled, log_policy: NDArray[Any]) -> Metrics:
        """Returns the samples' metrics, given each word's log π, and keeps them for the table."""
        self._latest = sampled
        _, words, rewards = sampled
        totals, mask = rewards.totals[:, : words.shape[1]], words != PAD
        mean = mean_of_scored(totals)
        metrics = {
            "reward": mean,
            "reward_std": math.sqrt(mean_of_scored((totals - mean) ** 2)),
            "reward_calls": rewards.totals.size,
            "sample_length": mask.sum(2).mean(),
            "entropy": -log_policy[mask].mean(),
        }
        if words.shape[1] > 1:
            metrics["equal_reward_share"] = np.mean(~_varies(totals))
        for name, values in rewards.by_name.items():
            metrics[f"reward/{name}"] = mean_of_scored(values[:, : words.shape[1]])
            metrics[f"reward_seconds/{name}"] = rewards.seconds[name]
        return metrics

    def sample_table(self) -> list[dict[str, Any]]:
        """Returns a row for each of the latest samples of a few articles."""
        if not self._latest:
            return []
        batch, words, rewards = self._latest
        rows, extras = [], self.reward.context.extras
        groups = zip(batch.examples[:_SHOWN_ARTICLES], batch.detokenize_all(words), strict=False)
        for row, (example, summaries) in enumerate(groups):
            for n, summary in enumerate(summaries):
                values = {name: x[row, n] for name, x in rewards.by_metric().items()}
                index = row * rewards.totals.shape[1] + n
                rows.append(
                    {"article": example.article[:_SHOWN_CHARACTERS], "summary": summary.text}
                    | {name: None if np.isnan(x) else float(x) for name, x in values.items()}
                    | {f"user/{name}": x[index] for name, x in extras.items() if index < len(x)}
                )
        return rows


class RewardScale:
    """The mean and the variance of all the rewards so far, with which it scales new ones."""

    def __init__(self) -> None:
        # The number of batches, the mean, and the variance.
        self._moments = keras.Variable(
            np.zeros(3), dtype="float64", trainable=False, name="reward_moments"
        )
        self.variables = [self._moments]

    def scaled(self, totals: Floats) -> Floats:
        """Returns rewards with mean 0 and a fixed deviation, as if `update` had taken them in."""
        own_mean = mean_of_scored(totals)
        _, mean, variance = self._with(own_mean, mean_of_scored((totals - own_mean) ** 2))
        if (deviation := math.sqrt(variance)) <= _ROUNDING * abs(mean):
            return 0 * totals
        standardized = np.clip((totals - mean) / deviation, -_MAX_DEVIATIONS, _MAX_DEVIATIONS)
        return np.asarray(REWARD_DEVIATION * standardized)

    def update(self, mean: float, deviation: float) -> None:
        """Takes in a batch's rewards."""
        self._moments.assign(np.array(self._with(mean, deviation**2)))

    def _with(self, new_mean: float, new_variance: float) -> tuple[float, float, float]:
        count, mean, variance = self._moments.numpy().tolist()
        if math.isnan(new_mean):
            return count, mean, variance
        share, gap = 1 / (count + 1), new_mean - mean
        variance += share * (new_variance - variance) + share * (1 - share) * gap**2
        return count + 1, mean + share * gap, variance


def group_advantages(totals: Floats, baseline: str) -> Floats:
    """Scores each summary against the others of its article. `totals` and the result are [B, N].

    "rloo" subtracts the others' mean (Kool et al. 2019; Ahmadian et al. 2024). "grpo" subtracts the
    group's mean, and divides by its deviation (Shao et al. 2024). A summary that has no reward, or
    no other to be compared with, gets 0.
    """
    is_scored = ~np.isnan(totals) & _varies(totals)[:, None]
    count = np.maximum(is_scored.sum(1, keepdims=True), 2)
    mean = np.where(is_scored, totals, 0).sum(1, keepdims=True) / count
    centered = np.where(is_scored, totals - mean, 0)
    if baseline == "rloo":
        return np.asarray(centered * count / (count - 1))
    deviation = np.sqrt((centered**2).sum(1, keepdims=True) / (count - 1))
    return np.asarray(REWARD_DEVIATION * centered / np.where(deviation > 0, deviation, 1))


def _varies(totals: Floats) -> NDArray[np.bool_]:
    """Tells whether an article's scored summaries have different rewards, [B]."""
    low, high = np.fmin.reduce(totals, 1), np.fmax.reduce(totals, 1)
    return np.asarray(high - low > _ROUNDING * np.abs(high))


def sums_from(values: NDArray[Any]) -> NDArray[Any]:
    """Returns the sum of each step's value and all later ones, along the last axis."""
    return np.flip(np.cumsum(np.flip(values, -1), -1), -1)
