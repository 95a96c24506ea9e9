"""Putting a run's model, data, objective and critic together, and training them."""

import contextlib
import dataclasses
import logging
import threading
import zlib
from collections.abc import Callable
from typing import Any

import keras
from numpy.typing import ArrayLike

from tfrl.critic.client import CriticClient
from tfrl.critic.local import address_file, local_server, running_server
from tfrl.critic.pairing import check_own_critic, connect
from tfrl.errors import InputError
from tfrl.nn.parallel import Shares
from tfrl.rpc.security import is_loopback
from tfrl.run.checkpoints import Checkpoint, by_path
from tfrl.run.cluster import Cluster
from tfrl.run.folder import run_flags
from tfrl.summarizer.actor_critic import critic_inputs
from tfrl.summarizer.actor_critic.actor import Actor
from tfrl.summarizer.actor_critic.step import ActorCritic
from tfrl.summarizer.actor_critic.warmup import warm_up
from tfrl.summarizer.config import Lengths, RunConfig
from tfrl.summarizer.jobs import TrainingJob
from tfrl.summarizer.model.pointer_generator import PointerGenerator
from tfrl.summarizer.objectives.combined import Objective, Policy
from tfrl.summarizer.objectives.likelihood import TeacherForcing
from tfrl.summarizer.objectives.scheduled_sampling import ScheduledSampling
from tfrl.summarizer.objectives.self_critic import SelfCritic
from tfrl.summarizer.pages import Page, Texts
from tfrl.summarizer.rewards.paying import Reward
from tfrl.summarizer.runs import Run
from tfrl.summarizer.training.evaluator import Evaluator
from tfrl.summarizer.training.trainer import Result, Trainer
from tfrl.text.tokenized import Tokenized

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Materials:
    corpora: list[Tokenized]  # A second is TransferRL's target.
    reward: Reward | None  # For RL.
    start: Checkpoint | None
    is_resumed: bool  # Whether `start` is the run's own.
    embeddings: ArrayLike | None


def fit(
    run: Run,
    job: TrainingJob,
    materials: Materials,
    cluster: Cluster,
    stop: threading.Event,
    evaluator: Evaluator | None = None,
) -> Result:
    config, objective, reward = run.config, run.config.objective, materials.reward
    model, pages = _model(run, materials), _pages(run, materials.corpora, cluster)
    _check_agreement(model, materials, cluster)
    shares = Shares(cluster, config.training.accumulate_steps, model.trainable_variables)
    sizes = model.count_params(), sum(map(len, materials.corpora))
    _log.info(
        "Training %s parameters on %s examples, by %s.", *(f"{n:,}" for n in sizes), config.aim
    )
    truncated = _count_truncated(materials.corpora, config.decoding.lengths)
    teacher = TeacherForcing(model)
    if objective.sampling.scheduled_sampling:
        teacher = ScheduledSampling(model, objective)

    with contextlib.ExitStack() as stack:
        policy: Policy | None = None
        if reward and objective.actor.ac_training:
            critic = _critic(stack, run, job, model, cluster, stop)
            actor = Actor(model, config, reward, shares.joined)
            policy = ActorCritic(actor, critic.estimate, critic.add)
            updates = job.dqn_pretrain * job.dqn_pretrain_steps
            status = warm_up(actor, critic, pages, config, updates, stop)
        elif reward:
            policy = SelfCritic(model, config, reward, shares.joined)
        trainer = Trainer(run, model, Objective(model, config, teacher, policy), shares, evaluator)
        if materials.start and materials.is_resumed:
            trainer.resume(materials.start)
        trainer.result.truncated_articles, trainer.result.truncated_summaries = truncated
        if job.dqn_pretrain:
            if not materials.is_resumed:  # So that the next command finds the actor.
                trainer.save(last=True)
            result = dataclasses.replace(trainer.result, critic_updates=status.updates)
        else:
            result = trainer.train(pages, stop)
        cluster.meet()  # The chief's server must outlast the others' calls.
        return result


def _count_truncated(corpora: list[Tokenized], lengths: Lengths) -> tuple[int, int]:
    """Return how many articles and summaries training does not see whole, and say so."""
    articles = sum(int((x.article_lengths > lengths.max_enc_steps).sum()) for x in corpora)
    summaries = sum(int((x.abstract_lengths > lengths.max_dec_steps).sum()) for x in corpora)
    total = sum(map(len, corpora))
    if articles or summaries:
        _log.info(
            f"Of {total:,} pairs, {articles:,} articles ({articles / total:.0%}) are truncated to"
            f" --max_enc_steps={lengths.max_enc_steps} tokens, and {summaries:,} summaries"
            f" ({summaries / total:.0%}) to --max_dec_steps={lengths.max_dec_steps}."
        )
    return articles, summaries


def _model(run: Run, materials: Materials) -> PointerGenerator:
    keras.utils.set_random_seed(run.config.training.seed)
    model = PointerGenerator(run.config.model, len(run.vocabulary), run.config.training.precision)
    if materials.start:
        materials.start.restore(by_path(model.variables))
    if materials.embeddings is not None:
        model.embedding.assign(materials.embeddings)
    return model


def _check_agreement(model: PointerGenerator, materials: Materials, cluster: Cluster) -> None:
    """Workers exchange only gradients, so they must start alike."""
    if cluster.workers == 1:
        return
    arrays = [*model.get_weights(), *(corpus.offsets for corpus in materials.corpora)]
    own = zlib.crc32(b"".join(array.tobytes() for array in arrays))
    if cluster.anyone(abs(cluster.mean_of_workers({"sum": own})["sum"] - own) > 1e-3):
        raise InputError("The workers' data or starting weights differ. Give all the same files.")


def _pages(run: Run, corpora: list[Tokenized], cluster: Cluster) -> Callable[[int], list[Page]]:
    config: RunConfig = run.config
    # The target corpus has one width, since each pair of widths would compile.
    settings = config.training, dataclasses.replace(config.training, length_buckets=1)
    streams = [
        Texts(run, tokens, config.decoding.lengths).shuffled(
            training, cluster.roster.worker, cluster.workers
        )
        for tokens, training in zip(corpora, settings, strict=False)
    ]
    return lambda step: [stream(step) for stream in streams]


def _critic(
    stack: contextlib.ExitStack,
    run: Run,
    job: TrainingJob,
    model: PointerGenerator,
    cluster: Cluster,
    stop: threading.Event,
) -> CriticClient:
    given, patience = job.critic.critic_address, job.critic.critic_wait_seconds
    schema = critic_inputs.schema(model, run.config)
    if cluster.is_chief and not given and not running_server(run.path, patience):
        check_own_critic(run.path, job.critic, schema)
        if len(set(cluster.roster.hosts)) > 1 and not all(map(is_loopback, cluster.roster.hosts)):
            raise InputError(
                "Workers on several hosts need a server that all can reach. Start `tfrl"
                f" critic-server {run_flags(run.path)}` with a --host first."
            )
        if job.critic.credentials.tls_ca:
            raise InputError("--tls_ca is for a server that you start. Give its --critic_address.")
        flags: dict[str, Any] = {"seed": run.config.training.seed, "dqn_gpu_num": job.dqn_gpu_num}
        flags["token_file"] = job.critic.credentials.token_file
        stack.enter_context(local_server(run.path, run.config.critic.flat() | flags))
    cluster.meet()
    address = given or address_file(run.path).read_text().strip()
    client = connect(run.path, job.critic.at(address), schema, stop)
    return stack.enter_context(contextlib.closing(client))
