"""A checkpoint's RL losses and Q-values on validation data, as its own objective defines them."""

import itertools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tfrl.critic.config import CriticAddress
from tfrl.critic.consultant import Consultant, NoCritic
from tfrl.nn.parallel import compiled
from tfrl.run.divergence import NotFinite
from tfrl.summarizer.actor_critic import critic_inputs
from tfrl.summarizer.actor_critic.actor import Actor
from tfrl.summarizer.actor_critic.step import ActorCritic
from tfrl.summarizer.config import RunConfig
from tfrl.summarizer.model.pointer_generator import PointerGenerator
from tfrl.summarizer.objectives.combined import Objective, Policy
from tfrl.summarizer.objectives.likelihood import TeacherForcing
from tfrl.summarizer.objectives.self_critic import SelfCritic
from tfrl.summarizer.pages import Texts
from tfrl.summarizer.rewards.paying import allowed_reward

_log = logging.getLogger(__name__)

_PAGES = 8  # These figures choose nothing, so a few hundred examples will do.
_NAMES = {name: name for name in ("policy_loss", "total_loss", "mean_q", "td_error")}
_NAMES["reward"] = "sampled_reward"


class PolicyValidation:
    def __init__(
        self,
        run: Path,
        model: PointerGenerator,
        config: RunConfig,
        given: Mapping[str, Any],
        server: CriticAddress,
    ) -> None:
        """`config` is the checkpoint's. Without RL or its reward, there is nothing to score."""
        self._critic = Consultant(run, critic_inputs.schema(model, config), server)
        self._objective = None
        if config.objective.policy and (reward := allowed_reward(config.objective.reward, given)):
            policy: Policy
            if config.objective.actor.ac_training:
                policy = ActorCritic(Actor(model, config, reward), self._critic.estimate)
            else:
                policy = SelfCritic(model, config, reward)
            self._objective = Objective(model, config, TeacherForcing(model), policy)
            self._loss = compiled(self._objective.loss)

    def score(self, texts: Texts, step: int) -> dict[str, float]:
        if self._objective is None:
            return {}
        self._critic.catch_up()
        rows, sizes = [], []
        for page in itertools.islice(texts.in_order(), _PAGES):
            try:
                inputs, figures = self._objective.inputs([page], step)
            except (NoCritic, NotFinite) as error:
                _log.warning("Step %d gets no RL figures. %s", step, error)
                return {}
            total, losses = self._loss(inputs._replace(seeds=None))
            rows.append(figures | losses | {"total_loss": total})
            sizes.append(page.real)
        return {
            shown: float(np.average([row[name] for row in rows], weights=sizes))
            for name, shown in _NAMES.items()
            if name in rows[0]
        }

    def close(self) -> None:
        self._critic.close()
