"""Finds users' files, and reads them as bytes or as text, within limits on their size.

The limits stop a wrong or hostile file from exhausting memory. docs/reference/reliability.md lists
them. A file whose name ends in `.gz` is decompressed as it is read, and `read_collection` reads
files from a zip or a tar file. Nothing is unpacked to disk. A `stream_*` function gives a part at a
time of what its `read_*` twin gives whole, so that a corpus need not fit in memory.
"""

import codecs
import contextlib
import glob
import gzip
import io
import itertools
import json
import logging
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, Literal

from tfrl.errors import InputError
from tfrl.settings import Settings, setting

_log = logging.getLogger(__name__)

MAX_RECORD = 16 * 2**20  # Bytes of a line or a record, and characters of a row. A novel has 1 MiB.
MAX_NESTING = 100
MAX_COLUMNS = 16_384  # As in a spreadsheet.
MAX_UNPACKED = 8 * 2**30
_MAX_RATIO = 100  # Of the unpacked to the packed size. Prose has about 3.
_ANY_RATIO_BELOW = 32 * 2**20
_CHUNK = 2**20
_CHUNKS_AHEAD = 96  # So a compression bomb is refused before any time goes into parsing it.
# A program on Windows that writes CR LF to a file in text mode leaves CR CR LF.
_WINDOWS_LINE_END = re.compile(r"(?<!\r)\r++\n")
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
# A RuntimeError is an encrypted or exotic zip, and the last three are headers that make no sense.
ARCHIVE_ERRORS = (
    *(tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error, EOFError, OSError),
    *(RuntimeError, ValueError, IndexError, OverflowError),
)
_ARCHIVE_ENDINGS = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
_MAX_MEMBERS = 100_000
_MAX_HEADER_BYTES = 2**20
Unit = Literal["line", "text", ""]  # What `MAX_RECORD` limits: each line, the whole, or nothing.


class FileOptions(Settings):
    """How text files and tables are decoded."""

    TITLE = "Reading files"
    ON_RESUME = "free"  # A run's fingerprint of its data guards what the files hold.

    encoding: str = setting("", "The files' encoding, if not UTF-8: cp1252 for Excel on Windows.")
    delimiter: str = setting("", "A table's separator, if it is not a comma, a semicolon or a tab.")

    def validate(self) -> None:
        if len(self.delimiter) > 1:
            raise InputError(f"--delimiter must be one character, but is {self.delimiter!r}.")
        try:
            b"text".decode(self.encoding or "utf-8", "replace")
        except (LookupError, ValueError):
            raise InputError(f"--encoding={self.encoding} is not a known encoding.") from None


def check_record(size: int, place: str | Path, unit: str) -> None:
    """Refuses a line, row or record above `MAX_RECORD`. `unit` is its name in the message."""
    if size > MAX_RECORD:
        raise too_long(place, unit)


def too_long(place: str | Path, unit: str) -> InputError:
    """Returns the error for a line, row or record above `MAX_RECORD`."""
    return InputError(
        f"{place}: the {unit} is too long; the limit is {MAX_RECORD >> 20} MiB. Split it, or check"
        " that this is the right file."
    )


def too_deep(place: str | Path) -> InputError:
    """Returns the error for values or folders that are nested beyond `MAX_NESTING`."""
    return InputError(f"{place}: nested too deeply; the limit is {MAX_NESTING} levels. Flatten it.")


def check_unpacked(size: int, packed: int, path: Path) -> None:
    """Refuses a compressed file of `packed` bytes if `size` bytes are too many to come from it."""
    if size > min(MAX_UNPACKED, _ANY_RATIO_BELOW + _MAX_RATIO * packed):
        raise InputError(
            f"{path}: too large when unpacked; the limit is {MAX_UNPACKED >> 30} GiB, and"
            f" {_MAX_RATIO} times the packed size. If you trust it, unpack it yourself."
        )


def expand_glob(pattern: str) -> list[Path]:
    """Returns the file or folder of this name, or else its matches as a glob. One must exist."""
    names = [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern))  # noqa: PTH207
    if not names:
        raise InputError(f"{pattern}: no such file or folder. Check the path.")
    return [Path(name) for name in names]


def visible_entries(folder: Path) -> list[Path]:
    """Lists a folder, without hidden names and the lock file that Excel keeps beside a workbook."""
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "~$")))


