"""Training a summarizer: its folder, model, data, critic and eval job, put together and run."""

import concurrent.futures
import contextlib
import dataclasses
import logging
import math
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import keras
import numpy as np
import tensorflow as tf
from msgspec.structs import replace

from tfrl.critic.client import CriticClient
from tfrl.critic.local_server import (
    PairedClient,
    address_file,
    check_own_critic,
    local_server,
    running_server,
)
from tfrl.errors import InputError
from tfrl.files.guards import is_locked
from tfrl.rpc.config import is_loopback
from tfrl.summarizer import critic_features, networks
from tfrl.summarizer.actor_critic import ActorCritic
from tfrl.summarizer.config import Lengths
from tfrl.summarizer.data import DataLoader, TextBatch
from tfrl.summarizer.encoding import CachingEncoder
from tfrl.summarizer.evaluate import EvalProcess, EvalThread
from tfrl.summarizer.learner import SummarizerLearner, make_objective, make_optimizer
from tfrl.summarizer.pretrained import Pretrained
from tfrl.summarizer.resolve import TrainingPlan
from tfrl.summarizer.run import TrainResult, checkpoint_metadata, config_of
from tfrl.summarizer.seq2seq import EncodesAhead, Seq2Seq
from tfrl.text.sources import find_sources
from tfrl.text.tokenized import TokenizedCorpus, article_hashes, corpus_digest
from tfrl.text.tokenizer import Batch
from tfrl.text.vocabulary import Vocabulary, read_embeddings
from tfrl.training.checkpoints import Checkpoint, by_path, values
from tfrl.training.distribute import Cluster, DataParallel
from tfrl.training.loop import LoopConfig, Progress, train_loop
from tfrl.training.metrics import SAVE_SECONDS
from tfrl.training.optimize import seeded_initializers
from tfrl.training.run_dir import run_flags

_log = logging.getLogger(__name__)

Batches = Callable[[int], list[TextBatch]]  # From a step to its batch of each corpus.


def train(
    plan: TrainingPlan,
    cluster: Cluster,
    stop: threading.Event,
    callbacks: Sequence[keras.callbacks.Callback] = (),
) -> TrainResult:
    """Trains a run to its end, on one worker or several, with its eval job beside it.

    Only the chief writes to the run's folder. The other workers read it once that is done.
    """
    run = plan.run
    if not cluster.is_chief:
        return plan.finished or _fit(plan, _initial_model(plan), cluster, stop, None, ())

    eval_flags = _eval_flags(plan) if plan.starts_eval_job else {}
    is_watched = plan.starts_eval_job or plan.finished or is_locked(run.eval_folder)
    if plan.config.training.early_stopping_patience and not is_watched:
        _log.warning(
            "--early_stopping_patience needs the eval job: add --eval, or run `tfrl eval %s`.",
            run_flags(run.path),
        )
    with contextlib.ExitStack() as stack:
        # The eval job outlives the lock, whose release tells it that training has ended.
        with run.lock():
            model = None if plan.finished else _write_folder(plan)
            eval_job: EvalProcess | None = None
            if plan.starts_eval_job and plan.functions:
                thread = EvalThread(run, eval_flags, plan.functions)
                eval_job = stack.enter_context(contextlib.closing(thread))
            elif plan.starts_eval_job:
                eval_job = stack.enter_context(EvalProcess.started(run, eval_flags))
            cluster.barrier()
            if result := plan.finished:
                remedy = plan.how_to_go_on()
                _log.info(
                    "The run is finished, at step %d. %s to train further.", result.step, remedy
                )
            else:
                assert model
                result = _fit(plan, model, cluster, stop, eval_job, callbacks)
        if eval_job:
            eval_job.wait_for_end(stop)
    return result


