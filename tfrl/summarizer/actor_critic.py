"""Actor-critic training: the actor samples summaries, and follows the Q-values of a remote critic.

A step is `ActorCritic.experience`, and then the update. docs/explanation/critic.md explains the
method. In shapes, B is the batch, N the samples of each article, T a summary's steps, and K the
candidates of a step.
"""

import itertools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tfrl.critic.client import CriticClient
from tfrl.critic.types import Episodes, Estimates, Schema, Status, is_bounded
from tfrl.errors import Interrupted, NotFinite
from tfrl.rl.losses import all_action_loss
from tfrl.summarizer import critic_features
from tfrl.summarizer.config import RunConfig
from tfrl.summarizer.critic_features import MatchIds
from tfrl.summarizer.data import TextBatch
from tfrl.summarizer.decoding import roll_out
from tfrl.summarizer.encoding import repeated
from tfrl.summarizer.objectives import WARM_UP_STREAM, Key, Metrics
from tfrl.summarizer.policy_gradient import PolicyGradient, Sampled, group_advantages, sums_from
from tfrl.summarizer.rewards import Reward, Rewards, at_last_word
from tfrl.summarizer.seq2seq import DecoderOutput, Memory, Seq2Seq, candidate_logits
from tfrl.text.tokenizer import Batch
from tfrl.text.vocabulary import PAD
from tfrl.training.compiling import Compiler, compiled
from tfrl.training.metrics import progress_bar


class Critic(Protocol):
    """The two calls that a step makes. `CriticClient` sends them over gRPC."""

    def estimate(self, episodes: Episodes) -> Estimates: ...

    def add(self, episodes: Episodes) -> Status | None:
        """Adds episodes to the critic's replay. A critic that is only read returns None."""


class Samples(NamedTuple):
    """The actor's summaries of one batch."""

    words: NDArray[np.int32]  # [B, N, T]
    candidates: NDArray[np.int32]  # [B × N, T, K] the words that each step chose among.
    episodes: Episodes  # The same B × N summaries, as the critic sees them.
    rewards: Rewards  # As they were given. `episodes` has rewards only if they are the LCS's.


class Experience(NamedTuple):
    """What the loss needs. Except in `words`, an article's samples lie end to end: M = N × T."""

    words: tf.Tensor  # [B, N, T]
    candidates: tf.Tensor  # [B, M, K]
    taken: tf.Tensor  # [B, M] indices into the candidates.
    q: tf.Tensor  # [B, M, K]
    returns: tf.Tensor  # [B, M]


