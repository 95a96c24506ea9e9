"""Settings for reading users' files."""

import dataclasses

from tfrl.errors import InputError
from tfrl.settings import Settings, setting


@dataclasses.dataclass(frozen=True)
class FileOptions(Settings):
    encoding: str = setting("", "The files' encoding, if not UTF-8: cp1252 for Excel on Windows.")
    delimiter: str = setting("", "A table's separator, if not comma, semicolon or tab.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.delimiter) > 1:
            raise InputError(f"--delimiter must be one character, but is {self.delimiter!r}.")
        try:
            b"text".decode(self.encoding or "utf-8", "replace")
        except (LookupError, ValueError):
            raise InputError(f"--encoding={self.encoding} is not a known encoding.") from None