def visible_files(folder: Path, deep: bool) -> list[Path]:
    """Returns a folder's files and, if `deep`, those of its folders. Hidden ones are left out.

    A link to a folder is followed unless its files are listed anyway. A broken link counts as a
    file, so that reading it fails by name.
    """
    roots = [folder.resolve()]

    def is_new(link: Path) -> bool:
        target = link.resolve()
        if any(target.is_relative_to(root) or root.is_relative_to(target) for root in roots):
            _log.warning("%s is a link to files that are also reached without it.", link)
            return False
        roots.append(target)
        return True

    def walk(current: Path, depth: int) -> list[Path]:
        if depth > MAX_NESTING:
            raise too_deep(folder)
        entries = visible_entries(current)
        files = [entry for entry in entries if entry.is_file() or not entry.exists()]
        for entry in entries:
            if deep and entry.is_dir() and (not entry.is_symlink() or is_new(entry)):
                files += walk(entry, depth + 1)
        return files

    return walk(folder, 0)


def format_paths(paths: Sequence[Path], limit: int = 10) -> str:
    """Returns a phrase for a message that names the first `limit` paths, and counts the rest."""
    rest = f" and {len(paths) - limit:,} more" if len(paths) > limit else ""
    return ", ".join(map(str, paths[:limit])) + rest


def suffix(path: Path) -> str:
    """Returns the ending that tells a file's format: `.csv` for `News.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_bytes(path: Path, unit: Unit = "line") -> bytes:
    """Returns a file's content. Refuses one that is unreadable, too large or a Git LFS pointer."""
    return _joined(stream_bytes(path, unit))


def stream_bytes(path: Path, unit: Unit = "line") -> Iterator[bytes]:
    """Yields a file's content in chunks."""
    with _open(path) as file:
        chunks = _unpacked_chunks(file, path, unit)
        first = list(itertools.islice(chunks, _CHUNKS_AHEAD))
        _check_not_pointer(b"".join(first[:1]), path)
        while first:
            yield first.pop(0)
        yield from chunks


def _joined(chunks: Iterable[bytes]) -> bytes:
    data = io.BytesIO()  # `bytes.join` would need twice the memory.
    data.writelines(chunks)
    return data.getvalue()


def refuse_lfs_pointer(path: Path) -> None:
    """Refuses a Git LFS pointer, without reading the whole file."""
    with _open(path) as file:
        _check_not_pointer(file.read(len(_LFS_POINTER)), path)


def _check_not_pointer(data: bytes, path: Path) -> None:
    if data.startswith(_LFS_POINTER):
        raise InputError(f"{path}: a Git LFS pointer, not the data. Run `git lfs pull`.")


