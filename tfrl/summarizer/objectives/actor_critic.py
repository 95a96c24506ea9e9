"""The actor-critic policy gradient: sample, ask the critic, and follow its Q-values."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfrl.critic.episodes import Episodes, Estimates, Schema, Status
from tfrl.critic.validation import is_bounded
from tfrl.nn.parallel import Compiler, compiled
from tfrl.rl.policy_losses import all_action_loss
from tfrl.run.divergence import NotFinite
from tfrl.summarizer import critic_inputs
from tfrl.summarizer.config import RunConfig
from tfrl.summarizer.decoder import Memory
from tfrl.summarizer.model import Emission, PointerGenerator
from tfrl.summarizer.objectives.likelihood import Figures, Key
from tfrl.summarizer.pages import Page
from tfrl.summarizer.rewards import Reward
from tfrl.summarizer.sampling import roll_out
from tfrl.text.encoder import Batch
from tfrl.text.special import PAD


class Experience(NamedTuple):
    words: Any  # [B, N, T] the samples. The rest lay them end to end, as M = N × T steps.
    candidates: Any  # [B, M, K]
    taken: Any  # [B, M]
    q: Any  # [B, M, K]
    returns: Any  # [B, M]


class ActorCritic:
    def __init__(
        self,
        model: PointerGenerator,
        config: RunConfig,
        reward: Reward,
        estimate: Callable[[Episodes], Estimates],
        teach: Callable[[Episodes], Status] | None = None,
        compiler: Compiler = compiled,
    ) -> None:
        self._model = model
        self._reward = reward
        self._estimate, self._teach = estimate, teach
        self._samples = config.objective.k
        acting = functools.partial(act, model, critic_inputs.schema(model, config), self._samples)
        self._act = compiler(acting)

    def experience(self, page: Page, key: Key) -> tuple[Experience, Figures]:
        words, candidates, episodes = self.sample(page, key)
        q, returns = self._estimate(episodes)
        real = words.reshape(episodes.taken.shape) != PAD
        of_taken = np.take_along_axis(q, episodes.taken[..., None], -1)[..., 0]
        figures = {
            "reward": episodes.rewards[real].sum() / len(real),
            "sample_length": episodes.lengths.mean(),
            "mean_q": of_taken[real].mean(),
            "td_error": np.abs(returns - of_taken)[real].mean(),
        }
        if self._teach:
            status = self._teach(episodes)
            figures |= {"critic_loss": status.loss, "critic_updates": status.updates}
        parts = candidates, episodes.taken, q, np.asarray(returns)
        return Experience(words, *(x.reshape(len(words), -1, *x.shape[2:]) for x in parts)), figures

    def losses(self, memory: Memory, emission: Emission, experience: Experience) -> tf.Tensor:
        real = tf.reshape(experience.words, tf.shape(experience.taken)) != PAD
        logits = self._model.log_probabilities(emission, memory, experience.candidates, real)
        return all_action_loss(logits, experience.q, experience.taken, experience.returns)

    def sample(self, page: Page, key: Key) -> tuple[Any, Any, Episodes]:
        """Words [B, N, T], their candidates [B × N, T, K], and the same as episodes."""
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
        return words, candidates, episodes


def act(
    model: PointerGenerator, schema: Schema, samples: int, batch: Batch, noise: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, Episodes]:
    batch = Batch(*(tf.repeat(x, samples, 0) for x in batch))
    rollout = roll_out(model, model.encode(batch.source), schema.candidates, noise)
    return rollout.words, rollout.candidates, critic_inputs.episodes(schema, batch, rollout)
