"""Starting TensorFlow in a process of our own."""

import contextlib
import ctypes
import importlib
import logging
import os
import platform
import sys
from collections.abc import Iterator

_log = logging.getLogger(__name__)
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def start_tensorflow(*, use_gpu: bool = True, threads: int = 0) -> None:
    """Import it quietly and set up its devices. Call this before anything else imports it."""
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    _keep_freed_memory()
    with (
        _silenced_stderr() if os.environ["TF_CPP_MIN_LOG_LEVEL"] == "3" else contextlib.ExitStack()
    ):
        tf = importlib.import_module("tensorflow")
        gpus = tf.config.list_physical_devices("GPU")[: int(use_gpu)]
    tf.get_logger().setLevel(logging.ERROR)
    tf.config.set_visible_devices(gpus, "GPU")
    for gpu in gpus:  # So that a trainer and its eval job can share the card.
        tf.config.experimental.set_memory_growth(gpu, True)
    with contextlib.suppress(RuntimeError):  # Once it has run an op, it keeps its threads.
        tf.config.threading.set_intra_op_parallelism_threads(threads)
        tf.config.threading.set_inter_op_parallelism_threads(threads)
    if use_gpu:
        _log.info("Running on %s.", gpus[0].name if gpus else "the CPU")


def _keep_freed_memory() -> None:
    """XLA allocates its scratch space on every step. By default glibc maps it afresh each time, and
    the page faults take about a quarter of a small model's step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)  # Other arenas map large blocks whatever they are told.
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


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
