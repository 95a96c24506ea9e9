"""Starting TensorFlow and Keras: the backend, the devices, and the process's memory.

This module imports neither of them until it is asked to, since they must be configured first.
"""

import contextlib
import ctypes
import gc
import importlib
import logging
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from tfrl.errors import Error, InputError, OutOfMemory
from tfrl.settings import Settings, setting
from tfrl.training import program_cache

_log = logging.getLogger(__name__)

CPU = -1  # As a GPU's number.
# On an H100, the driver must compile some of TensorFlow's kernels, and older drivers cannot.
_OLDEST_DRIVER = 555


def gpu_setting() -> Any:
    return setting(0, "Which of the visible GPUs to use, if any; -1 takes the CPU.", at_least=CPU)


class Placement(Settings):
    """The devices that training runs on. A run folder does not store them."""

    TITLE = "Devices"

    gpu_num: int = gpu_setting()
    strategy: str = setting(
        "none",
        "How to divide each batch. mirrored uses this machine's GPUs, and multi_worker uses the"
        " workers in TF_CONFIG or the tasks of Slurm's srun.",
        choices=("none", "mirrored", "multi_worker"),
    )
    insecure: bool = setting(
        False,
        "Allow --strategy=multi_worker. Anyone who can reach a worker's port can run code in it.",
    )
    cpu_devices: int = setting(
        1, "Split the CPU into this many devices, to try --strategy without GPUs.", at_least=1
    )

    def validate(self) -> None:
        if self.cpu_devices > 1 and self.strategy == "none":
            raise InputError("--cpu_devices needs --strategy. Add that, or leave this out.")
        if self.gpu_num > 0 and self.strategy != "none":
            raise InputError(
                "--strategy takes every visible GPU. Choose them with CUDA_VISIBLE_DEVICES instead"
                " of --gpu_num."
            )


_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def _keep_freed_memory() -> None:
    """Tells glibc to reuse freed memory, and not to give it back to the system.

    XLA allocates its scratch space on every step. By default glibc maps it afresh each time, and
    the page faults take about a quarter of a small model's step.
    """
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_MAX, 0)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


@contextlib.contextmanager
def trimmed_if_grown() -> Iterator[None]:
    """Gives unused pages back to the system, if the training step inside has grown the heap.

    Such a step often leaves its scratch space split by a small allocation, so that the next step
    takes another. Giving the pages back keeps only one of them resident.
    """
    if not _GLIBC:
        yield
        return
    _GLIBC.sbrk.restype = ctypes.c_void_p
    end = _GLIBC.sbrk(ctypes.c_ssize_t(0))
    yield
    if _GLIBC.sbrk(ctypes.c_ssize_t(0)) > end:
        trim_heap()


def trim_heap() -> None:
    """Gives unused pages back to the system. The heap's end stays where it is."""
    if _GLIBC:
        _GLIBC.malloc_trim(ctypes.c_size_t(2**31 - 1))


def is_out_of_memory(error: BaseException) -> bool:
    """Tells whether an error is a failed allocation, on any device."""
    if not (tf := sys.modules.get("tensorflow")):
        return isinstance(error, MemoryError)
    if isinstance(error, tf.errors.InternalError):  # There was no room to copy an input to a GPU.
        return "Dst tensor is not initialized" in error.message
    return isinstance(error, MemoryError | tf.errors.ResourceExhaustedError)


