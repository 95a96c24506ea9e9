"""The devices and processes that train one model together, through `tf.distribute`."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfrl.errors import Error, InputError
from tfrl.run.config import Placement

_log = logging.getLogger(__name__)

_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'
_BROKEN_LINK = (
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
)


class WorkerLost(Error):
    """Another worker has gone, so no more steps can be taken."""


@dataclasses.dataclass(frozen=True)
class Roster:
    hosts: tuple[str, ...] = ("localhost",)  # Of each worker. The first is the chief.
    worker: int = 0  # This process's place among them.


class Cluster:
    """By default, one process with one device."""

    def __init__(
        self, strategy: tf.distribute.Strategy | None = None, roster: Roster | None = None
    ) -> None:
        self.strategy = strategy or tf.distribute.get_strategy()
        self.roster = roster or Roster()
        self.workers = len(self.roster.hosts)
        self.replicas: int = self.strategy.num_replicas_in_sync
        self.own_replicas = self.replicas // self.workers
        self.is_chief = self.roster.worker == 0
        self._reduce = tf.function(self._mean, autograph=False)

    def mean(self, per_replica: Any) -> Any:
        """Over every worker's replicas, for nested tensors. It waits for all workers to call it."""
        try:
            return self._reduce(per_replica)
        except _BROKEN_LINK:
            raise WorkerLost("Another worker is gone. Start all of them again to resume.") from None

    def mean_of_workers(self, figures: Mapping[str, Any]) -> dict[str, float]:
        values = np.array(list(figures.values()), np.float64)
        if self.workers > 1 and figures:
            values = self.mean(tf.constant(values)).numpy()
        return dict(zip(figures, values.tolist(), strict=True))

    def anyone(self, holds: bool) -> bool:
        return self.mean_of_workers({"share": holds})["share"] > 0

    def meet(self) -> None:
        self.anyone(False)

    def _mean(self, per_replica: Any) -> Any:
        def reduce(values: Any) -> Any:
            placed = tf.nest.map_structure(tf.identity, values)  # An argument has no device.
            return tf.distribute.get_replica_context().all_reduce("MEAN", placed)

        reduced = self.strategy.run(reduce, (per_replica,))
        return self.strategy.experimental_local_results(reduced)[0]


def join(placement: Placement) -> Cluster:
    """Call this before any op runs, and before signal handlers are set: it replaces SIGTERM's."""
    if placement.strategy == "none":
        return Cluster()
    if placement.strategy == "mirrored":
        devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
        cluster = Cluster(tf.distribute.MirroredStrategy([device.name for device in devices]))
    else:
        roster = _roster()
        if not placement.insecure:
            raise InputError(
                "--strategy=multi_worker opens a port on every network interface, without"
                " authentication, and anyone who reaches it can run code in this process. Add"
                " --insecure if you trust the network, or use --strategy=mirrored on one machine."
            )
        _log.info("Waiting for all %d workers.", len(roster.hosts))
        try:
            cluster = Cluster(tf.distribute.MultiWorkerMirroredStrategy(), roster)
        except tf.errors.OpError as error:
            cause = error.message.partition("\n")[0]
            raise Error(f"The workers could not meet: {cause}. Check TF_CONFIG.") from None
    if cluster.replicas > 1:
        _log.info("Each batch is shared among %d devices.", cluster.replicas)
    else:
        _log.warning("There is only one device, so --strategy has no effect.")
    return cluster


def _roster() -> Roster:
    try:
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        jobs = resolver.cluster_spec().as_dict()
        tasks = [(job, n) for job in ("chief", "worker") for n in range(len(jobs.get(job, ())))]
        hosts = tuple(jobs[job][number].rsplit(":", 1)[0] for job, number in tasks)
        return Roster(hosts, tasks.index((resolver.task_type, resolver.task_id)))
    except (ValueError, TypeError, AttributeError):
        raise InputError(
            "--strategy=multi_worker needs TF_CONFIG to list the workers and name this one, like"
            f" {_EXAMPLE}. It is {os.environ.get('TF_CONFIG') or 'not set'}."
        ) from None
