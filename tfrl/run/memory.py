"""The process's memory: reusing it from step to step, and running out of it."""

import contextlib
import ctypes
import platform
import sys
from collections.abc import Iterator

from tfrl.errors import OutOfMemory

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
