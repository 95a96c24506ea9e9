"""Training one model on several devices or workers, and with gradient accumulation.

`Cluster` is the processes and devices, through `tf.distribute`. `DataParallel` splits a batch among
them, and into accumulation steps.
"""

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrl.errors import Error, InputError, Interrupted, NotFinite
from tfrl.training.compiling import Function, compiled
from tfrl.training.devices import Placement, already_started, check_gpu
from tfrl.training.roster import Roster, read_roster, wait_for_workers

_log = logging.getLogger(__name__)

_ANOTHER_STOPPED = "Another worker has stopped, and its message says why."
_BROKEN_LINK = (
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
)


class WorkerLost(Error):
    """Another worker has gone, so no more steps can be taken."""


class Cluster:
    """The workers and devices that train together. By default it is one process with one device."""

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
        """Returns the mean of nested tensors over all replicas. Every worker must call it."""
        try:
            return self._reduce(per_replica)
        except _BROKEN_LINK:
            raise WorkerLost("Another worker is gone. Start all of them again to resume.") from None

    def mean_of_workers(self, metrics: Mapping[str, Any]) -> dict[str, float]:
        """Returns each metric's mean over the workers. Every worker must call it."""
        values = np.array(list(metrics.values()), np.float64)
        if self.workers > 1 and metrics:
            values = self.mean(tf.constant(values)).numpy()
        return dict(zip(metrics, values.tolist(), strict=True))

    def reduce_any(self, holds: bool) -> bool:
        """Tells whether `holds` is true in any worker. Every worker must call it."""
        return self.mean_of_workers({"share": holds})["share"] > 0

    def barrier(self) -> None:
        """Waits until every worker has called this."""
        self.reduce_any(False)

    @contextlib.contextmanager
    def all_or_none(self) -> Iterator[None]:
        """Runs a block in every worker. If it raises in one of them, it raises in all.

        Otherwise the others would wait for that worker at the next gradient update.
        """
        try:
            yield
        except Error as error:
            is_skip = isinstance(error, NotFinite)
            with contextlib.suppress(WorkerLost):
                others = self.mean_of_workers({"failed": not is_skip, "skipped": is_skip})
                if is_skip and others["failed"]:
                    raise Interrupted(_ANOTHER_STOPPED) from None
            raise
        others = self.mean_of_workers({"failed": False, "skipped": False})
        if others["failed"]:
            raise Interrupted(_ANOTHER_STOPPED)
        if others["skipped"]:
            raise NotFinite("Another worker's outputs are not finite.")

    def _mean(self, per_replica: Any) -> Any:
        def reduce(values: Any) -> Any:
            placed = tf.nest.map_structure(tf.identity, values)  # An argument has no device.
            return tf.distribute.get_replica_context().all_reduce("MEAN", placed)

        reduced = self.strategy.run(reduce, (per_replica,))
        return self.strategy.experimental_local_results(reduced)[0]


SINGLE = Cluster()


def join(placement: Placement) -> Cluster:
    """Returns the cluster that --strategy asks for, once all its workers have started.

    Call this before any op runs, and before signal handlers are set, since it replaces SIGTERM's.
    """
    if placement.strategy == "none":
        return SINGLE
    if placement.strategy == "mirrored":
        devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
        cluster = Cluster(tf.distribute.MirroredStrategy([device.name for device in devices]))
    else:
        cluster = _join_workers(placement.insecure)
    for device in cluster.strategy.extended.worker_devices:
        if "GPU" in device:
            check_gpu(device)
    if cluster.replicas > 1:
        _log.info("Each batch is shared among %d devices.", cluster.replicas)
    else:
        _log.warning("There is only one device, so --strategy has no effect.")
    return cluster


