"""tfrl's own JSON documents, each of which names its format and version."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from tfrl.errors import InputError
from tfrl.files.atomic import write_text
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
            raise InputError(f"{origin}: damaged, or not a {self.name}. Restore it.") from None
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
