"""Reads chosen files from a folder, a zip file or a tar file, without unpacking any to disk."""

import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from tfrl.errors import InputError
from tfrl.files.reading import check_unpacked, read_bytes, read_stream

# A RuntimeError is an encrypted or exotic zip, and the last three are headers that make no sense.
ARCHIVE_ERRORS = (
    *(tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error, EOFError, OSError),
    *(RuntimeError, ValueError, IndexError, OverflowError),
)
_ENDINGS = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_MAX_MEMBERS = 100_000
_MAX_HEADER_BYTES = 2**20


def is_collection(path: Path) -> bool:
    """Tells whether a path is a folder or an archive."""
    return path.is_dir() or (path.is_file() and path.name.lower().endswith(_ENDINGS))


def read_collection(path: Path, choose: Callable[[list[Path]], list[Path]]) -> dict[Path, bytes]:
    """Returns the content of the files that `choose` picks from a folder or an archive.

    Files are named as if `path` were a folder. `choose` is offered no hidden files, and only the
    first two levels of a folder.
    """

    def chosen(names: list[Path]) -> list[Path]:
        return choose(sorted(name for name in names if not name.name.startswith(".")))

    if path.is_dir():
        found = [file for pattern in ("*", "*/*") for file in path.glob(pattern) if file.is_file()]
        return {file: read_bytes(file) for file in chosen(found)}
    packed, files = path.stat().st_size, dict[Path, bytes]()

    def check_total(size: int) -> None:  # Members may be gzipped again.
        check_unpacked(size + sum(map(len, files.values())), packed, path)

    def read(members: dict[Path, Any], open_member: Callable[[Any], IO[bytes] | None]) -> None:
        for name in chosen(list(members)):
            if file := open_member(members[name]):
                files[name] = read_stream(file, name, "line", check_total)

    try:
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as zipped:
                infos = zip_members(zipped, packed, path)
                read({path / info.filename.lstrip("/"): info for info in infos}, zipped.open)
        else:
            with tarfile.open(path, tarinfo=_BoundedTarInfo) as tar:
                members = _tar_members(tar, packed, path)
                read({path / info.name.lstrip("/"): info for info in members}, tar.extractfile)
    except ARCHIVE_ERRORS as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{path}: not a readable archive ({cause}). Copy it again.") from None
    return files


def zip_members(zipped: zipfile.ZipFile, packed: int, path: Path) -> list[zipfile.ZipInfo]:
    """Returns the files in a zip of `packed` bytes. Refuses too many, and too large a total."""
    infos = [info for info in zipped.infolist() if not info.is_dir()]
    _check_count(len(infos), path)
    check_unpacked(sum(info.file_size for info in infos), packed, path)
    # Python unpacks other methods without a bound, whatever size the member declares.
    if any(i.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for i in infos):
        raise InputError(f"{path}: not packed by deflate, as a usual zip is. Unpack it yourself.")
    return infos


def _tar_members(tar: tarfile.TarFile, packed: int, path: Path) -> Iterator[tarfile.TarInfo]:
    """Yields a tar's files. Each is checked before the next is sought, since seeking unpacks it."""
    for number, member in enumerate(tar, 1):
        _check_count(number, path)
        check_unpacked(member.offset_data + member.size, packed, path)
        if member.isfile():
            yield member


def _check_count(count: int, path: Path) -> None:
    if count > _MAX_MEMBERS:
        raise InputError(f"{path}: too many files; the limit is {_MAX_MEMBERS:,}. Unpack it.")


class _BoundedTarInfo(tarfile.TarInfo):
    """Refuses a huge extended header, which `tarfile` would read whatever its size."""

    def _proc_member(self, archive: tarfile.TarFile) -> Any:  # `tarfile`'s hook for subclasses.
        if self.size < 0 or (self.size > _MAX_HEADER_BYTES and not self.isfile()):
            raise tarfile.ReadError(f"a header of {self.size:,} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]
