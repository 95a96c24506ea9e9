"""Users' files as bytes and as text."""

import codecs
import gzip
import zlib
from pathlib import Path

import charset_normalizer

from tfrl.errors import InputError

_USUAL_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def suffix(path: Path) -> str:
    """The ending that tells a file's format: `.csv` for `News.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_bytes(path: Path) -> bytes:
    return unzipped(_raw(path), path)


def refuse_pointer(path: Path) -> None:
    """For a file that something else will read."""
    _raw(path, len(_LFS_POINTER))


def _raw(path: Path, size: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(size)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    if data.startswith(_LFS_POINTER):
        raise InputError(f"{path}: a Git LFS pointer, not the data. Run `git lfs pull`.")
    return data


def unzipped(data: bytes, path: Path) -> bytes:
    try:
        return gzip.decompress(data) if path.suffix.lower() == ".gz" else data
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: not a whole gzip file ({error}). Copy it again.") from None


def read_text(path: Path, encoding: str = "") -> str:
    return decode(read_bytes(path), str(path), encoding)


def read_lines(path: Path, encoding: str = "") -> list[str]:
    return read_text(path, encoding).removesuffix("\n").split("\n")


def decode(data: bytes, origin: str, encoding: str = "") -> str:
    """Bytes as text whose lines end in a line feed."""
    encodings = [codecs.lookup(encoding).name] if encoding else _USUAL_ENCODINGS
    match = charset_normalizer.from_bytes(data, cp_isolation=encodings).best()
    if match is None:
        tried = encoding or "UTF-8, UTF-16 or Windows-1252"
        raise InputError(f"{origin}: not text in {tried}. Name its encoding with --encoding.")
    return str(match).replace("\r\n", "\n").replace("\r", "\n")
