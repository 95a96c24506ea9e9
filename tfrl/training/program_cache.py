"""The folder that keeps XLA's programs for the CPU, so that later processes need not compile.

TensorFlow has such a cache, but a damaged entry or a full disk makes its step fail. So it gets a
folder in memory, and each entry moves between that and the disk as a zip file, which has a
checksum. Any trouble with the disk then costs only the time to compile.
"""

import collections
import contextlib
import functools
import hashlib
import importlib
import os
import platform
import threading
import zipfile
import zlib
from pathlib import Path

from tfrl.files.writing import replacing
from tfrl.training.processes import core_count

PREFIX = "program_"  # Of the names of programs.
_VARIABLE = "TFRL_CACHE"
_MAX_BYTES = 2**29
_IN_MEMORY = "ram://programs"
_OPTION = "--tf_xla_persistent_cache_directory"
_FLAGS = f"{_OPTION}={_IN_MEMORY} --tf_xla_persistent_cache_device_types=CPU"
_DAMAGE = (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error)

_offered: dict[int, list[str]] = collections.defaultdict(list)  # Programs' names, by thread.
_lock = threading.Lock()


def turn_on() -> None:
    """Tells TensorFlow, before it is imported, to use the cache, unless the user has set one up."""
    flags = os.environ.get("TF_XLA_FLAGS", "")
    if _OPTION not in flags and os.environ.get(_VARIABLE) != "":
        os.environ["TF_XLA_FLAGS"] = f"{flags} {_FLAGS}".strip()


def offer(name: str) -> None:
    """Gives TensorFlow the stored program of this name, if there is a sound one."""
    _offered[threading.get_ident()].append(name)
    if not (path := _path(name)):
        return
    try:
        with zipfile.ZipFile(path) as archive:
            entries = {entry: archive.read(entry) for entry in archive.namelist()}
    except _DAMAGE:
        with contextlib.suppress(OSError):
            path.unlink()
        return
    files = importlib.import_module("tensorflow").io.gfile
    with _lock:
        files.makedirs(_IN_MEMORY)
        for entry, content in entries.items():
            with files.GFile(f"{_IN_MEMORY}/new", "wb") as file:
                file.write(content)
            files.rename(f"{_IN_MEMORY}/new", f"{_IN_MEMORY}/{entry}", overwrite=True)


def keep_new() -> None:
    """Stores the programs that this thread has compiled. Call it once they have run."""
    for name in _offered.pop(threading.get_ident(), []):
        with _lock:
            _keep(name)


def _keep(name: str) -> None:
    """Takes a program out of the folder in memory, and stores it if it is new."""
    files, entries = importlib.import_module("tensorflow").io.gfile, {}
    for entry in files.glob(f"{_IN_MEMORY}/*.pb"):
        with files.GFile(entry, "rb") as file:
            content = file.read()
        if name.encode() in content:
            entries[entry.rpartition("/")[2]] = content
            files.remove(entry)
    if not (entries and (path := _path(name))):
        return
    with contextlib.suppress(OSError):
        if path.exists() and len(entries) == 1:  # With two, the offered one did not fit.
            path.touch()
            return
        with replacing(path) as output, zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED) as new:
            for entry, content in entries.items():
                new.writestr(entry, content, compresslevel=1)
        _drop_oldest(path.parent)


def _path(name: str) -> Path | None:
    """Returns where a program is stored, or None if there is no folder that is safe to use."""
    chosen = os.environ.get(_VARIABLE)
    if chosen == "" or _FLAGS not in os.environ.get("TF_XLA_FLAGS", ""):
        return None
    try:
        root = chosen or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tfrl")
        folder = Path(root, "programs")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status, target = folder.stat(), _target()
    except (OSError, RuntimeError):
        return None
    is_private = status.st_uid == os.getuid() and not status.st_mode & 0o022  # It holds code.
    return folder / f"{name}_{target}.zip" if is_private else None


@functools.cache
def _target() -> str:
    """Returns a digest of all else that a program depends on. Machines may share a home folder."""
    tf = importlib.import_module("tensorflow")
    processor = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    kinds = "model", "flags", "Features", "CPU"
    facts: list[object] = [line for line in processor if line.startswith(kinds)]
    facts += [tf.__version__, tf.version.GIT_VERSION, platform.machine(), core_count()]
    facts += [tf.config.threading.get_intra_op_parallelism_threads()]
    facts += [os.environ.get(flags) for flags in ("XLA_FLAGS", "TF_XLA_FLAGS")]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _drop_oldest(folder: Path) -> None:
    """Removes the programs that have not run for the longest time, down to the size limit."""
    stored, total = {path: path.stat() for path in folder.glob(f"*{PREFIX}*")}, 0
    for path in sorted(stored, key=lambda path: -stored[path].st_mtime):
        total += stored[path].st_size
        if total > _MAX_BYTES:
            path.unlink(missing_ok=True)
