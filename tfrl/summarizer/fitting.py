"""Putting a run's model, data, objective and critic together, and training them."""

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Callable

import keras
from numpy.typing import ArrayLike

from tfrl.critic.client import CriticClient
from tfrl.critic.local import local_server
from tfrl.run.checkpoints import Checkpoint, by_path
from tfrl.summarizer import critic_inputs
from tfrl.summarizer.config import RunConfig
from tfrl.summarizer.critic_warmup import warm_up
from tfrl.summarizer.jobs import TrainingJob
from tfrl.summarizer.model import PointerGenerator
from tfrl.summarizer.objectives.actor_critic import ActorCritic
from tfrl.summarizer.objectives.combined import Objective, Policy
from tfrl.summarizer.objectives.likelihood import TeacherForcing
from tfrl.summarizer.objectives.scheduled_sampling import ScheduledSampling
from tfrl.summarizer.objectives.self_critic import SelfCritic
from tfrl.summarizer.pages import Page, Texts
from tfrl.summarizer.rewards import Reward
from tfrl.summarizer.runs import Run
from tfrl.summarizer.trainer import Result, Trainer
from tfrl.text.tokenized import Tokenized

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Materials:
    corpora: list[Tokenized]  # A second is TransferRL's target.
    reward: Reward | None  # For RL.
    start: Checkpoint | None
    is_resumed: bool  # Whether `start` is the run's own.
    embeddings: ArrayLike | None


def fit(run: Run, job: TrainingJob, materials: Materials, stop: threading.Event) -> Result:
    config, objective, reward = run.config, run.config.objective, materials.reward
    model, pages = _model(run, materials), _pages(run, materials.corpora)
    sizes = model.count_params(), sum(map(len, materials.corpora))
    _log.info(
        "Training %s parameters on %s examples, by %s.", *(f"{n:,}" for n in sizes), config.aim
    )
    teacher = TeacherForcing(model)
    if objective.sampling.scheduled_sampling:
        teacher = ScheduledSampling(model, objective)

    with contextlib.ExitStack() as stack:
        policy: Policy | None = None
        if reward and objective.actor.ac_training:
            critic = _critic(stack, run, job, model, stop)
            policy = actor = ActorCritic(model, config, reward, critic.estimate, critic.add)
            updates = job.dqn_pretrain * job.dqn_pretrain_steps
            status = warm_up(actor, critic, pages, config, updates, stop)
        elif reward:
            policy = SelfCritic(model, config, reward)
        trainer = Trainer(run, model, Objective(model, config, teacher, policy))
        if materials.start and materials.is_resumed:
            trainer.resume(materials.start)
        if not job.dqn_pretrain:
            return trainer.train(pages, stop)
        if not materials.is_resumed:  # So that the next command finds the actor.
            trainer.save(last=True)
        return dataclasses.replace(trainer.result, critic_updates=status.updates)


def _model(run: Run, materials: Materials) -> PointerGenerator:
    keras.utils.set_random_seed(run.config.training.seed)
    model = PointerGenerator(run.config.model, len(run.vocabulary))
    if materials.start:
        materials.start.restore(by_path(model.variables))
    if materials.embeddings is not None:
        model.embedding.assign(materials.embeddings)
    return model


def _pages(run: Run, corpora: list[Tokenized]) -> Callable[[int], list[Page]]:
    config: RunConfig = run.config
    # The target corpus has one width, since each pair of widths would compile.
    settings = config.training, dataclasses.replace(config.training, length_buckets=1)
    streams = [
        Texts(run, tokens, config.decoding.lengths).shuffled(training)
        for tokens, training in zip(corpora, settings, strict=False)
    ]
    return lambda step: [stream(step) for stream in streams]


def _critic(
    stack: contextlib.ExitStack,
    run: Run,
    job: TrainingJob,
    model: PointerGenerator,
    stop: threading.Event,
) -> CriticClient:
    flags = run.config.critic.flat() | {"seed": run.config.training.seed}
    address = job.critic.critic_address or stack.enter_context(local_server(run.path, flags))
    schema = critic_inputs.schema(model, run.config)
    client = CriticClient(address, schema, job.critic.critic_wait_seconds, stop)
    return stack.enter_context(contextlib.closing(client))
