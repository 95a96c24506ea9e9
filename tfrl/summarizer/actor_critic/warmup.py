"""Feeding the critic from the frozen actor, before training or as a job of its own."""

import itertools
import threading
from collections.abc import Callable

from tfrl.critic.client import CriticClient
from tfrl.critic.episodes import Status
from tfrl.errors import Interrupted
from tfrl.run.progress import progress_bar
from tfrl.summarizer.actor_critic.actor import Actor
from tfrl.summarizer.config import RunConfig
from tfrl.summarizer.objectives.combined import WARM_UP
from tfrl.summarizer.pages import Page


def warm_up(
    actor: Actor,
    critic: CriticClient,
    pages: Callable[[int], list[Page]],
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