def _fit(
    plan: TrainingPlan,
    model: Seq2Seq,
    cluster: Cluster,
    stop: threading.Event,
    eval_job: EvalProcess | None,
    callbacks: Sequence[keras.callbacks.Callback],
) -> TrainResult:
    run, config, corpora = plan.run, plan.run.config, plan.corpora
    _check_agreement(model, corpora, cluster)
    trained, total = (
        sum(math.prod(x.shape) for x in model.trainable_variables),
        model.count_params(),
    )
    is_partial = config.pretrained.lora_rank or config.pretrained.freeze_encoder
    sizes = f"{trained:,} of {total:,}" if is_partial else f"{total:,}"
    examples = f"{sum(map(len, corpora)):,}"
    _log.info(
        "Training %s parameters on %s examples, by %s.", sizes, examples, config.objective_name
    )
    truncated = _count_truncated(corpora, config.decoding.lengths)
    optimizer = make_optimizer(config.optimization, model)
    parallel = DataParallel(cluster, config.training.accumulate_steps, model.variables)

    with (
        _batches(plan, model, corpora, cluster) as batches,
        _critic(plan, model, cluster, stop) as critic,
    ):
        objective = make_objective(
            *(model, run.tokenizer, config, plan.reward, critic, optimizer, parallel),
            start=run.start().arrays if config.objective.has_kl_penalty else None,
            has_references=plan.has_references,
        )
        if isinstance(objective, ActorCritic):
            assert critic
            updates = plan.job.dqn_pretrain_steps if plan.job.dqn_pretrain else None
            status = objective.warm_up(critic, batches, updates, stop)
        learner = SummarizerLearner(run, objective, batches, truncated, eval_job, stop)
        if plan.job.dqn_pretrain:
            result = _keep_actor(plan, learner, cluster)
            result.critic_updates = status.updates
        else:
            _attach(callbacks, model, optimizer, config.training.max_iter)
            progress = train_loop(
                run, learner, _loop_config(plan), callbacks=callbacks, cluster=cluster, stop=stop
            )
            result = learner.result(progress)
        cluster.barrier()  # The chief's server must outlast the other workers' calls.
        return result


def _loop_config(plan: TrainingPlan) -> LoopConfig:
    training = plan.run.config.training
    # A default run also saves by the clock, so that a kill costs a minute however slow a step is.
    by_clock = not training.checkpoint_steps or "checkpoint_steps" in plan.run.provenance.automatic
    return LoopConfig(
        max_steps=training.max_iter,
        save_steps=training.checkpoint_steps,
        save_seconds=SAVE_SECONDS if by_clock else 0,
        save_on_error=True,  # The weights change only in a step's last call.
        label="train",
    )


def _attach(
    callbacks: Sequence[keras.callbacks.Callback],
    model: keras.Model,
    optimizer: keras.Optimizer,
    steps: int,
) -> None:
    """Gives the callbacks what `Model.fit` would."""
    for callback in callbacks:
        model.optimizer, model.stop_training = optimizer, False
        callback.set_model(model)
        callback.set_params({"steps": steps, "epochs": 1, "verbose": 0})


def _keep_actor(plan: TrainingPlan, learner: SummarizerLearner, cluster: Cluster) -> TrainResult:
    """Ends --dqn_pretrain. A new run saves its actor at step 0, for the next command to find."""
    progress = Progress(is_last=True)
    if latest := plan.run.latest():
        learner.restore(latest)
        progress.step = latest.step
    elif cluster.is_chief:
        plan.run.save(Checkpoint(0, learner.state(), learner.metadata(progress)), seconds=0)
    return learner.result(progress)


# The folder and the first weights.


def _write_folder(plan: TrainingPlan) -> Seq2Seq:
    """Stores the run's vocabulary and settings, and returns the model that it starts from.

    A fault in the data shows before anything is written.
    """
    run, origin, dataset = plan.run, plan.origin, plan.datasets[0]
    corpora = [each.training_tokens for each in plan.training_datasets]  # As words, for any model.
    if not (plan.is_resumed or plan.pretrained):
        vocabulary = _vocabulary(plan)
        run.write_text_files(vocabulary, dataset.orthography(vocabulary))
    model = _initial_model(plan)
    if plan.pretrained and not plan.is_resumed:
        assert isinstance(model, networks.PretrainedModel)
        plan.pretrained.write_for_run(model, run.pretrained_folder)
    hashes = [article_hashes(corpus) for corpus in corpora]
    provenance = replace(
        plan.provenance,
        data_digest=corpus_digest(corpora[0]),
        columns=dataset.options.column_flags(),
        resplit_dataset=origin.resplit_dataset() if origin else "",
        skips_eval="eval" in plan.provenance.automatic and not plan.starts_eval_job,
    )
    if origin:
        hashes.append(origin.trained_articles(plan.job.data.reading))
    _write_start(plan, model)
    run.write_training_articles(np.concatenate(hashes))
    data_path = str(dataset.path.absolute())
    run.write_settings(plan.config, data_path, plan.offered_fingerprint(), provenance)
    return model


