"""Excel workbooks as rows of text."""

import datetime
import io
import itertools
import warnings
import zipfile
from pathlib import Path
from typing import Any

from tfrl.errors import InputError
from tfrl.files.archives import zip_members
from tfrl.files.limits import check_unpacked

WORKBOOK = ".xlsx"
Sheets = dict[str, list[tuple[int, list[str]]]]
_MAX_ROWS = 2**20  # Excel's own limit.
_BYTES_PER_CELL = 8  # At least, in memory.


def read_sheets(data: bytes, path: Path) -> Sheets:
    """Returns the filled rows, with their numbers, of each visible sheet that has any.

    A formula gives the value that was saved with it, and a cell that shows an error is empty.
    """
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as zipped:
            zip_members(zipped, len(data), path)
        with warnings.catch_warnings(action="ignore"):  # About styles and charts, which we skip.
            return _read_sheets(data, path)
    except InputError:
        raise
    except Exception as error:  # openpyxl has no exception of its own for a damaged file.
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"{path}: not a readable Excel workbook ({cause}). Save it again as .xlsx, without a"
            " password."
        ) from None


def _read_sheets(data: bytes, path: Path) -> Sheets:
    import openpyxl  # Late, because it is slow to import.

    book: Any = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
    sheets: Sheets = {}
    size = 0
    for sheet in book.worksheets:
        if sheet.sheet_state != "visible":
            continue
        sheet.reset_dimensions()  # Some programs declare a smaller range than they fill.
        for number, row in enumerate(itertools.islice(sheet.iter_rows(), _MAX_ROWS), 1):
            cells = [_text(cell) for cell in row]
            # One stored string can stand in many cells, so the size shows only in reading.
            size += _BYTES_PER_CELL * len(cells) + sum(map(len, cells))
            check_unpacked(size, len(data), path)
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                sheets.setdefault(sheet.title, []).append((number, cells))
    return sheets


def _text(cell: Any) -> str:
    value = cell.value
    if value is None or cell.data_type == "e":
        return ""
    if isinstance(value, str):
        from openpyxl.utils.escape import unescape

        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return f"{value:.15g}" if isinstance(value, float) else str(value)
