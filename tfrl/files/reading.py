"""Users' files as bytes and as text."""

import codecs
import gzip
import zlib
from pathlib import Path

import charset_normalizer

from tfrl.errors import InputError

_USUAL_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def suffix(path: Path) -> str:
    """The ending that tells a file's format: `.csv` for `News.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_bytes(path: Path) -> bytes:
    try:
        return unzipped(path.read_bytes(), path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None


def unzipped(data: bytes, path: Path) -> bytes:
    try:
        return gzip.decompress(data) if path.suffix.lower() == ".gz" else data
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: not a whole gzip file ({error}). Copy it again.") from None


def read_text(path: Path, encoding: str = "") -> str:
    return decode(read_bytes(path), str(path), encoding)


def decode(data: bytes, origin: str, encoding: str = "") -> str:
    """Bytes as text whose lines end in a line feed."""
    encodings = [codecs.lookup(encoding).name] if encoding else _USUAL_ENCODINGS
    match = charset_normalizer.from_bytes(data, cp_isolation=encodings).best()
    if match is None:
        tried = encoding or "UTF-8, UTF-16 or Windows-1252"
        raise InputError(f"{origin}: not text in {tried}. Name its encoding with --encoding.")
    return str(match).replace("\r\n", "\n").replace("\r", "\n")
