"""Tables as rows, each with the line on which it starts; and rows as CSV or JSON Lines."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import clevercsv

from tfrl.errors import InputError
from tfrl.files.config import FileOptions
from tfrl.files.limits import MAX_RECORD, too_long
from tfrl.files.reading import decode, read_bytes, suffix
from tfrl.files.workbooks import WORKBOOK, read_sheets

JSON_LINES = (".jsonl", ".ndjson")
TABLES = (".csv", ".tsv")
_SAMPLE_CHARACTERS = 50_000
_QUOTED_CELL = re.compile(r'(?<![^,;\t\n])"(?:[^"]++|"")*+"')
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def table_rows(
    path: Path, options: FileOptions, data: bytes | None = None
) -> Iterator[tuple[int, list[str]]]:
    """Returns each row of a CSV, TSV or Excel file that has a filled cell, the header included.

    `data` is the file's content, if it has been read already, as from an archive.
    """
    is_workbook = suffix(path) == WORKBOOK
    if data is None:
        data = read_bytes(path, "" if is_workbook else "line")
    if is_workbook:
        sheets = read_sheets(data, path)
        if len(sheets) > 1:
            raise several_sheets(path, sheets)
        return iter(next(iter(sheets.values()), []))
    text = decode(data, str(path), options.encoding)
    return csv_rows(text, separator(text, path, options), path, kept=[""])


def several_sheets(path: Path, names: Iterable[str]) -> InputError:
    return InputError(
        f"{path}: cannot tell which of the sheets {', '.join(map(repr, names))} to read. Hide the"
        " others, or save each sheet as a file of its own."
    )


def separator(text: str, path: Path, options: FileOptions) -> str:
    return options.delimiter or ("\t" if suffix(path) == ".tsv" else _delimiter(text))


def csv_rows(
    text: str, delimiter: str, path: Path, kept: list[str] | None = None
) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(MAX_RECORD, csv.field_size_limit()))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
    number = 1
    try:
        for cells in reader:
            if cells == kept or any(cell.strip() for cell in cells):
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(
                f"{path}, line {number}", "cell, which may lack its closing quote,"
            ) from None
        raise InputError(
            f"{path}, line {number}: broken quoting ({error}). Put a cell that holds quotes in"
            " quotes and double those inside it, or name the separator with --delimiter."
        ) from None


def json_lines(rows: Iterable[dict[str, Any]]) -> str:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(rows: Iterable[Sequence[str]], delimiter: str) -> str:
    """Rows as CSV. A cell that a spreadsheet would run as a formula gets a leading apostrophe."""
    output = io.StringIO()
    csv.writer(output, delimiter=delimiter).writerows(
        [f"'{cell}" if cell.startswith(_FORMULA_STARTS) else cell for cell in row] for row in rows
    )
    return output.getvalue()


def _delimiter(text: str) -> str:
    # Otherwise the sample may end within one long article, whose own punctuation would decide.
    outline = _QUOTED_CELL.sub('"x"', text[: MAX_RECORD + _SAMPLE_CHARACTERS], _SAMPLE_CHARACTERS)
    sample = outline[:_SAMPLE_CHARACTERS].replace("\0", "")  # CleverCSV cannot parse NUL.
    dialect = clevercsv.Sniffer().sniff(sample, delimiters=[",", ";", "\t"])
    return (dialect and dialect.delimiter) or ","
