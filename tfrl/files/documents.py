"""tfrl's own JSON documents, each of which names its format and version."""

import dataclasses
import io
import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from tfrl.errors import InputError
from tfrl.files.atomic import replacing, write_text
from tfrl.files.reading import read_bytes


@dataclasses.dataclass(frozen=True)
class Format:
    name: str
    version: int

    def dumps(self, content: dict[str, Any]) -> str:
        return json.dumps({"format": self.name, "version": self.version, **content}, indent=1)

    def loads(self, data: bytes, origin: Path) -> dict[str, Any]:
        try:
            content = dict(json.loads(data))
            name, version = content.pop("format"), int(content.pop("version"))
        except (ValueError, TypeError, KeyError):
            raise self._damaged(origin) from None
        if name != self.name:
            raise InputError(f"{origin}: holds a {name}, not a {self.name}. Check the path.")
        if version > self.version:
            raise InputError(
                f"{origin}: {name} version {version} is newer than this tfrl reads"
                f" ({self.version}). Upgrade tfrl."
            )
        return content

    def write(self, path: Path, content: dict[str, Any]) -> None:
        write_text(path, self.dumps(content) + "\n")

    def read(self, path: Path) -> dict[str, Any]:
        return self.loads(read_bytes(path), path)

    def write_arrays(self, path: Path, content: dict[str, Any], arrays: dict[str, Any]) -> None:
        """An `.npz` file, with the document as its array `note`."""
        with replacing(path) as file:
            np.savez(file, note=np.frombuffer(self.dumps(content).encode(), np.uint8), **arrays)

    def read_arrays(self, path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
        try:
            arrays = dict(np.load(io.BytesIO(read_bytes(path)), allow_pickle=False))
            note = arrays.pop("note").tobytes()
        except (ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile):
            raise self._damaged(path) from None
        return self.loads(note, path), arrays

    def _damaged(self, origin: Path) -> InputError:
        return InputError(f"{origin}: damaged, or not a {self.name}. Restore it.")
