"""A training job: settling a run's settings, data and vocabulary, and running its eval job."""

import contextlib
import dataclasses
import logging
import subprocess
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tfrl.errors import InputError, Interrupted
from tfrl.run.children import child, failure
from tfrl.run.cluster import Cluster
from tfrl.run.config import CPU
from tfrl.run.folder import locked
from tfrl.settings import differences
from tfrl.summarizer.best import BestModels
from tfrl.summarizer.config import RunConfig
from tfrl.summarizer.fitting import Materials, fit
from tfrl.summarizer.jobs import TrainingJob
from tfrl.summarizer.objectives.checks import check
from tfrl.summarizer.rewards import Reward, allowed_reward
from tfrl.summarizer.runs import Run
from tfrl.summarizer.trainer import Result
from tfrl.text.corpus import find_files
from tfrl.text.dataset import Dataset
from tfrl.text.embeddings import read_embeddings
from tfrl.text.tokenized import Tokenized
from tfrl.text.vocabulary import Vocabulary

_log = logging.getLogger(__name__)


def train(
    job: TrainingJob, overrides: Mapping[str, Any], cluster: Cluster, stop: threading.Event
) -> Result:
    """`overrides` are `RunConfig` settings. The rest come from the run, if it is being resumed.

    Only the cluster's chief writes to the run folder. The others read it once that is settled.
    """
    if not cluster.is_chief:
        cluster.meet()
    run = Run(job.location.path)
    origin = _origin(run, job)
    config = _config(run, origin, overrides)
    _check_job(job, config, run, origin)
    _check_cluster(cluster, config, run)
    reward = _reward(config, overrides)
    paths = [job.data.data_path or (run.data_path if origin is run else "")]
    if target := config.objective.transfer.target.partial_data_path:
        paths.append(target)
    datasets = [Dataset(path, job.data.reading) for path in paths]
    has_eval = job.eval and cluster.is_chief
    eval_flags = _eval_flags(job, config, datasets, overrides) if has_eval else None
    owning = (
        locked(run.checkpoints.folder, "trainer") if cluster.is_chief else contextlib.ExitStack()
    )

    with contextlib.ExitStack() as stack:
        # The eval job outlives the lock, whose release tells it that training has ended.
        with owning:
            evaluator = stack.enter_context(child("eval", eval_flags)) if eval_flags else None
            own = run.checkpoints.latest() if origin is run else None
            if own and own.step >= config.training.max_iter and not job.dqn_pretrain:
                _log.info("The run is at step %d. Raise --max_iter to go on.", own.step)
                result = Result(**own.note["result"])
                if cluster.is_chief:
                    cluster.meet()
            else:
                start = own or (origin.choose().checkpoint if origin else None)
                corpora = [d.training_tokens() for d in datasets[: 1 + config.objective.transfers]]
                if cluster.is_chief:
                    _settle_vocabulary(run, origin, job, config, datasets[0], corpora[0])
                vectors = None if origin else _embeddings(job, run.vocabulary, config)
                if cluster.is_chief:
                    run.write_settings(config, str(datasets[0].path.absolute()))
                    cluster.meet()
                materials = Materials(corpora, reward, start, bool(own), vectors)
                result = fit(run, job, materials, cluster, stop)
        if evaluator:
            _wait_for(evaluator, stop)
    return result


def _origin(run: Run, job: TrainingJob) -> Run | None:
    """The run whose weights training starts from: itself, another, or none."""
    if run.is_tensorflow_1:
        raise run.no_checkpoint()
    if run.checkpoints.steps():
        return run
    if BestModels(run.eval_folder).steps:
        raise InputError(
            f"{run.path} has best checkpoints but none to resume, and a new run would spoil them."
            " Change --exp_name; --init_from can continue from them."
        )
    return Run(Path(job.init_from)) if job.init_from else None


def _config(run: Run, origin: Run | None, overrides: Mapping[str, Any]) -> RunConfig:
    """What describes another run's model carries over, and what describes its training does not."""
    config = run.config_with(overrides) if origin is run else RunConfig.from_flat(overrides)
    if origin and origin is not run:
        inherited = origin.config_with(overrides)
        config = dataclasses.replace(config, model=inherited.model, decoding=inherited.decoding)
    check(config, overrides)
    target = config.objective.transfer.target.partial_data_path
    return config.overridden({"partial_data_path": target and str(Path(target).absolute())})