@contextlib.contextmanager
def memory_advice(remedy: str) -> Iterator[None]:
    """Turns running out of memory into an `OutOfMemory` that gives the remedy, and any notes."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        notes = getattr(error, "__notes__", [])
        raise OutOfMemory(" ".join(["Out of memory.", remedy, *notes])) from None


def start_tensorflow(
    gpu: int = CPU, *, threads: int = 0, graphs: int = 0, split: Placement | None = None
) -> None:
    """Imports TensorFlow quietly, and sets up its devices, in a process that tfrl owns.

    Call this before anything else imports TensorFlow.

    Args:
        gpu: The only GPU to leave visible, or -1 for none.
        threads: The most threads that one op uses; 0 leaves that to TensorFlow.
        graphs: The most ops that run side by side; 0 takes `threads`.
        split: If it has a strategy, all GPUs stay visible.
    """
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    program_cache.turn_on()
    _keep_freed_memory()
    if _GLIBC:
        _GLIBC.mallopt(_M_ARENA_MAX, 1)  # Other arenas map large blocks whatever they are told.
    with (
        _silenced_stderr() if os.environ["TF_CPP_MIN_LOG_LEVEL"] == "3" else contextlib.ExitStack()
    ):
        tf = sys.modules.get("tensorflow") or _import_tensorflow()
        present = [] if gpu == CPU else tf.config.list_physical_devices("GPU")
    tf.get_logger().setLevel(logging.ERROR)
    gpus = present if split and split.strategy != "none" else present[gpu : gpu + 1]
    if present and not gpus:
        raise _no_such_gpu(gpu, len(present))
    tf.config.set_visible_devices(gpus, "GPU")
    for device in gpus:  # So that a trainer, its eval job and its critic can share a card.
        tf.config.experimental.set_memory_growth(device, True)
    if split:
        _split_cpu(tf, split.cpu_devices)
    with contextlib.suppress(RuntimeError):  # Once it has run an op, it keeps its threads.
        tf.config.threading.set_intra_op_parallelism_threads(threads)
        tf.config.threading.set_inter_op_parallelism_threads(graphs or threads)
    if gpu != CPU:
        _announce(tf, gpus)
    if gpus and not (split and split.strategy != "none"):  # A strategy must precede the first op.
        check_gpu("GPU:0")


def _import_tensorflow() -> Any:
    """Imports TensorFlow and Keras, without the work that no command needs."""
    # Keras imports these for audio files and plots if it can. They stay available to other code.
    unused = [name for name in ("scipy.signal", "matplotlib") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(unused))  # type: ignore[arg-type]
    gc.disable()  # It would scan the modules' objects again and again, and they all stay alive.
    try:
        return importlib.import_module("tensorflow")
    finally:
        gc.freeze()
        gc.enable()
        for name in unused:
            del sys.modules[name]


def check_gpu(device: str) -> None:
    """Runs a first op on a GPU, and explains a failure, whose cause TensorFlow only warns of."""
    tf = importlib.import_module("tensorflow")
    try:
        with tf.device(device):
            tf.tanh(tf.ones(2)).numpy()
    except (RuntimeError, tf.errors.OpError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise Error(f"The GPU failed at its first operation: {cause}. {_gpu_remedy()}") from None


def _gpu_remedy() -> str:
    cards = _nvidia_smi("--query-gpu=driver_version,compute_mode", "--format=csv,noheader")
    remedies = []
    if "Exclusive" in cards:
        remedies.append(
            "A card in exclusive mode admits one process. End any other, and give the eval job"
            " another device with --eval_gpu_num."
        )
    if (driver := cards.partition(".")[0]).isdecimal() and int(driver) < _OLDEST_DRIVER:
        remedies.append(
            f"The NVIDIA driver's version is {driver}. On an H100 or a newer card, TensorFlow needs"
            f" {_OLDEST_DRIVER} or later."
        )
    return " ".join([*remedies, "With TF_CPP_MIN_LOG_LEVEL=0, TensorFlow says more."])


def take_gpu_memory_on_demand() -> None:
    """Keeps TensorFlow from taking whole cards, unless the user's program has set them up."""
    tf = importlib.import_module("tensorflow")
    with contextlib.suppress(RuntimeError, ValueError):
        for gpu in tf.config.get_visible_devices("GPU"):
            tf.config.experimental.set_memory_growth(gpu, True)


