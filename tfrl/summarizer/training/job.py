"""A training job, on one worker or several, with its eval job beside it."""

import concurrent.futures
import contextlib
import functools
import logging
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from tfrl.errors import InputError, Interrupted
from tfrl.run.children import Process, child, failure, kept_alive
from tfrl.run.cluster import Cluster
from tfrl.run.folder import check_free, check_links, is_locked, locked, wait_until_unlocked
from tfrl.settings import differences
from tfrl.summarizer.config import RunConfig
from tfrl.summarizer.jobs import TrainingJob
from tfrl.summarizer.runs import Run
from tfrl.summarizer.training.fitting import fit
from tfrl.summarizer.training.setup import Setup
from tfrl.summarizer.training.trainer import Result
from tfrl.text.sources import find_sources

_log = logging.getLogger(__name__)

_EVAL_GRACE = 3  # Seconds. It has nothing to save, and scoring a checkpoint may take minutes.


def train(
    job: TrainingJob, overrides: Mapping[str, Any], cluster: Cluster, stop: threading.Event
) -> Result:
    """Only the chief writes to the run folder. Other workers read it once that is settled."""
    if cluster.is_chief:
        check_links(job.location.path)
        check_free(Run(job.location.path).checkpoints.folder, "trainer")
    else:
        cluster.meet()
    setup = Setup(job, overrides)
    _check_cluster(cluster, setup.config, setup.run)
    if not cluster.is_chief:
        return setup.finished or fit(setup.run, job, setup.read_folder(), cluster, stop)

    eval_flags = _eval_flags(setup, overrides) if job.eval else {}
    is_watched = job.eval or is_locked(setup.run.eval_folder)
    if setup.config.training.early_stopping_patience and not is_watched:
        _log.warning(
            "--early_stopping_patience needs the eval job: add --eval, or run `tfrl eval`."
        )
    with contextlib.ExitStack() as stack:
        # The eval job outlives the lock, whose release tells it that training has ended.
        with locked(setup.run.checkpoints.folder, "trainer"):
            start = functools.partial(_eval_job, setup.run, eval_flags)
            evaluator = stack.enter_context(kept_alive("The eval job", start)) if job.eval else None
            result = _lead(setup, cluster, stop)
        if evaluator:
            _wait_for(evaluator, stop)
    return result


def _lead(setup: Setup, cluster: Cluster, stop: threading.Event) -> Result:
    if result := setup.finished:
        cluster.meet()
        return result
    materials = setup.write_folder()
    cluster.meet()
    return fit(setup.run, setup.job, materials, cluster, stop)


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


def _eval_flags(setup: Setup, overrides: Mapping[str, Any]) -> dict[str, Any]:
    job, config, datasets = setup.job, setup.config, setup.datasets
    if job.eval_data_path:
        find_sources(job.eval_data_path)  # A wrong path should not come to light days later.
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


@contextlib.contextmanager
def _eval_job(run: Run, flags: Mapping[str, Any]) -> Iterator[Process]:
    wait_until_unlocked(run.eval_folder, _EVAL_GRACE + 1)  # A killed trainer's may be ending.
    with child("eval", flags, grace=_EVAL_GRACE) as process:
        yield process


def _wait_for(evaluator: "concurrent.futures.Future[int]", stop: threading.Event) -> None:
    while not evaluator.done():
        if stop.wait(0.1):
            raise Interrupted("Stopped before the last checkpoint was evaluated.")
    if status := evaluator.result():
        raise failure(status, "Training is done and saved, but the eval job failed")
