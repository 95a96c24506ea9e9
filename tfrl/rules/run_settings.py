"""A rule run's `settings.json`, which can be read without TensorFlow."""

from pathlib import Path
from typing import Any

from tfrl.files.documents import DictFormat

FORMAT = DictFormat("tfrl rule run", 1, {"flags": dict[str, Any]})
_FILE = "settings.json"


def read_flags(run: Path) -> dict[str, Any]:
    """Return the flags that a run stores, or nothing if it has no settings."""
    return dict(FORMAT.read(run / _FILE)["flags"]) if (run / _FILE).is_file() else {}


def write_flags(run: Path, flags: dict[str, Any]) -> None:
    FORMAT.write(run / _FILE, {"flags": flags})
