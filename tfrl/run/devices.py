"""Starting TensorFlow in a process of our own."""

import contextlib
import importlib
import logging
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from tfrl.errors import InputError
from tfrl.run.config import CPU, Placement
from tfrl.run.memory import keep_freed_memory

_log = logging.getLogger(__name__)


def start_tensorflow(
    gpu: int = CPU, *, threads: int = 0, graphs: int = 0, split: Placement | None = None
) -> None:
    """Import it quietly and set up its devices. Call this before anything else imports it.

    `threads` limits those of an op, and `graphs` how many ops run side by side.
    """
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    keep_freed_memory()
    with (
        _silenced_stderr() if os.environ["TF_CPP_MIN_LOG_LEVEL"] == "3" else contextlib.ExitStack()
    ):
        tf = importlib.import_module("tensorflow")
        present = [] if gpu == CPU else tf.config.list_physical_devices("GPU")
    tf.get_logger().setLevel(logging.ERROR)
    gpus = present if split and split.strategy != "none" else present[gpu : gpu + 1]
    if present and not gpus:
        raise InputError(
            f"There is no GPU {gpu}: TensorFlow sees {len(present)}, numbered from 0. Give one of"
            " those, or -1 for the CPU."
        )
    tf.config.set_visible_devices(gpus, "GPU")
    for device in gpus:  # So that a trainer, its eval job and its critic can share a card.
        tf.config.experimental.set_memory_growth(device, True)
    if split and split.cpu_devices > 1:
        parts = [tf.config.LogicalDeviceConfiguration()] * split.cpu_devices
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
    with contextlib.suppress(RuntimeError):  # Once it has run an op, it keeps its threads.
        tf.config.threading.set_intra_op_parallelism_threads(threads)
        tf.config.threading.set_inter_op_parallelism_threads(graphs or threads)
    if gpu != CPU:
        _announce(tf, gpus)


def _announce(tf: Any, gpus: list[Any]) -> None:
    names = [
        f"{gpu.name.removeprefix('/physical_device:')}"
        f" ({tf.config.experimental.get_device_details(gpu).get('device_name', 'unnamed')})"
        for gpu in gpus
    ]
    _log.info("Running on %s.", ", ".join(names) or "the CPU")
    if not gpus and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and _has_nvidia_card():
        _log.warning(
            "This machine has a GPU that TensorFlow cannot use. Install tfrl's `gpu` extra, and"
            " check CUDA_VISIBLE_DEVICES; with TF_CPP_MIN_LOG_LEVEL=0, TensorFlow gives its reason."
        )


def _has_nvidia_card() -> bool:
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=10, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return listing.stdout.startswith(b"GPU")


@contextlib.contextmanager
def _silenced_stderr() -> Iterator[None]:
    """Native libraries print before they read the log level."""
    sys.stderr.flush()
    saved, sink = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(sink, 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
        os.close(sink)
