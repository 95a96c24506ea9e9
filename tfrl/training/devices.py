"""Where a job's arithmetic runs. A run folder remembers none of this.

The process's memory: reusing it from step to step, and running out of it.

Starting TensorFlow in a process of our own.
"""

import contextlib
import ctypes
import dataclasses
import importlib
import logging
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from tfrl.errors import InputError, OutOfMemory
from tfrl.settings import Settings, setting

_log = logging.getLogger(__name__)

CPU = -1  # As a GPU's number.


def gpu_setting() -> Any:
    return setting(0, "Which of the visible GPUs to use, if any; -1 takes the CPU.", at_least=CPU)


@dataclasses.dataclass(frozen=True)
class Placement(Settings):
    gpu_num: int = gpu_setting()
    strategy: str = setting(
        "none",
        "Share each batch among this machine's visible GPUs, or those of TF_CONFIG's workers.",
        choices=("none", "mirrored", "multi_worker"),
    )
    insecure: bool = setting(
        False, "Allow --strategy=multi_worker, whose port runs the code of anyone who reaches it."
    )
    cpu_devices: int = setting(
        1, "Split the CPU into this many devices, to try --strategy without GPUs.", at_least=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cpu_devices > 1 and self.strategy == "none":
            raise InputError("--cpu_devices needs --strategy. Add that, or leave this out.")
        if self.gpu_num > 0 and self.strategy != "none":
            raise InputError(
                "--strategy takes every visible GPU. Choose them with CUDA_VISIBLE_DEVICES instead"
                " of --gpu_num."
            )


_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """XLA allocates its scratch space on every step. By default glibc maps it afresh each time, and
    the page faults take about a quarter of a small model's step."""
    if _GLIBC:
        _GLIBC.mallopt(_M_ARENA_MAX, 1)  # Other arenas map large blocks whatever they are told.
        _GLIBC.mallopt(_M_MMAP_MAX, 0)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


@contextlib.contextmanager
def trimmed_if_grown() -> Iterator[None]:
    """Around a step. One that grows the heap often leaves its scratch space split by a small
    allocation, so that the next takes another. Giving the pages back keeps only one resident."""
    if not _GLIBC:
        yield
        return
    _GLIBC.sbrk.restype = ctypes.c_void_p
    end = _GLIBC.sbrk(ctypes.c_ssize_t(0))
    yield
    if _GLIBC.sbrk(ctypes.c_ssize_t(0)) > end:
        _GLIBC.malloc_trim(ctypes.c_size_t(2**31 - 1))  # The heap's end stays where it is.


@contextlib.contextmanager
def memory_advice(remedy: str) -> Iterator[None]:
    """Turns running out of memory, on any device, into one line."""
    try:
        yield
    except Exception as error:
        tf = sys.modules.get("tensorflow")
        if isinstance(
            error, (MemoryError, tf.errors.ResourceExhaustedError) if tf else MemoryError
        ):
            raise OutOfMemory(f"Out of memory. {remedy}") from None
        raise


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
