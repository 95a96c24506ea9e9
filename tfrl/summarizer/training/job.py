"""A training job, on one worker or several, with its eval job beside it."""

import contextlib
import logging
import threading
from collections.abc import Mapping
from typing import Any

from tfrl.errors import InputError
from tfrl.run.cluster import Cluster
from tfrl.run.folder import check_free, is_locked, locked, run_flags
from tfrl.settings import differences
from tfrl.summarizer.config import RunConfig
from tfrl.summarizer.jobs import TrainingJob
from tfrl.summarizer.runs import Run
from tfrl.summarizer.training.evaluator import Evaluator, started_evaluator
from tfrl.summarizer.training.fitting import fit
from tfrl.summarizer.training.resuming import how_to_go_on
from tfrl.summarizer.training.setup import Setup
from tfrl.summarizer.training.trainer import Result
from tfrl.text.sources import find_sources

_log = logging.getLogger(__name__)


def train(
    job: TrainingJob,
    overrides: Mapping[str, Any],
    has_recipe: bool,
    cluster: Cluster,
    stop: threading.Event,
) -> Result:
    """Only the chief writes to the run folder. Other workers read it once that is settled."""
    if cluster.is_chief:
        Run(job.location.path).check_writable()
        check_free(Run(job.location.path).checkpoints.folder, "trainer")
    else:
        cluster.meet()
    setup = Setup(job, overrides, has_recipe)
    run = setup.run
    _check_cluster(cluster, setup.config, run)
    if not cluster.is_chief:
        return setup.finished or fit(run, job, setup.read_folder(), cluster, stop)

    eval_flags = _eval_flags(setup, overrides) if setup.evaluates else {}
    is_watched = setup.evaluates or setup.finished or is_locked(run.eval_folder)
    if setup.config.training.early_stopping_patience and not is_watched:
        _log.warning(
            "--early_stopping_patience needs the eval job: add --eval, or run `tfrl eval %s`.",
            run_flags(run.path),
        )
    with contextlib.ExitStack() as stack:
        # The eval job outlives the lock, whose release tells it that training has ended.
        with locked(run.checkpoints.folder, "trainer"), run.settings_on_trial():
            materials = None if setup.finished else setup.write_folder()
            evaluator: Evaluator | None = None
            if setup.evaluates:
                evaluator = stack.enter_context(started_evaluator(run, eval_flags))
            cluster.meet()
            if result := setup.finished:
                remedy = how_to_go_on(run, result)
                _log.info("The run is finished, at step %d. %s to go on.", result.step, remedy)
            else:
                assert materials
                result = fit(run, job, materials, cluster, stop, evaluator)
        if evaluator:
            evaluator.wait_for_end(stop)
    return result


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
    if eval_data_path := setup.provenance.eval_data_path:
        find_sources(eval_data_path)  # A wrong path should not come to light days later.
    elif not datasets[0].has("valid"):
        raise InputError(f"{datasets[0].path}: no valid split for --eval. Give --eval_data_path.")
    if not all(target.has("valid") for target in datasets[1:]):
        raise InputError(
            f"{datasets[1].path}: no valid split for --eval. Run `tfrl eval"
            f" {run_flags(setup.run.path)}` apart, with another --partial_data_path."
        )
    flags = job.location.flat() | job.data.reading.flat() | job.critic.flat()
    flags |= config.evaluation.flat() | config.decoding.lengths.flat()
    flags |= config.objective.transfer.target.flat()
    if "reward_function" in overrides:
        flags |= config.objective.reward.flat()
    flags |= {"gpu_num": job.placement.gpu_num, "rerank": not setup.finished}
    return flags | {"data_path": eval_data_path or datasets[0].path}
