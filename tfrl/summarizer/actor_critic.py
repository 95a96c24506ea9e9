"""The actor: it samples summaries, and describes them as the critic's episodes.

The actor-critic step: sample, ask the critic, teach it, and follow its Q-values.

Feeding the critic from the frozen actor, before training or as a job of its own.
"""

import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfrl.critic.client import CriticClient
from tfrl.critic.types import Episodes, Estimates, Schema, Status, is_bounded
from tfrl.errors import Interrupted, NotFinite
from tfrl.rl.losses import all_action_loss
from tfrl.summarizer import critic_features
from tfrl.summarizer.config import RunConfig
from tfrl.summarizer.data import TextBatch
from tfrl.summarizer.decoding import roll_out
from tfrl.summarizer.objectives import WARM_UP, Figures, Key
from tfrl.summarizer.rewards import Reward
from tfrl.summarizer.seq2seq import DecoderOutput, Memory, Seq2Seq
from tfrl.text.tokenizer import Batch
from tfrl.text.vocabulary import PAD
from tfrl.training.distribute import Compiler, compiled
from tfrl.training.metrics import progress_bar


class Samples(NamedTuple):
    words: Any  # [B, N, T]
    candidates: Any  # [B × N, T, K]
    episodes: Episodes  # B × N of them.


class Actor:
    def __init__(
        self,
        model: Seq2Seq,
        config: RunConfig,
        reward: Reward,
        compiler: Compiler = compiled,
        match_ids: Callable[[tf.Tensor], tf.Tensor] = tf.identity,
    ) -> None:
        self.model, self._reward, self._samples = model, reward, config.objective.k
        acting = functools.partial(
            act, model, critic_features.schema(model, config), self._samples, match_ids=match_ids
        )
        self._act = compiler(acting)

    def sample(self, page: TextBatch, key: Key) -> Samples:
        count, steps = page.tensors.target.shape
        shape = (page.offset + count) * self._samples, steps
        noise = np.random.default_rng(key).random(shape, np.float32)[-count * self._samples :]
        words, candidates, episodes = tf.nest.map_structure(
            lambda x: x if x is None else x.numpy(), self._act(page.tensors, noise)
        )
        if not (is_bounded(episodes.log_probabilities) and is_bounded(episodes.states)):
            raise NotFinite("The model's outputs are not finite, or far too large. Lower --lr.")
        words = words.reshape(count, self._samples, steps)
        if episodes.rewards is None:  # It is paid at the last step.
            totals = self._reward.paid(page, words).sum(2).reshape(-1, 1)
            is_last = np.arange(steps) == episodes.lengths[:, None] - 1
            episodes = episodes._replace(rewards=(totals * is_last).astype(np.float32))
        return Samples(words, candidates, episodes)


def act(
    model: Seq2Seq,
    schema: Schema,
    samples: int,
    batch: Batch,
    noise: tf.Tensor,
    match_ids: Callable[[tf.Tensor], tf.Tensor] = tf.identity,
) -> tuple[tf.Tensor, tf.Tensor, Episodes]:
    batch = Batch(*(tf.repeat(x, samples, 0) for x in batch))
    rollout = roll_out(model, model.encode(batch), schema.candidates, noise)
    return (
        rollout.words,
        rollout.candidates,
        critic_features.episodes(schema, batch, rollout, match_ids),
    )


class Experience(NamedTuple):
    words: Any  # [B, N, T] the samples. The rest lay them end to end, as M = N × T steps.
    candidates: Any  # [B, M, K]
    taken: Any  # [B, M]
    q: Any  # [B, M, K]
    returns: Any  # [B, M]


@dataclasses.dataclass(frozen=True)
class ActorCritic:
    actor: Actor
    estimate: Callable[[Episodes], Estimates]
    teach: Callable[[Episodes], Status] | None = None  # Validation only asks.

    def experience(self, page: TextBatch, key: Key) -> tuple[Experience, Figures]:
        """Plain Python: one compiled rollout, and two calls to the server."""
        words, candidates, episodes = self.actor.sample(page, key)
        q, returns = self.estimate(episodes)
        figures = _figures(episodes, q, returns)
        if self.teach:
            status = self.teach(episodes)
            figures |= {"critic_loss": status.loss, "critic_updates": status.updates}
        parts = candidates, episodes.taken, q, np.asarray(returns)
        return Experience(words, *(x.reshape(len(words), -1, *x.shape[2:]) for x in parts)), figures

    def losses(self, memory: Memory, output: DecoderOutput, experience: Experience) -> tf.Tensor:
        """In the compiled update: − Σ π(a) Q(a) − (G − Q(a_t)) log π(a_t) at each step."""
        real = tf.reshape(experience.words, tf.shape(experience.taken)) != PAD
        logits = self.actor.model.log_probs(memory, output, experience.candidates, real)
        return all_action_loss(logits, experience.q, experience.taken, experience.returns)


def _figures(episodes: Any, q: Any, returns: Any) -> Figures:
    real = np.arange(q.shape[1]) < episodes.lengths[:, None]
    of_taken = np.take_along_axis(q, episodes.taken[..., None], -1)[..., 0]
    return {
        "reward": episodes.rewards[real].sum() / len(real),
        "sample_length": episodes.lengths.mean(),
        "mean_q": of_taken[real].mean(),
        "td_error": np.abs(returns - of_taken)[real].mean(),
    }


def warm_up(
    actor: Actor,
    critic: CriticClient,
    pages: Callable[[int], list[TextBatch]],
    config: RunConfig,
    updates: int,
    stop: threading.Event,
) -> Status:
    """Until the critic has made `updates`, or without those has seen enough, from whomever."""
    training, per_batch = config.training, config.training.batch_size * config.objective.k

    def progress(status: Status) -> int:
        return status.updates if updates else status.episodes // per_batch

    critic.open()
    status, goal = critic.status(), updates or config.objective.actor.critic_warmup_batches
    if progress(status) >= goal:
        return status
    with progress_bar("critic alone", goal, "update" if updates else "batch") as bar:
        for number in itertools.count(status.episodes // per_batch):
            bar.update(min(progress(status), goal) - bar.n)
            if progress(status) >= goal:
                break
            if stop.is_set():
                raise Interrupted("Stopped while the critic learnt alone. It goes on from there.")
            # From beyond the run's end, so that the actor's first batches are new to the critic.
            corpora = pages(training.max_iter + number)
            page, key = corpora[number % len(corpora)], (training.seed, WARM_UP, number)
            status = critic.add(actor.sample(page, key).episodes)
    return status