class ActorCritic(PolicyGradient):
    """The all-action policy gradient, with Q-values from a Double DQN critic."""

    def __init__(
        self,
        model: Seq2Seq,
        config: RunConfig,
        reward: Reward,
        critic: Critic,
        match_ids: MatchIds = tf.identity,
        **options: Any,
    ) -> None:
        super().__init__(model, config, reward, **options)
        self.actor = Actor(model, config, reward, self.parallel.joined, match_ids)
        self.critic = critic

    def experience(self, batch: TextBatch, key: Key) -> tuple[Experience, Metrics]:
        """Samples, asks the critic, and adds to its replay. `step` then updates the actor."""
        samples = self.actor.sample(batch, key)  # Compiled.
        episodes = self._with_rewards(samples)
        q, returns = self.critic.estimate(episodes)  # gRPC.
        status = self.critic.add(episodes)  # gRPC. The server learns meanwhile.
        assert returns is not None
        metrics = self.describe(*_taken(batch, samples)) | _metrics(episodes, q, returns, status)
        if self.start:
            q, returns, metrics["kl"] = self._less_penalty(batch, samples, q, returns)
            metrics["kl_weight"] = self.controller.weight
        return _experience(samples, q, returns), metrics

    def policy_loss(
        self, memory: Memory, output: DecoderOutput, experience: Experience
    ) -> tf.Tensor:
        """Returns − Σ π(a) Q(a) − (G − Q(a_t)) log π(a_t) at each step, [B, M]."""
        log_policy = self.log_policy(memory, output, experience.candidates, experience.words)
        return all_action_loss(log_policy, experience.q, experience.taken, experience.returns)

    def log_policy(
        self, memory: Memory, output: DecoderOutput, ids: tf.Tensor, words: tf.Tensor
    ) -> tf.Tensor:
        """Returns the log-probabilities of the candidates `ids`, renormalised among them."""
        mask = tf.reshape(words, tf.shape(ids)[:2]) != PAD
        return tf.nn.log_softmax(candidate_logits(self.model, memory, output, ids, mask))

    def divergence(self, batch: TextBatch, key: Key) -> float:
        """Returns the mean KL divergence of new samples from the start. It needs no critic."""
        samples = self.actor.sample(batch, key)
        zeros = np.zeros(samples.candidates.shape, np.float32)
        return self._less_penalty(batch, samples, zeros, zeros[..., 0])[2]

    def _with_rewards(self, samples: Samples) -> Episodes:
        """Returns the episodes that the critic learns from.

        The LCS reward was computed with the rollout. Any other is given at a summary's last step.
        """
        if samples.episodes.rewards is not None:
            return samples.episodes
        objective, totals = self.config.objective, self.scaled(samples.rewards.totals)
        if objective.has_groups:
            totals = group_advantages(totals, objective.group_baseline)
        rewards = at_last_word(samples.words, np.nan_to_num(totals)).astype(np.float32)
        return samples.episodes._replace(rewards=rewards.reshape(-1, rewards.shape[2]))

    def _less_penalty(
        self, batch: TextBatch, samples: Samples, q: NDArray[Any], returns: NDArray[Any]
    ) -> tuple[NDArray[Any], NDArray[Any], float]:
        """Takes the KL penalty out of Q and the returns, and also returns the mean divergence.

        The penalty is known for every candidate, so the critic need not learn it.
        """
        assert self.start
        words, episodes = samples.words, samples.episodes
        candidates = samples.candidates.reshape(*words.shape, -1)
        at_start = self.start.log_policy(batch.tensors, words, candidates).reshape(q.shape)
        mask = words.reshape(returns.shape) != PAD
        log_ratios = np.where(mask[..., None], episodes.log_probabilities - at_start, 0)
        divergences = np.sum(np.exp(episodes.log_probabilities) * log_ratios, -1)
        onward = _of_taken(log_ratios, episodes) + sums_from(divergences) - divergences
        weight = np.float32(self.controller.weight)
        return q - weight * log_ratios, returns - weight * onward, float(divergences.sum(1).mean())

    def warm_up(
        self,
        client: CriticClient,
        batches: Callable[[int], list[TextBatch]],
        updates: int | None,
        stop: threading.Event,
    ) -> Status:
        """Sends the frozen actor's samples to the critic until its Q-values are usable.

        It stops at `updates` critic updates if that is given, and otherwise once the server has
        received --critic_warmup_batches batches from any trainer.
        """
        training, objective = self.config.training, self.config.objective
        episodes_per_batch = training.batch_size * objective.k

        def progress(status: Status) -> int:
            return status.updates if updates else status.episodes // episodes_per_batch

        client.open()
        status, goal = client.status(), updates or objective.actor.critic_warmup_batches
        if progress(status) >= goal:
            return status
        with progress_bar("critic alone", goal, "update" if updates else "batch") as bar:
            for number in itertools.count(status.episodes // episodes_per_batch):
                bar.update(min(progress(status), goal) - bar.n)
                if progress(status) >= goal:
                    break
                if stop.is_set():
                    raise Interrupted(
                        "Stopped during the critic's warm-up. Run the same command to continue."
                    )
                # Batches from beyond the run's end, so that training's are new to the critic.
                corpora = batches(training.max_iter + number)
                batch, key = corpora[number % len(corpora)], (training.seed, WARM_UP_STREAM, number)
                samples = self.actor.sample(batch, key)
                status = client.add(self._with_rewards(samples))
        return status


class Actor:
    """Samples summaries, and describes them as the critic's episodes, with their rewards."""

    def __init__(
        self,
        model: Seq2Seq,
        config: RunConfig,
        reward: Reward,
        compiler: Compiler = compiled,
        match_ids: MatchIds = tf.identity,
    ) -> None:
        self._reward, self._samples = reward, config.objective.k
        schema = critic_features.schema(model, config)
        self._act = compiler(
            lambda batch, noise: act(model, schema, self._samples, batch, noise, match_ids)
        )

    def sample(self, batch: TextBatch, key: Key) -> Samples:
        """Draws --k summaries of each article. A row's draws are the same in any worker."""
        rows, steps = batch.tensors.target.shape
        shape = (batch.offset + rows) * self._samples, steps
        noise = np.random.default_rng(key).random(shape, np.float32)[-rows * self._samples :]
        words, candidates, episodes = tf.nest.map_structure(
            lambda x: x if x is None else x.numpy(), self._act(batch.tensors, noise)
        )
        if not (is_bounded(episodes.log_probabilities) and is_bounded(episodes.states)):
            raise NotFinite("The model's outputs are not finite, or far too large. Lower --lr.")
        words = words.reshape(rows, self._samples, steps)
        if episodes.rewards is None:
            rewards = self._reward.score(batch, words)
        else:
            rewards = Rewards(np.where(words != PAD, episodes.rewards.reshape(words.shape), 0.0))
        return Samples(words, candidates, episodes, rewards)


def act(
    model: Seq2Seq,
    schema: Schema,
    samples: int,
    batch: Batch,
    noise: tf.Tensor,
    match_ids: MatchIds = tf.identity,
) -> tuple[tf.Tensor, tf.Tensor, Episodes]:
    """Returns the words, candidates and episodes that uniform `noise` [B × N, T] draws."""
    batch = repeated(model, batch, samples)
    rollout = roll_out(model, model.encode(batch), schema.candidates, noise)
    episodes = critic_features.episodes(schema, batch, rollout, match_ids)
    return rollout.words, rollout.candidates, episodes


def _experience(samples: Samples, q: NDArray[Any], returns: NDArray[Any]) -> Experience:
    rows = len(samples.words)
    arrays = samples.candidates, np.asarray(samples.episodes.taken), q, returns
    return Experience(samples.words, *(x.reshape(rows, -1, *x.shape[2:]) for x in arrays))


def _of_taken(values: NDArray[Any], episodes: Episodes) -> NDArray[Any]:
    """Returns the taken candidate's value [B × N, T], given all the candidates' values."""
    return np.take_along_axis(values, episodes.taken[..., None], -1)[..., 0]


def _taken(batch: TextBatch, samples: Samples) -> tuple[Sampled, NDArray[Any]]:
    """Returns the summaries with their rewards, and the log π of their words [B, N, T]."""
    log_policy = _of_taken(samples.episodes.log_probabilities, samples.episodes)
    return Sampled(batch, samples.words, samples.rewards), log_policy.reshape(samples.words.shape)


def _metrics(
    episodes: Episodes, q: NDArray[Any], returns: NDArray[Any], status: Status | None
) -> Metrics:
    mask, q_taken = np.arange(q.shape[1]) < episodes.lengths[:, None], _of_taken(q, episodes)
    metrics = {"mean_q": q_taken[mask].mean(), "td_error": np.abs(returns - q_taken)[mask].mean()}
    if status:
        metrics |= {"critic_loss": status.loss, "critic_updates": status.updates}
    return metrics
