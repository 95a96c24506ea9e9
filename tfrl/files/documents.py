"""tfrl's own JSON documents, each of which names its format and version.

A reader refuses a version that is newer than its own, and names a document that is damaged.
"""

import dataclasses
import io
import json
import tokenize
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar

import msgspec
import numpy as np

from tfrl.errors import InputError
from tfrl.files.reading import ARCHIVE_ERRORS, read_bytes, zip_members
from tfrl.files.writing import replacing, write_text

Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
# NumPy reads an array's header as a Python literal, and allocates what that declares.
NPY_ERRORS = (ValueError, TypeError, EOFError, SyntaxError, tokenize.TokenError, MemoryError)


class Damaged(InputError):
    """A file of tfrl's own is not as it was written."""


Document = TypeVar("Document")


@dataclasses.dataclass(frozen=True)
class Format(Generic[Document]):
    """Reads and writes one kind of JSON document, and checks it against its type.

    `type` is a `msgspec.Struct`, or `dict` for a document whose keys vary.
    """

    name: str
    version: int
    type: type[Document]

    def dumps(self, document: Document) -> str:
        """Returns a document as JSON, whose first keys are `format` and `version`."""
        content = msgspec.to_builtins(document)
        return json.dumps({"format": self.name, "version": self.version, **content}, indent=1)

    def loads(self, data: bytes, origin: Path) -> Document:
        """Parses a document. `origin` is the file that error messages name."""
        try:
            content = dict(json.loads(data))
            name, version = content.pop("format"), int(content.pop("version"))
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            raise self.damaged(origin) from None
        if name != self.name:
            raise InputError(f"{origin}: holds a {name}, not a {self.name}. Check the path.")
        self.check_version(version, origin)
        try:
            return msgspec.convert(content, self.type, str_keys=True)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise self.damaged(origin, str(error)) from None

    def check_version(self, version: int, origin: Path) -> None:
        """Refuses a version that a newer tfrl wrote."""
        if version > self.version:
            raise InputError(
                f"{origin}: {self.name} version {version} is newer than this tfrl reads"
                f" ({self.version}). Upgrade tfrl."
            )

    def write(self, path: Path, document: Document) -> None:
        """Writes a document atomically."""
        write_text(path, self.dumps(document) + "\n")

    def read(self, path: Path) -> Document:
        """Reads a document, and raises `Damaged` if it does not fit its type."""
        return self.loads(read_bytes(path, ""), path)

    def write_arrays(self, path: Path, document: Document, arrays: Mapping[str, Any]) -> None:
        """Writes an `.npz` file that holds the arrays, and the document as its array `note`."""
        with replacing(path) as file:
            np.savez(file, note=np.frombuffer(self.dumps(document).encode(), np.uint8), **arrays)

    def read_arrays(self, path: Path) -> tuple[Document, dict[str, Any]]:
        """Returns the document and the arrays that `write_arrays` wrote. Nothing is unpickled."""
        data = read_bytes(path, "")
        try:
            with zipfile.ZipFile(io.BytesIO(data)) as zipped:
                arrays = {
                    info.filename.removesuffix(".npy"): np.lib.format.read_array(
                        zipped.open(info), allow_pickle=False
                    )
                    for info in zip_members(zipped, len(data), path)
                }
            metadata = arrays.pop("note").tobytes()
        except (*ARCHIVE_ERRORS, *NPY_ERRORS, KeyError):
            raise self.damaged(path) from None
        return self.loads(metadata, path), arrays

    def damaged(self, origin: Path, cause: str = "") -> Damaged:
        """Returns the error for a file that does not hold a sound document of this format."""
        cause = f" ({cause})" if cause else ""
        return Damaged(f"{origin}: damaged, or not a {self.name}{cause}. Restore it.")
