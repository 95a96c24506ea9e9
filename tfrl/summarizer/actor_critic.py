"""Actor-critic training: the actor samples summaries, and follows the Q-values of a remote critic.

`ActorCritic.step` is the whole step. docs/explanation/critic.md explains the method. In shapes, B
is the batch, N the samples of each article, T a summary's steps, and K the candidates of a step.
"""

import itertools
import threading
from collections.abc import Callable, Sequence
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
from tfrl.summarizer.objectives import WARM_UP_STREAM, Key, Metrics, Objective
from tfrl.summarizer.rewards import Reward
from tfrl.summarizer.seq2seq import DecoderOutput, Memory, Seq2Seq, candidate_logits
from tfrl.text.tokenizer import Batch
from tfrl.text.vocabulary import PAD
from tfrl.training.distribute import Compiler, compiled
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


class Experience(NamedTuple):
    """What the loss needs. Except in `words`, an article's samples lie end to end: M = N × T."""

    words: tf.Tensor  # [B, N, T]
    candidates: tf.Tensor  # [B, M, K]
    taken: tf.Tensor  # [B, M] indices into the candidates.
    q: tf.Tensor  # [B, M, K]
    returns: tf.Tensor  # [B, M]


class ActorCritic(Objective):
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
        super().__init__(model, config, **options)
        self.actor = Actor(model, config, reward, self.parallel.joined, match_ids)
        self.critic = critic

    def step(self, batches: Sequence[TextBatch], step: int) -> Metrics:
        """Samples, asks the critic, adds to its replay, and updates the actor."""
        experiences, metrics = [], []
        with self.cluster.all_or_none():
            for corpus, batch in enumerate(batches):  # Only TransferRL has a second corpus.
                samples = self.actor.sample(batch, self.sampling_key(corpus, step))  # Compiled.
                q, returns = self.critic.estimate(samples.episodes)  # gRPC.
                status = self.critic.add(samples.episodes)  # gRPC. The server learns meanwhile.
                assert returns is not None
                experiences.append(_experience(samples, q, returns))
                metrics.append(_metrics(samples.episodes, q, returns, status))
        return self.update(batches, step, experiences, metrics)  # Compiled: loss and gradients.

    def policy_loss(
        self, memory: Memory, output: DecoderOutput, experience: Experience
    ) -> tf.Tensor:
        """Returns − Σ π(a) Q(a) − (G − Q(a_t)) log π(a_t) at each step, [B, M]."""
        mask = tf.reshape(experience.words, tf.shape(experience.taken)) != PAD
        logits = candidate_logits(self.model, memory, output, experience.candidates, mask)
        return all_action_loss(logits, experience.q, experience.taken, experience.returns)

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
                status = client.add(self.actor.sample(batch, key).episodes)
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
        # The LCS reward is computed with the rollout. Any other is given at a summary's last step.
        if episodes.rewards is None:
            totals = self._reward.compute_rewards(batch, words).sum(2).reshape(-1, 1)
            is_last = np.arange(steps) == episodes.lengths[:, None] - 1
            episodes = episodes._replace(rewards=(totals * is_last).astype(np.float32))
        return Samples(words, candidates, episodes)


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


def _metrics(
    episodes: Episodes, q: NDArray[Any], returns: NDArray[Any], status: Status | None
) -> Metrics:
    lengths, taken, rewards = map(np.asarray, (episodes.lengths, episodes.taken, episodes.rewards))
    mask = np.arange(q.shape[1]) < lengths[:, None]
    q_taken = np.take_along_axis(q, taken[..., None], -1)[..., 0]
    metrics = {
        "reward": rewards[mask].sum() / len(mask),
        "sample_length": lengths.mean(),
        "mean_q": q_taken[mask].mean(),
        "td_error": np.abs(returns - q_taken)[mask].mean(),
    }
    if status:
        metrics |= {"critic_loss": status.loss, "critic_updates": status.updates}
    return metrics
