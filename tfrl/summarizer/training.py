"""A training job: from a dataset and a run folder to a trainer, its critic and its eval job."""

import contextlib
import dataclasses
import logging
import subprocess
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import keras

from tfrl.critic.client import CriticClient
from tfrl.critic.local import local_server
from tfrl.errors import InputError, Interrupted
from tfrl.run.checkpoints import Checkpoint, by_path
from tfrl.run.children import child, failure
from tfrl.run.folder import locked
from tfrl.summarizer import critic_inputs
from tfrl.summarizer.actor_critic import ActorCritic
from tfrl.summarizer.best import BestModels
from tfrl.summarizer.config import RunConfig, TrainingJob
from tfrl.summarizer.model import PointerGenerator
from tfrl.summarizer.objectives import MaximumLikelihood, Objective
from tfrl.summarizer.runs import Run
from tfrl.summarizer.trainer import Result, Trainer
from tfrl.text.batching import Shuffler
from tfrl.text.corpus import find_files
from tfrl.text.dataset import Dataset
from tfrl.text.encoder import Batch, Encoder
from tfrl.text.tokenized import Tokenized
from tfrl.text.vocabulary import Vocabulary

_log = logging.getLogger(__name__)


def train(job: TrainingJob, overrides: Mapping[str, Any], stop: threading.Event) -> Result:
    """`overrides` are `RunConfig` settings. The rest come from the run, if it is being resumed."""
    run = Run(job.location.path)
    resuming = bool(run.checkpoints.steps())
    if not resuming and BestModels(run.eval_folder).steps:
        raise InputError(
            f"{run.path} has best checkpoints but none to resume, and a new run would spoil them."
            " Change --exp_name; --init_from can continue from them."
        )
    origin = run if resuming else Run(Path(job.init_from)) if job.init_from else None
    config = run.config_with(overrides) if resuming else _new_config(origin, overrides)
    if job.critic.critic_address and not config.actor.ac_training:
        raise InputError("--critic_address is given without --ac_training. Add it, or drop both.")
    dataset = Dataset(job.data.data_path or (run.data_path if resuming else ""), job.data.reading)
    eval_flags = _eval_flags(job, config, dataset) if job.eval else None

    with contextlib.ExitStack() as stack:
        # The eval job outlives the lock, whose release tells it that training has ended.
        with locked(run.checkpoints.folder, "trainer"):
            evaluator = stack.enter_context(child("eval", eval_flags)) if eval_flags else None
            start = None
            if origin:
                start = run.checkpoints.latest() if resuming else origin.choose().checkpoint
            if resuming and start and start.step >= config.training.max_iter:
                _log.info("The run is at step %d. Raise --max_iter to go on.", start.step)
                result = Result(**start.note["result"])
            else:
                tokens = dataset.training_tokens()
                _settle_vocabulary(run, origin, job, config, dataset, tokens)
                run.write_settings(config, str(dataset.path.absolute()))
                result = _fit(run, job, tokens, start, resuming, stop)
        if evaluator:
            _wait_for(evaluator, stop)
    return result


def _new_config(origin: Run | None, overrides: Mapping[str, Any]) -> RunConfig:
    """What describes the origin's model carries over, and what describes its training does not."""
    config = RunConfig.from_flat(overrides)
    inherited = origin.config_with(overrides) if origin else config
    return dataclasses.replace(config, model=inherited.model, decoding=inherited.decoding)


def _eval_flags(job: TrainingJob, config: RunConfig, dataset: Dataset) -> dict[str, Any]:
    if job.eval_data_path:
        find_files(job.eval_data_path)  # A wrong path should not come to light days later.
    elif not dataset.has("valid"):
        raise InputError(f"{dataset.path}: no valid split for --eval. Give --eval_data_path.")
    flags = job.location.flat() | job.data.reading.flat()
    flags |= config.evaluation.flat() | config.decoding.lengths.flat()
    return flags | {"data_path": job.eval_data_path or dataset.path}


def _settle_vocabulary(
    run: Run,
    owner: Run | None,
    job: TrainingJob,
    config: RunConfig,
    dataset: Dataset,
    tokens: Tokenized,
) -> None:
    """`owner` is the run whose weights training starts from, and whose words it must keep."""
    size = config.model.architecture.vocab_size
    given = None
    if job.vocab_path:
        given = Vocabulary.read(Path(job.vocab_path), job.data.reading.files.encoding).cut(size)
    if owner and given and given.words != owner.vocabulary.words:
        raise InputError(f"{job.vocab_path} is not the vocabulary of {owner.path}. Leave it out.")
    if owner is not run:
        vocabulary = owner.vocabulary if owner else given or dataset.vocabulary(tokens).cut(size)
        run.write_text_files(vocabulary, dataset.orthography(tokens, vocabulary))


def _fit(
    run: Run,
    job: TrainingJob,
    tokens: Tokenized,
    start: Checkpoint | None,
    resuming: bool,
    stop: threading.Event,
) -> Result:
    config = run.config
    keras.utils.set_random_seed(config.training.seed)
    model = PointerGenerator(config.model, len(run.vocabulary))
    if start:
        start.restore(by_path(model.variables))
    sizes = f"{model.count_params():,}", f"{len(tokens):,}"
    _log.info("Training %s parameters on %s examples, by %s.", *sizes, config.objective)
    batches = _batches(tokens, run.vocabulary, config)

    with contextlib.ExitStack() as stack:
        objective: Objective = MaximumLikelihood(model, config.training.cov_loss_wt)
        if config.actor.ac_training:
            address = job.critic.critic_address or stack.enter_context(
                local_server(run.path, config.critic, config.training.seed)
            )
            schema = critic_inputs.schema(model, config)
            critic = CriticClient(address, schema, job.critic.critic_wait_seconds, stop)
            stack.callback(critic.close)
            objective = actor = ActorCritic(model, config, critic)
            # From beyond the run's end, so that the actor's first batches are new to the critic.
            actor.warm_up(lambda number: batches(config.training.max_iter + number), stop)
        trainer = Trainer(run, model, objective)
        if start and resuming:
            trainer.resume(start)
        return trainer.train(batches, stop)


def _batches(
    tokens: Tokenized, vocabulary: Vocabulary, config: RunConfig
) -> Callable[[int], Batch]:
    lengths, training = config.decoding.lengths, config.training
    encode = Encoder(vocabulary, tokens.pretokenized)
    shuffler = Shuffler(
        tokens.article_lengths.clip(max=lengths.max_enc_steps),
        training.batch_size,
        training.length_buckets,
        training.seed,
    )

    def batch(step: int) -> Batch:
        rows, width = shuffler[step]
        encoded: Batch = encode(
            tokens.articles(rows, width), tokens.abstracts(rows, lengths.max_dec_steps)
        )
        return encoded

    return batch


def _wait_for(evaluator: "subprocess.Popen[str]", stop: threading.Event) -> None:
    while evaluator.poll() is None:
        if stop.wait(0.1):
            raise Interrupted("Stopped before the last checkpoint was evaluated.")
    if evaluator.returncode:
        raise failure(evaluator.returncode, "Training is done and saved, but the eval job failed")