@contextlib.contextmanager
def _open(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None


def read_stream(
    file: IO[bytes], path: Path, unit: Unit, check_size: Callable[[int], None] = lambda size: None
) -> bytes:
    """Reads an open file to its end, and decompresses it if `path` ends in `.gz`.

    It stops as soon as a limit is passed. `check_size` can add a limit: it is called after each
    chunk with the number of bytes so far.
    """
    return _joined(_unpacked_chunks(file, path, unit, check_size))


def _unpacked_chunks(
    file: IO[bytes], path: Path, unit: Unit, check_size: Callable[[int], None] = lambda size: None
) -> Iterator[bytes]:
    if path.suffix.lower() != ".gz":
        yield from _checked_chunks(file.read, path, unit, check_size)
        return
    packed: Any = _PackedFile(file, path, check_size)

    def check_both(size: int) -> None:
        check_unpacked(size, packed.size, path)
        check_size(size)

    try:
        yield from _checked_chunks(gzip.GzipFile(fileobj=packed).read, path, unit, check_both)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: not a whole gzip file ({error}). Copy it again.") from None


class _PackedFile:
    """A compressed file that counts the bytes that have been read from it."""

    def __init__(self, file: IO[bytes], path: Path, check_size: Callable[[int], None]) -> None:
        self._start = io.BytesIO(file.read(len(_LFS_POINTER)))
        _check_not_pointer(self._start.getvalue(), path)
        self._file, self._check_size = file, check_size
        self.size = 0

    def read(self, size: int) -> bytes:
        data = self._start.read(size) or self._file.read(size)
        self.size += len(data)
        self._check_size(self.size)
        return data


def _checked_chunks(
    read: Callable[[int], bytes], path: Path, unit: Unit, check_size: Callable[[int], None]
) -> Iterator[bytes]:
    ends = b"\r\n" if unit == "line" else b""
    counts = dict.fromkeys(ends, 0)
    offset = start = 0  # `start` is where the unit begins that has not ended yet.
    while chunk := read(_CHUNK):
        check_size(offset + len(chunk))
        present = [end for end in ends if end in chunk]
        first_end = min(map(chunk.index, present), default=len(chunk))
        if unit and offset + first_end - start > MAX_RECORD:
            raise too_long(f"{path}, line {max(counts.values()) + 1}" if ends else path, unit)
        if present:
            start = offset + max(map(chunk.rfind, present)) + 1
        for end in present:
            counts[end] += chunk.count(end)
        offset += len(chunk)
        yield chunk


def read_text(path: Path, encoding: str = "", unit: Unit = "line") -> str:
    """Returns a file's text, whose lines end in a line feed."""
    return decode(read_bytes(path, unit), str(path), encoding)


def read_lines(path: Path, encoding: str = "") -> list[str]:
    """Returns a text file's lines, without their line ends."""
    return list(stream_lines(path, encoding))


def stream_lines(path: Path, encoding: str = "", unit: Unit = "line") -> Iterator[str]:
    """Yields a text file's lines, without their line ends."""
    for block in stream_verbatim(path, encoding, unit):
        yield from with_line_feeds(block).removesuffix("\n").split("\n")


def stream_verbatim(path: Path, encoding: str = "", unit: Unit = "line") -> Iterator[str]:
    """Yields a file's text in blocks of whole lines, with their line ends as they are.

    Each block has a line feed if the file has one, so `with_line_feeds` can take each by itself.
    """
    block, unended = "", list[str]()
    for text in _decoded(stream_bytes(path, unit), str(path), encoding):
        lines, end, rest = text.rpartition("\n")
        if end:
            if block:
                yield block
            block, unended = "".join([*unended, lines, end]), []
        unended.append(rest)
    yield "".join([block, *unended])


def decode(data: bytes, origin: str, encoding: str = "") -> str:
    """Returns bytes as text whose lines end in a line feed. An error names `origin`."""
    return with_line_feeds(decode_verbatim(data, origin, encoding))


def decode_verbatim(data: bytes, origin: str, encoding: str = "") -> str:
    """Decodes strictly: by `encoding` if given, else by the byte-order mark, else as UTF-8."""
    return "".join(_decoded(iter([data]), origin, encoding))


def _decoded(chunks: Iterator[bytes], origin: str, encoding: str) -> Iterator[str]:
    first = next(chunks, b"")
    encoding = encoding or json.detect_encoding(first)
    codec = codecs.lookup(encoding).name
    if codec in ("utf-16", "utf-32") and json.detect_encoding(first) != codec:
        codec += "-le"  # Their incremental decoders insist on a byte-order mark.
    line_feeds = returns = 0
    try:
        texts = codecs.iterdecode(itertools.chain([first], chunks), codec)
        for number, text in enumerate(texts):
            line_feeds += text.count("\n")
            returns += 0 if line_feeds else text.count("\r")
            yield text if number else text.removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "replace")
        line = (line_feeds + before.count("\n") or returns + before.count("\r")) + 1
        raise InputError(
            f"{origin}, line {line}: not {encoding.upper().removesuffix('-SIG')} text (byte"
            f" 0x{error.object[error.start]:02X}). Save the file as UTF-8, or name its encoding:"
            " --encoding=cp1252 for a file from Excel on Windows."
        ) from None


def with_line_feeds(text: str) -> str:
    """Returns the text with every line ending in a line feed, and no carriage return left.

    A lone carriage return ends a line only in a text without line feeds, as old Macs wrote them.
    Anywhere else it lies inside a line, and becomes a space.
    """
    if "\r" not in text:
        return text
    if "\n" not in text:
        return text.replace("\r", "\n")
    return _WINDOWS_LINE_END.sub("\n", text).replace("\r", " ")


def is_collection(path: Path) -> bool:
    """Tells whether a path is a folder or an archive."""
    return path.is_dir() or (path.is_file() and path.name.lower().endswith(_ARCHIVE_ENDINGS))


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