def _write_start(plan: TrainingPlan, model: Seq2Seq) -> None:
    """Keeps the weights that RL starts from, for the KL penalty and for the report."""
    run, latest = plan.run, plan.run.latest()
    step = latest.step if latest else 0
    run.drop_samples_after(step)
    had_penalty = latest is not None and config_of(latest).objective.has_kl_penalty
    gets_penalty = plan.config.objective.has_kl_penalty and not had_penalty
    if (plan.begins_rl and plan.is_trained) or (gets_penalty and not (latest and run.has_start)):
        arrays = values(networks.checkpointed(model))
        metadata = checkpoint_metadata(plan.config, TrainResult(step), is_last=False)
        run.write_start(Checkpoint(step, arrays, metadata))
    elif not latest:
        run.write_start(None)


def _vocabulary(plan: TrainingPlan) -> Vocabulary:
    """Returns a new run's words. --init_from's stay on its own data, or if the data brings none."""
    origin, dataset = plan.origin, plan.datasets[0]
    size = plan.config.model.architecture.vocab_size
    if origin and not plan.job.vocab_path:
        is_same = dataset.path.resolve() == Path(origin.data_path).resolve()
        is_same &= size == origin.config.model.architecture.vocab_size
        can_learn_words = dataset.has_vocabulary and plan.has_references
        if plan.job.keep_vocabulary or is_same or not can_learn_words:
            return origin.vocabulary.truncate(size)
    return plan.offered_vocabulary().truncate(size)


def _initial_model(plan: TrainingPlan) -> Seq2Seq:
    """Returns the network with the run's own weights, those of --init_from, or random ones."""
    run, origin, config = plan.run, plan.origin, plan.config
    if latest := run.latest():
        model = run.build_model(config, config.training.precision)
        latest.restore(networks.checkpointed(model))
        return model
    if plan.pretrained:
        return _pretrained_model(plan, plan.pretrained)
    start, vectors = None, None
    if origin:
        best = origin.choose().checkpoint
        start = networks.remap_vocabulary(best, origin.vocabulary, run.vocabulary)
    elif plan.job.embedding:
        width, encoding = config.model.architecture.emb_dim, plan.job.data.reading.files.encoding
        vectors = read_embeddings(Path(plan.job.embedding), run.vocabulary, width, encoding)
    with seeded_initializers(config.training.seed):
        size, precision = run.tokenizer.vocab_size, config.training.precision
        model = networks.build_model(config.model, size, precision, vectors)
    if start:
        start.restore(by_path(model.variables))
    return model


def _pretrained_model(plan: TrainingPlan, pretrained: Pretrained) -> Seq2Seq:
    """Returns a new run's network. Any adapters of --init_from's run become part of its weights."""
    config, weights = plan.config, None
    if origin := plan.origin:
        trained = origin.load_model(origin.choose().checkpoint)
        assert isinstance(trained, networks.PretrainedModel)
        weights = trained.hugging_face_weights()
    with seeded_initializers(config.training.seed):
        return pretrained.load(config.pretrained, config.training.precision, weights)


def _check_agreement(model: Seq2Seq, corpora: list[TokenizedCorpus], cluster: Cluster) -> None:
    """Refuses workers that start differently, since they exchange only gradients."""
    if cluster.workers == 1:
        return
    own = 0
    for array in (*model.variables, *(corpus.offsets for corpus in corpora)):
        own = zlib.crc32(np.asarray(array).tobytes(), own)
    if cluster.reduce_any(abs(cluster.mean_of_workers({"sum": own})["sum"] - own) > 1e-3):
        raise InputError("The workers' data or starting weights differ. Give all the same files.")


# The data.


