"""The actor-critic step: sample, ask the critic, teach it, and follow its Q-values."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfrl.critic.episodes import Episodes, Estimates, Status
from tfrl.rl.policy_losses import all_action_loss
from tfrl.summarizer.actor_critic.actor import Actor
from tfrl.summarizer.model.decoder import Memory
from tfrl.summarizer.model.pointer_generator import Emission
from tfrl.summarizer.objectives.likelihood import Figures, Key
from tfrl.summarizer.pages import Page
from tfrl.text.special import PAD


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

    def experience(self, page: Page, key: Key) -> tuple[Experience, Figures]:
        """Plain Python: one compiled rollout, and two calls to the server."""
        words, candidates, episodes = self.actor.sample(page, key)
        q, returns = self.estimate(episodes)
        figures = _figures(episodes, q, returns)
        if self.teach:
            status = self.teach(episodes)
            figures |= {"critic_loss": status.loss, "critic_updates": status.updates}
        parts = candidates, episodes.taken, q, np.asarray(returns)
        return Experience(words, *(x.reshape(len(words), -1, *x.shape[2:]) for x in parts)), figures

    def losses(self, memory: Memory, emission: Emission, experience: Experience) -> tf.Tensor:
        """In the compiled update: − Σ π(a) Q(a) − (G − Q(a_t)) log π(a_t) at each step."""
        real = tf.reshape(experience.words, tf.shape(experience.taken)) != PAD
        logits = self.actor.model.log_probabilities(emission, memory, experience.candidates, real)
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
