"""The actor: it samples summaries, and describes them as the critic's episodes."""

import functools
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfrl.critic.episodes import Episodes, Schema
from tfrl.critic.validation import is_bounded
from tfrl.nn.parallel import Compiler, compiled
from tfrl.run.divergence import NotFinite
from tfrl.summarizer.actor_critic import critic_inputs
from tfrl.summarizer.config import RunConfig
from tfrl.summarizer.decoding.sampling import roll_out
from tfrl.summarizer.model.pointer_generator import PointerGenerator
from tfrl.summarizer.objectives.likelihood import Key
from tfrl.summarizer.pages import Page
from tfrl.summarizer.rewards.paying import Reward
from tfrl.text.encoder import Batch


class Samples(NamedTuple):
    words: Any  # [B, N, T]
    candidates: Any  # [B × N, T, K]
    episodes: Episodes  # B × N of them.


class Actor:
    def __init__(
        self,
        model: PointerGenerator,
        config: RunConfig,
        reward: Reward,
        compiler: Compiler = compiled,
    ) -> None:
        self.model, self._reward, self._samples = model, reward, config.objective.k
        acting = functools.partial(act, model, critic_inputs.schema(model, config), self._samples)
        self._act = compiler(acting)

    def sample(self, page: Page, key: Key) -> Samples:
        count, steps = page.batch.target.shape
        shape = (page.first + count) * self._samples, steps
        noise = np.random.default_rng(key).random(shape, np.float32)[-count * self._samples :]
        words, candidates, episodes = tf.nest.map_structure(
            lambda x: x if x is None else x.numpy(), self._act(page.batch, noise)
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
    model: PointerGenerator, schema: Schema, samples: int, batch: Batch, noise: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, Episodes]:
    batch = Batch(*(tf.repeat(x, samples, 0) for x in batch))
    rollout = roll_out(model, model.encode(batch), schema.candidates, noise)
    return rollout.words, rollout.candidates, critic_inputs.episodes(schema, batch, rollout)
