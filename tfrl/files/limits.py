"""How much a user's file may hold. docs/reliability.md lists these limits."""

from pathlib import Path
from typing import Any

from tfrl.errors import InputError

MAX_RECORD = 16 * 2**20  # Bytes of a line or a record, and characters of a row. A novel has 1 MiB.
MAX_NESTING = 100
MAX_COLUMNS = 16_384  # As a spreadsheet.
MAX_MEMBERS = 100_000
MAX_UNPACKED = 8 * 2**30
_MAX_RATIO = 100  # Prose packs to about a third.
_ANY_RATIO_BELOW = 32 * 2**20


def check_record(size: int, place: str | Path, unit: str) -> None:
    if size > MAX_RECORD:
        raise too_long(place, unit)


def too_long(place: str | Path, unit: str) -> InputError:
    return InputError(
        f"{place}: the {unit} is too long; the limit is {MAX_RECORD >> 20} MiB. Split it, or check"
        " that this is the right file."
    )


def check_unpacked(size: int, packed: int, path: Path) -> None:
    if size > min(MAX_UNPACKED, _ANY_RATIO_BELOW + _MAX_RATIO * packed):
        raise InputError(
            f"{path}: too large when unpacked; the limit is {MAX_UNPACKED >> 30} GiB, and"
            f" {_MAX_RATIO} times the packed size. If you trust it, unpack it yourself."
        )


def check_nesting(value: Any, place: str) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        if not (level := [x for x in level if isinstance(x, list | dict)]):
            return
        level = [inner for x in level for inner in (x.values() if isinstance(x, dict) else x)]
    raise too_deep(place)


def too_deep(place: str | Path) -> InputError:
    return InputError(f"{place}: nested too deeply; the limit is {MAX_NESTING} levels. Flatten it.")