def _check_job(job: TrainingJob, config: RunConfig, run: Run, origin: Run | None) -> None:
    needs_critic = {"critic_address": job.critic.critic_address, "dqn_pretrain": job.dqn_pretrain}
    for name, is_given in needs_critic.items():
        if is_given and not config.objective.actor.ac_training:
            raise InputError(f"--{name} is given without --ac_training. Add it, or drop both.")
    if job.dqn_gpu_num != CPU and not config.objective.actor.ac_training:
        _log.warning("Without --ac_training, --dqn_gpu_num has no effect.")
    if job.dqn_pretrain_steps != TrainingJob().dqn_pretrain_steps and not job.dqn_pretrain:
        _log.warning("Without --dqn_pretrain, --dqn_pretrain_steps has no effect.")
    if job.embedding and origin is run:
        _log.info("The run has its embeddings already, so --embedding is not read again.")
    elif job.embedding and origin:
        raise InputError("--embedding would replace what --init_from has learnt. Give one of them.")


def _check_cluster(cluster: Cluster, config: RunConfig, run: Run) -> None:
    size, turns = config.training.batch_size, config.training.accumulate_steps
    if size % (cluster.replicas * turns):
        raise InputError(
            f"--batch_size={size} does not split evenly over {cluster.replicas} device(s) and"
            f" --accumulate_steps={turns}. Make it a multiple of {cluster.replicas * turns}."
        )
    if cluster.is_chief:
        return
    if not run.checkpoints.folder.is_dir():
        raise InputError(f"{run.path} is not the first worker's folder. Share one --log_root.")
    is_finished = max(run.checkpoints.steps(), default=0) >= config.training.max_iter
    if not is_finished and (clash := differences(run.config.flat(), config.flat())):
        raise InputError(f"The first worker differs: its {clash}. Give all the same flags.")


def _reward(config: RunConfig, overrides: Mapping[str, Any]) -> Reward | None:
    """A given one is loaded without RL too, so that a wrong name shows at once."""
    settings = config.objective.reward
    reward = allowed_reward(settings, overrides)
    if not reward and config.objective.policy:
        raise InputError(
            f"The run's reward is {settings.reward_function}, and code is never loaded on a run"
            " folder's word. Give --reward_function again."
        )
    return reward if config.objective.policy else None


def _eval_flags(
    job: TrainingJob, config: RunConfig, datasets: list[Dataset], overrides: Mapping[str, Any]
) -> dict[str, Any]:
    if job.eval_data_path:
        find_files(job.eval_data_path)  # A wrong path should not come to light days later.
    elif not datasets[0].has("valid"):
        raise InputError(f"{datasets[0].path}: no valid split for --eval. Give --eval_data_path.")
    if not all(target.has("valid") for target in datasets[1:]):
        raise InputError(f"{datasets[1].path}: no valid split for --eval. Run `tfrl eval` apart.")
    flags = job.location.flat() | job.data.reading.flat() | job.critic.flat()
    flags |= config.evaluation.flat() | config.decoding.lengths.flat()
    flags |= config.objective.transfer.target.flat()
    if "reward_function" in overrides:
        flags |= config.objective.reward.flat()
    flags["gpu_num"] = job.placement.gpu_num
    return flags | {"data_path": job.eval_data_path or datasets[0].path}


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


def _embeddings(job: TrainingJob, vocabulary: Vocabulary, config: RunConfig) -> Any:
    width, encoding = config.model.architecture.emb_dim, job.data.reading.files.encoding
    return (
        read_embeddings(Path(job.embedding), vocabulary, width, encoding) if job.embedding else None
    )


def _wait_for(evaluator: "subprocess.Popen[str]", stop: threading.Event) -> None:
    while evaluator.poll() is None:
        if stop.wait(0.1):
            raise Interrupted("Stopped before the last checkpoint was evaluated.")
    if evaluator.returncode:
        raise failure(evaluator.returncode, "Training is done and saved, but the eval job failed")
