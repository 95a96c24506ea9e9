"""The files of a folder or an archive. Archives are read in memory, and never unpacked to disk."""

import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from tfrl.errors import InputError
from tfrl.files.reading import MAX_MEMBERS, check_unpacked, read_bytes, read_stream

_ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
# A RuntimeError is an encrypted or exotic zip, and the last three are headers that make no sense.
DAMAGE = (
    *(tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error, EOFError, OSError),
    *(RuntimeError, ValueError, IndexError, OverflowError),
)
_LONGEST_HEADER = 2**20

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
        found = [file for pattern in ("*", "*/*") for file in path.glob(pattern) if file.is_file()]
        return {file: read_bytes(file) for file in chosen(found)}
    packed, files = path.stat().st_size, dict[Path, bytes]()

    def count(size: int) -> None:  # Members may be gzipped again.
        check_unpacked(size + sum(map(len, files.values())), packed, path)

    def take(members: dict[Path, Any], opened: Callable[[Any], IO[bytes] | None]) -> None:
        for name in chosen(list(members)):
            if file := opened(members[name]):
                files[name] = read_stream(file, name, "line", count)

    try:
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as zipped:
                infos = zip_members(zipped, packed, path)
                take({path / i.filename.lstrip("/"): i for i in infos}, zipped.open)
        else:
            with tarfile.open(path, tarinfo=_Header) as tar:
                members = _tar_members(tar, packed, path)
                take({path / m.name.lstrip("/"): m for m in members}, tar.extractfile)
    except DAMAGE as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{path}: not a readable archive ({cause}). Copy it again.") from None
    return files


def zip_members(zipped: zipfile.ZipFile, packed: int, path: Path) -> list[zipfile.ZipInfo]:
    infos = [info for info in zipped.infolist() if not info.is_dir()]
    _check_count(len(infos), path)
    check_unpacked(sum(info.file_size for info in infos), packed, path)
    # Python unpacks the others without a bound, whatever size they declare.
    if any(i.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for i in infos):
        raise InputError(f"{path}: not packed by deflate, as a usual zip is. Unpack it yourself.")
    return infos


def _tar_members(tar: tarfile.TarFile, packed: int, path: Path) -> Iterator[tarfile.TarInfo]:
    """Each is checked before the next is sought, since that unpacks it."""
    for number, member in enumerate(tar, 1):
        _check_count(number, path)
        check_unpacked(member.offset_data + member.size, packed, path)
        if member.isfile():
            yield member


def _check_count(count: int, path: Path) -> None:
    if count > MAX_MEMBERS:
        raise InputError(f"{path}: too many files; the limit is {MAX_MEMBERS:,}. Unpack it.")


class _Header(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        """`tarfile`'s hook for subclasses. It would read an extended header of any size."""
        if self.size < 0 or (self.size > _LONGEST_HEADER and not self.isfile()):
            raise tarfile.ReadError(f"a header of {self.size:,} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]