def _join_workers(insecure: bool) -> Cluster:
    roster = read_roster()
    if not insecure:
        raise InputError(
            "--strategy=multi_worker opens a port on every network interface, without"
            " authentication, and anyone who reaches it can run code in this process. Add"
            " --insecure if you trust the network, or use --strategy=mirrored on one machine."
        )
    # gRPC would send the workers' calls through any `https_proxy`, and wait there for ever.
    direct = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy", "")  # noqa: SIM112
    os.environ["no_grpc_proxy"] = ",".join(filter(None, [direct, *roster.hosts]))  # noqa: SIM112
    kinds = tf.distribute.experimental.CommunicationImplementation
    kind = kinds.NCCL if tf.config.get_visible_devices("GPU") else kinds.AUTO
    options = tf.distribute.experimental.CommunicationOptions(implementation=kind)
    _log.info("Waiting for all %d workers.", len(roster.hosts))
    wait_for_workers(roster)
    try:
        strategy = tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
    except RuntimeError:
        raise already_started("--strategy=multi_worker") from None
    except tf.errors.OpError as error:
        cause = error.message.partition("\n")[0]
        raise Error(
            f"The workers could not connect to each other: {cause}. Check TF_CONFIG."
        ) from None
    return Cluster(strategy, roster)


class DataParallel:
    """Runs a function of a batch in parts: on several devices at once, and several times in turn.

    Arguments of two or more axes are split along the first. Scalars and vectors go to every part.
    Each worker keeps the weights on its first device, and lends them to the others for a call. So
    the model and the optimizer are the ones that a single device uses, and the update is compiled
    whole.
    """

    def __init__(
        self, cluster: Cluster, accumulation_steps: int, variables: Sequence[keras.Variable]
    ) -> None:
        """`variables` must be all the variables that the functions read, also frozen ones."""
        self.cluster, self.variables = cluster, variables
        self._strategy, self._accumulation_steps = cluster.strategy, accumulation_steps
        self.is_whole = cluster.replicas * accumulation_steps == 1

    def joined(
        self, function: Function, replaced: Mapping[str, tf.Tensor] | None = None
    ) -> Function:
        """Compiles a function that returns a result for each row. Other workers take no part.

        The function sees the values in `replaced` in place of the variables of those paths.
        """
        if self.is_whole and not replaced:
            return compiled(function)
        on_device = self._with_lent_weights(function)
        if self.is_whole:
            return lambda *arguments: on_device(self._weights(replaced), arguments)

        @tf.function(autograph=False)
        def run_part(arguments: Any) -> Any:
            results = self._strategy.run(on_device, (self._weights(replaced), arguments))
            return self._strategy.experimental_local_results(results)

        def join(*parts: tf.Tensor | None) -> tf.Tensor | None:
            return None if parts[0] is None else tf.concat(parts, 0)

        def run(*arguments: Any) -> Any:
            results = [result for part in self._split(arguments) for result in run_part(part)]
            return tf.nest.map_structure(join, *results)

        return run

    def averaged(self, function: Function) -> Function:
        """Compiles a function that returns means over its rows. Every worker must call it."""
        on_device = self._with_lent_weights(function)

        def add(total: Any, weights: list[tf.Tensor], arguments: Any) -> Any:
            part = tf.nest.map_structure(
                lambda x: x / self._accumulation_steps, on_device(weights, arguments)
            )
            return part if total is None else tf.nest.map_structure(tf.add, total, part)

        @tf.function(autograph=False)
        def run_part(total: Any, arguments: Any) -> Any:
            return self._strategy.run(add, (total, self._weights(), arguments))

        def run(*arguments: Any) -> Any:
            total = None
            for part in self._split(arguments):
                total = run_part(total, part)
            return self.cluster.mean(total)

        return run

    def _weights(self, replaced: Mapping[str, tf.Tensor] | None = None) -> list[tf.Tensor]:
        return [tf.convert_to_tensor((replaced or {}).get(x.path, x)) for x in self.variables]

    def _with_lent_weights(self, function: Function) -> Function:
        def run(weights: list[tf.Tensor], arguments: Any) -> Any:
            with keras.StatelessScope(list(zip(self.variables, weights, strict=True))):
                return function(*arguments)

        return compiled(run)

    def _split(self, arguments: Any) -> Iterator[Any]:
        """Yields, for each accumulation step, the arguments of each of this worker's devices."""
        devices = self.cluster.own_replicas
        count = devices * self._accumulation_steps
        columns = [
            tf.split(x, count) if x.shape.rank > 1 else [x] * count
            for x in map(tf.convert_to_tensor, tf.nest.flatten(arguments))
        ]
        parts = (tf.nest.pack_sequence_as(arguments, row) for row in zip(*columns, strict=True))
        for _ in range(self._accumulation_steps):  # It asks for its devices' values in order.
            yield self._strategy.experimental_distribute_values_from_function(lambda _: next(parts))