@contextlib.contextmanager
def _batches(
    plan: TrainingPlan, model: Seq2Seq, corpora: list[TokenizedCorpus], cluster: Cluster
) -> Iterator[Batches]:
    """Provides a function from a step to this worker's batch of each corpus."""
    config, worker = plan.config, cluster.roster.worker
    loaders = [DataLoader(plan.run.tokenizer, x, config.decoding.lengths) for x in corpora]
    # The target corpus has one width, since each pair of widths would compile.
    settings = config.training, dataclasses.replace(config.training, length_buckets=1)
    streams = [
        loader.shuffled(training, worker, cluster.workers)
        for loader, training in zip(loaders, settings, strict=False)
    ]
    with _one_step_ahead(lambda step: [stream(step) for stream in streams]) as batches:
        if not config.pretrained.freeze_encoder:
            yield batches
            return
        assert isinstance(model, EncodesAhead)
        with contextlib.closing(CachingEncoder(model, plan.run.path)) as encoder:

            def encoded(batch: TextBatch) -> TextBatch:
                return dataclasses.replace(batch, tensors=cast(Batch, encoder(batch.tensors)))

            yield lambda step: [encoded(batch) for batch in batches(step)]


@contextlib.contextmanager
def _one_step_ahead(batches: Batches) -> Iterator[Batches]:
    """Provides `batches` with a thread that makes the next step's while this step trains."""
    coming: dict[int, concurrent.futures.Future[list[TextBatch]]] = {}

    def on_host(step: int) -> list[TextBatch]:
        with tf.device("CPU:0"):
            return batches(step)

    def batches_at(step: int) -> list[TextBatch]:
        current = coming.pop(step, None) or thread.submit(on_host, step)
        coming.clear()
        coming[step + 1] = thread.submit(on_host, step + 1)
        return current.result()

    with concurrent.futures.ThreadPoolExecutor(1, "batches") as thread:
        yield batches_at


def _count_truncated(corpora: list[TokenizedCorpus], lengths: Lengths) -> tuple[int, int]:
    """Returns how many articles and summaries training does not see whole, and says so."""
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


# The other two processes.


@contextlib.contextmanager
def _critic(
    plan: TrainingPlan, model: Seq2Seq, cluster: Cluster, stop: threading.Event
) -> Iterator[CriticClient | None]:
    """Connects to the given critic, else the run's running one, else one that the chief starts."""
    if not plan.config.objective.actor.ac_training:
        yield None
        return
    folder, config, server = plan.run.path, plan.config, plan.job.critic
    schema = critic_features.schema(model, config)
    with contextlib.ExitStack() as stack:
        is_needed = cluster.is_chief and not server.critic_address
        if is_needed and not running_server(folder, server.critic_wait_seconds):
            check_own_critic(folder, server, schema)
            hosts = set(cluster.roster.hosts)
            if len(hosts) > 1 and not all(map(is_loopback, hosts)):
                raise InputError(
                    "Workers on several hosts need a server that all can reach. Start `tfrl"
                    f" critic-server {run_flags(folder)}` with a --host first."
                )
            if server.credentials.tls_ca:
                raise InputError(
                    "--tls_ca is for a server that you start. Give its --critic_address."
                )
            flags = config.critic.flat() | {
                "seed": config.training.seed,
                "dqn_gpu_num": plan.job.dqn_gpu_num,
                "dqn_threads": plan.job.dqn_threads,
                "token_file": server.credentials.token_file,
            }
            stack.enter_context(local_server(folder, flags))
        cluster.barrier()
        address = server.critic_address or address_file(folder).read_text().strip()
        server = dataclasses.replace(server, critic_address=address)
        client = PairedClient(folder, server, schema, stop)
        yield stack.enter_context(contextlib.closing(client))


def _eval_flags(plan: TrainingPlan) -> dict[str, Any]:
    """Returns the command line of the run's eval job, and refuses data that it could not use."""
    job, config, datasets = plan.job, plan.config, plan.datasets
    if eval_data_path := plan.provenance.eval_data_path:
        find_sources(eval_data_path)  # A wrong path should not come to light days later.
    elif not datasets[0].has("valid"):
        raise InputError(f"{datasets[0].path}: no valid split for --eval. Give --eval_data_path.")
    if not all(target.has("valid") for target in datasets[1:]):
        raise InputError(
            f"{datasets[1].path}: no valid split for --eval. Run `tfrl eval"
            f" {run_flags(plan.run.path)}` apart, with another --partial_data_path."
        )
    flags = job.location.flat() | datasets[0].options.flat() | job.critic.flat()
    flags |= config.evaluation.flat() | config.decoding.lengths.flat()
    flags |= config.objective.transfer.target.flat()
    if plan.reward:
        flags |= config.objective.reward.flat()
    flags |= {"gpu_num": job.eval_gpu_num, "rerank": not plan.finished}
    return flags | {"data_path": eval_data_path or str(datasets[0].path)}
