"""The workers of a cluster, by `TF_CONFIG` or by Slurm, and the wait until all have started."""

import contextlib
import dataclasses
import json
import os
import socket
import threading

import tensorflow as tf

from tfrl.errors import InputError, Interrupted
from tfrl.training.processes import stop_requests

_EXAMPLE = '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'
_SLURM_PORT = 20_000  # The lowest that workers under Slurm listen on.
_POLL_SECONDS = 0.5


@dataclasses.dataclass(frozen=True)
class Roster:
    """The workers of a cluster."""

    hosts: tuple[str, ...] = ("localhost",)  # Of each worker. The first is the chief.
    worker: int = 0  # This process's place among them.
    chief_port: int = 0


def read_roster() -> Roster:
    """Returns the workers that `TF_CONFIG` lists. Under `srun`, it first sets that if need be."""
    if not os.environ.get("TF_CONFIG") and "SLURM_STEP_NODELIST" in os.environ:
        os.environ["TF_CONFIG"] = _slurm_config()
    try:
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        jobs = resolver.cluster_spec().as_dict()
        tasks = [(job, n) for job in ("chief", "worker") for n in range(len(jobs.get(job, ())))]
        hosts, ports = zip(*(jobs[job][n].rsplit(":", 1) for job, n in tasks), strict=True)
        return Roster(hosts, tasks.index((resolver.task_type, resolver.task_id)), int(ports[0]))
    except (ValueError, TypeError, AttributeError):
        raise InputError(
            "--strategy=multi_worker needs TF_CONFIG to list the workers and name this one, like"
            f" {_EXAMPLE}. It is {os.environ.get('TF_CONFIG') or 'not set'}."
        ) from None


def _slurm_config() -> str:
    """Returns the `TF_CONFIG` that makes a worker of each task of this `srun` step."""
    try:
        port = _SLURM_PORT + 100 * (int(os.environ["SLURM_JOB_ID"]) % 100)  # Jobs may share a node.
        # Slurm assigns the GPUs. These numbers only make the resolver list every task.
        tasks = int(os.environ["SLURM_STEP_NUM_TASKS"])
        resolver = tf.distribute.cluster_resolver.SlurmClusterResolver(
            port_base=port, gpus_per_node=tasks, gpus_per_task=1, auto_set_gpu=False
        )
        workers = resolver.cluster_spec().job_tasks("worker")
        # The resolver puts node10 before node9, so a task's rank may not be its place in the list.
        own = f"{os.environ['SLURMD_NODENAME']}:{port + int(os.environ['SLURM_LOCALID'])}"
        task = {"type": "worker", "index": workers.index(own)}
    except (KeyError, ValueError, RuntimeError) as error:
        raise InputError(
            f"Slurm's variables do not describe the workers ({error}). Start the command with"
            " srun, or set TF_CONFIG."
        ) from None
    return json.dumps({"cluster": {"worker": workers}, "task": task})


def wait_for_workers(roster: Roster) -> None:
    """Returns once every worker has called this, or raises `Interrupted` after a signal.

    TensorFlow would wait too, but it ignores signals meanwhile. So the workers first meet on the
    chief's port. Each connects, and the chief hangs up when all are there.
    """
    if len(roster.hosts) == 1:
        return
    with stop_requests() as stop:
        if roster.worker == 0:
            _accept_all(roster, stop)
        else:
            _wait_for_chief(roster, stop)
        if stop.is_set():
            raise Interrupted("Stopped while waiting for the other workers.")


def _accept_all(roster: Roster, stop: threading.Event) -> None:
    """Holds a connection from each other worker. It frees the port before it hangs up."""
    address, missing = ("", roster.chief_port), len(roster.hosts) - 1
    has_ipv6 = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if has_ipv6 else socket.AF_INET
    with (
        contextlib.ExitStack() as connections,
        socket.create_server(address, family=family, dualstack_ipv6=has_ipv6) as server,
    ):
        server.settimeout(_POLL_SECONDS)
        while missing and not stop.is_set():
            with contextlib.suppress(TimeoutError):
                connections.enter_context(server.accept()[0])
                missing -= 1


def _wait_for_chief(roster: Roster, stop: threading.Event) -> None:
    """Tries to connect until the chief listens, and then waits until it hangs up."""
    address = roster.hosts[0].strip("[]"), roster.chief_port
    while not stop.is_set():
        with (
            contextlib.suppress(OSError),
            socket.create_connection(address, _POLL_SECONDS) as chief,
        ):
            while not stop.is_set():
                with contextlib.suppress(TimeoutError):
                    chief.recv(1)
                    return
        stop.wait(_POLL_SECONDS)
