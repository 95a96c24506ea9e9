"""The actor-critic objective: sample, ask the critic, and follow its Q-values."""

import functools
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfrl.critic.client import CriticClient
from tfrl.critic.episodes import Episodes
from tfrl.errors import Error, Interrupted
from tfrl.rl.policy_losses import all_action_loss
from tfrl.run.progress import progress_bar
from tfrl.summarizer import critic_inputs
from tfrl.summarizer.config import RunConfig
from tfrl.summarizer.model import PointerGenerator
from tfrl.summarizer.objectives import Figures, MaximumLikelihood
from tfrl.summarizer.sampling import roll_out
from tfrl.text.encoder import Batch
from tfrl.text.special import PAD

_TRAINING, _WARM_UP = 2, 3  # Random streams, apart from the shuffler's.


class Experience(NamedTuple):
    words: tf.Tensor  # [B, T] the sample.
    candidates: tf.Tensor  # [B, T, K]
    taken: tf.Tensor  # [B, T]
    q: tf.Tensor  # [B, T, K]
    returns: tf.Tensor  # [B, T]


class ActorCritic:
    def __init__(self, model: PointerGenerator, config: RunConfig, critic: CriticClient) -> None:
        self._model = model
        self._config = config
        self._critic = critic
        self._likelihood = MaximumLikelihood(model, config.training.cov_loss_wt)
        acting = functools.partial(act, model, config.actor.candidates)
        self._act = tf.function(acting, jit_compile=True, autograph=False)

    def experience(self, batch: Batch, step: int) -> tuple[Experience, Figures]:
        words, episodes = self._sample(batch, _TRAINING, step)
        q, returns = self._critic.estimate(episodes)
        status = self._critic.add(episodes)
        real = words != PAD
        figures = {
            "reward": episodes.rewards[real].sum() / len(words),
            "sample_length": episodes.lengths.mean(),
            "mean_q": np.take_along_axis(q, episodes.taken[..., None], -1)[real].mean(),
            "critic_loss": status.loss,
            "critic_updates": status.updates,
        }
        return Experience(words, episodes.actions, episodes.taken, q, returns), figures

    def loss(self, batch: Batch, experience: Experience) -> tuple[tf.Tensor, Figures]:
        model = self._model
        memory = model.encode(batch.source)
        on_reference, on_sample = model.follow(memory, [batch.target, experience.words])
        likelihood, figures = self._likelihood.loss_of(batch, on_reference)
        logits = model.log_probabilities(on_sample, batch.source, experience.candidates)
        steps = all_action_loss(logits, experience.q, experience.taken, experience.returns)
        policy = tf.reduce_mean(tf.reduce_sum(tf.where(experience.words != PAD, steps, 0.0), 1))
        return self._config.actor.mle_weight * likelihood + policy, figures | {
            "policy_loss": policy
        }

    def warm_up(self, batches: Callable[[int], Batch], stop: threading.Event) -> None:
        """Feed the critic from the frozen actor until it has seen enough, from whomever."""
        self._critic.open()
        total = self._config.actor.critic_warmup_batches
        seen = self._critic.status().episodes // self._config.training.batch_size
        if seen >= total:
            return
        with progress_bar("critic warm-up", total, "batch", seen) as bar:
            for number in range(seen, total):
                if stop.is_set():
                    raise Interrupted("Stopped during the critic's warm-up.")
                self._critic.add(self._sample(batches(number), _WARM_UP, number)[1])
                bar.update()

    def _sample(self, batch: Batch, stream: int, step: int) -> tuple[np.ndarray, Episodes]:
        generator = np.random.default_rng([self._config.training.seed, stream, step])
        noise = generator.random(batch.target.shape, np.float32)
        words, episodes = tf.nest.map_structure(np.asarray, self._act(batch, noise))
        if not np.isfinite(episodes.log_probabilities).all():
            raise Error(f"The model's probabilities are not finite at step {step}. Lower --lr.")
        return words, episodes


def act(
    model: PointerGenerator, candidates: int, batch: Batch, noise: tf.Tensor
) -> tuple[tf.Tensor, Episodes]:
    """A sampled summary per article [B, T], and the same as the critic's episodes."""
    rollout = roll_out(model, model.encode(batch.source), candidates, noise)
    return rollout.words, critic_inputs.episodes(batch, rollout)