def import_keras() -> None:
    """Imports Keras with its TensorFlow backend, whatever `keras.json` or the environment names."""
    if "keras" not in sys.modules:
        # `import tensorflow` tries to import Keras. If the backend in `keras.json` is not
        # installed, it hides the failure and leaves some modules behind that have chosen it.
        for name in [name for name in sys.modules if name.startswith("keras.")]:
            del sys.modules[name]
        named = os.environ.get("KERAS_BACKEND")
        os.environ["KERAS_BACKEND"] = "tensorflow"
        try:
            importlib.import_module("keras")
        finally:  # The program's own child processes keep the backend that it chose.
            del os.environ["KERAS_BACKEND"]
            os.environ.update({"KERAS_BACKEND": named} if named else {})
    if (backend := sys.modules["keras"].backend.backend()) != "tensorflow":
        raise InputError(
            f"Keras is already imported with its {backend} backend, and tfrl needs the TensorFlow"
            " one. Set the environment variable KERAS_BACKEND=tensorflow before Keras or TensorFlow"
            " is imported, or use the `tfrl` command, which has a process of its own."
        )


@contextlib.contextmanager
def borrowed_tensorflow(placement: Placement) -> Iterator[None]:
    """Runs the block on the chosen device, in a process that belongs to the user's program.

    Unlike `start_tensorflow`, it hides no device, and puts back the settings that it changes.
    """
    import_keras()
    keras, tf = sys.modules["keras"], importlib.import_module("tensorflow")
    gpus = tf.config.get_visible_devices("GPU")
    if placement.gpu_num >= len(gpus) > 0:
        raise _no_such_gpu(placement.gpu_num, len(gpus))
    take_gpu_memory_on_demand()
    _split_cpu(tf, placement.cpu_devices)
    device = f"GPU:{placement.gpu_num}" if gpus and placement.gpu_num != CPU else "CPU:0"
    if device != "CPU:0" and placement.strategy == "none":
        check_gpu(device)
    policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy("float32")
    _keep_freed_memory()
    try:
        with tf.device(device) if placement.strategy == "none" else contextlib.nullcontext():
            yield
    finally:
        keras.config.set_dtype_policy(policy)
        if _GLIBC:  # These are the limits that glibc's own adjustment ends at.
            _GLIBC.mallopt(_M_MMAP_MAX, 2**16)
            _GLIBC.mallopt(_M_MMAP_THRESHOLD, 2**25)
            _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2**26)
            _GLIBC.malloc_trim(ctypes.c_size_t(0))


def _split_cpu(tf: Any, count: int) -> None:
    if count == 1:
        return
    parts = [tf.config.LogicalDeviceConfiguration()] * count
    try:
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
    except RuntimeError:
        raise already_started("--cpu_devices") from None


def already_started(flag: str) -> InputError:
    """Returns the error for a flag that TensorFlow can follow only before its first op."""
    return InputError(
        f"TensorFlow has already run in this process, so it cannot take {flag}. Train before"
        " anything else uses TensorFlow, or leave out the callbacks, so that training gets a"
        " process of its own."
    )


def _no_such_gpu(gpu: int, count: int) -> InputError:
    return InputError(
        f"There is no GPU {gpu}: TensorFlow sees {count}, numbered from 0. Give one of those, or -1"
        " for the CPU."
    )


def _announce(tf: Any, gpus: list[Any]) -> None:
    names = [
        f"{gpu.name.removeprefix('/physical_device:')}"
        f" ({tf.config.experimental.get_device_details(gpu).get('device_name', 'unnamed')})"
        for gpu in gpus
    ]
    _log.info("Running on %s.", ", ".join(names) or "the CPU")
    wants_gpu = os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
    if wants_gpu and not gpus and _nvidia_smi("-L").startswith("GPU"):
        _log.warning(
            "This machine has a GPU that TensorFlow cannot use. Install tfrl's `gpu` extra, and"
            " check CUDA_VISIBLE_DEVICES; with TF_CPP_MIN_LOG_LEVEL=0, TensorFlow gives its reason."
        )


def _nvidia_smi(*arguments: str) -> str:
    """Returns what NVIDIA's tool prints, or nothing if it is missing or hangs."""
    command = ["nvidia-smi", *arguments]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=10, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return listing.stdout


@contextlib.contextmanager
def _silenced_stderr() -> Iterator[None]:
    """Hides what native libraries print before they have read the log level."""
    sys.stderr.flush()
    saved, sink = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(sink, 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
        os.close(sink)
