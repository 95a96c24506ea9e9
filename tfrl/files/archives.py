"""The files of a folder or an archive. Archives are read in memory, and never unpacked to disk."""

import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

from tfrl.errors import InputError
from tfrl.files.reading import read_bytes, unzipped

_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error, EOFError, OSError)

Choice = Callable[[list[Path]], list[Path]]


def is_collection(path: Path) -> bool:
    return path.is_dir() or (path.is_file() and path.name.lower().endswith(_ARCHIVES))


def read_collection(path: Path, choose: Choice) -> dict[Path, bytes]:
    """The files that `choose` picks, each named as if `path` were a folder.

    It is offered no hidden files, and of a folder only the first two levels.
    """

    def chosen(names: list[Path]) -> list[Path]:
        return choose(sorted(name for name in names if not name.name.startswith(".")))

    if path.is_dir():
        files = [file for pattern in ("*", "*/*") for file in path.glob(pattern) if file.is_file()]
        return {file: read_bytes(file) for file in chosen(files)}
    try:
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as zipped:
                infos = {path / i.filename.lstrip("/"): i for i in zipped.infolist()}
                names = chosen([name for name, info in infos.items() if not info.is_dir()])
                return {name: unzipped(zipped.read(infos[name]), name) for name in names}
        with tarfile.open(path) as tar:
            members = {path / m.name.lstrip("/"): m for m in tar if m.isfile()}
            opened = {name: tar.extractfile(members[name]) for name in chosen(list(members))}
            return {name: unzipped(file.read(), name) for name, file in opened.items() if file}
    except (*_DAMAGE, RuntimeError) as error:  # The last is an encrypted or exotic zip.
        cause = str(error).partition("\n")[0]
        raise InputError(f"{path}: not a readable archive ({cause}). Copy it again.") from None
