"""Reads rows from CSV, TSV, Excel, JSON and Parquet files, and formats rows as CSV or JSON Lines.

A table gives each row as a `Line`: the number of the line on which it starts, and its cells. JSON
and Parquet give a `PlacedRow`: a place like "line 7" for error messages, and a dictionary.
"""

import csv
import datetime
import io
import itertools
import json
import re
import statistics
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import clevercsv

from tfrl.errors import InputError
from tfrl.files import reading
from tfrl.files.reading import (
    MAX_NESTING,
    MAX_RECORD,
    FileOptions,
    check_unpacked,
    suffix,
    zip_members,
)

JSON_LINES = (".jsonl", ".ndjson")
TABLES = (".csv", ".tsv")
WORKBOOK = ".xlsx"
Line = tuple[int, list[str]]
Row = dict[str, Any]
PlacedRow = tuple[str, Row]
_MAX_SHEET_ROWS = 2**20  # Excel's own limit.
_BYTES_PER_CELL, _BYTES_PER_ROW = 8, 100  # The least that each takes in memory.
_PARQUET_BATCH = 16  # Parquet can repeat a long text at no cost, so its size shows only in reading.
_PARQUET_BUFFER = 2**20  # Bytes. Without a buffer, a whole group of rows is read at once.
_SAMPLE_CHARACTERS = 50_000
_TITLE_LINES = 8
_QUOTED_CELL = re.compile(r'(?<![^,;\t\n])"(?:[^"]++|"")*+"')
_QUOTED_TSV_CELL = re.compile(r'(?<![^\t\n])"((?:[^"]++|"")*+)"(?![^\t\n])')
_ESCAPED_QUOTATION = re.compile(r'""[^"\t\n]+""')
_LOWER_CASE_HEADER = re.compile(r"[a-z_,;\t]+")
_FIRST_LINE_END = re.compile(r"\r*+\n|\r")
_JSON_ENCODER = json.JSONEncoder(ensure_ascii=False)
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def table_rows(
    path: Path, options: FileOptions, data: bytes | None = None, keep_empty: bool = False
) -> Iterator[Line]:
    """Returns each row of a CSV, TSV or Excel file that has a filled cell, the header included.

    `data` is the file's content, if it has been read already, as from an archive. With
    `keep_empty`, the empty rows between filled ones come too, so that every row keeps its place.
    """
    if suffix(path) == WORKBOOK:
        sheets = read_sheets(reading.read_bytes(path, "") if data is None else data, path)
        if len(sheets) > 1:
            raise several_sheets(path, sheets)
        return sheet_rows(next(iter(sheets.values()), []), keep_empty)
    if data is None:
        blocks = reading.stream_verbatim(path, options.encoding)
    else:
        blocks = iter([reading.decode_verbatim(data, str(path), options.encoding)])
    rows = _text_rows(blocks, path, options)
    return _with_empty_rows(rows) if keep_empty else filter(_is_filled, rows)


def _text_rows(blocks: Iterator[str], path: Path, options: FileOptions) -> Iterator[Line]:
    """Returns the rows of CSV as it is read. TSV is read whole, to learn what its quotes mean."""
    head = ""
    for block in blocks:
        head += block
        if len(head) > MAX_RECORD + _SAMPLE_CHARACTERS:
            break
    match = _FIRST_LINE_END.search(head)
    first_end = match[0] if match else "\n"

    def with_line_feeds(text: str) -> str:
        if first_end == "\r":  # Excel for Mac ends rows so, and has line feeds inside cells.
            return text.replace("\r\n", "\n").replace("\r", "\n")
        return reading.with_line_feeds(text)

    text = with_line_feeds(head)
    delimiter = detect_delimiter(text, path, options)
    if not options.delimiter and suffix(path) != ".tsv":
        delimiter = _header_delimiter(text, delimiter)
    if delimiter != "\t":
        return _parse_csv(itertools.chain([text], map(with_line_feeds, blocks)), delimiter, path)
    text = "".join([head, *blocks])
    # Excel for Windows ends rows in CR LF, and has bare line feeds only inside quoted cells.
    has_inner_breaks = first_end == "\r\n" and text.count("\n") > text.count("\r\n")
    text = with_line_feeds(text)
    if _quotes_are_text(text, has_inner_breaks, path):
        return _bare_tsv_rows(text)
    return _parse_csv([text], delimiter, path)


def csv_rows(text: str, delimiter: str, path: Path) -> Iterator[Line]:
    """Returns the rows of CSV text that have a filled cell."""
    return filter(_is_filled, _parse_csv([text], delimiter, path))


def _is_filled(row: Line) -> bool:
    return any(cell.strip() for cell in row[1])


def _with_empty_rows(rows: Iterable[Line]) -> Iterator[Line]:
    """Yields the rows up to the last that was written on purpose.

    A blank line is an empty row in a table of one column, and only layout in a wider one. A lone
    `""` is how pandas and Python write the empty row of one column, so it counts at the end too.
    """
    pending, width = list[int](), 1
    for number, cells in rows:
        if _is_filled((number, cells)) or (width == 1 and cells == [""]):
            yield from ((empty, []) for empty in pending)
            yield number, cells
            pending, width = [], max(width, len(cells))
        elif width == 1 or len(cells) > 1:
            pending.append(number)


def _quotes_are_text(text: str, has_inner_breaks: bool, path: Path) -> bool:
    """Tells whether a TSV file was written by joining cells with tabs, without quoting any.

    pandas and Excel put a cell in quotes if it holds a quote, a tab or a line break, and double the
    quotes inside it. Scripts and databases do not, so a cell of theirs may begin with a quote.
    """
    if '"' not in text:
        return False
    lines = [line for line in text.split("\n") if line.strip()]
    # A title above the header has no tab.
    start = next((n for n, line in enumerate(lines[:_TITLE_LINES]) if "\t" in line), 0)
    header, tabs = lines[start], lines[start].count("\t")
    uneven = [line for line in lines[start:] if line.count("\t") != tabs]
    if _QUOTED_TSV_CELL.search(header) or any('"' in line for line in uneven):
        return False
    has_stray_quotes = '"' in _QUOTED_TSV_CELL.sub("", text)
    quoted = _QUOTED_TSV_CELL.findall(text)
    spans_lines = any("\n" in cell for cell in quoted)
    if not tabs:
        return has_stray_quotes and not spans_lines
    if has_stray_quotes:
        return True
    if not spans_lines or uneven or has_inner_breaks:
        return False
    return _quotes_pair_by_chance(text, tabs, path)


def _quotes_pair_by_chance(text: str, tabs: int, path: Path) -> bool:
    """Decides about quotes that enclose several lines, each of which has a whole row's tabs.

    Such lines are rows if there are three or more, about as long as the table's other lines. They
    are one cell if the file escapes quotes by doubling them.

    Raises:
        InputError: If both of those signs are present, or neither.
    """
    cells = list(_QUOTED_TSV_CELL.finditer(text))
    spans = [cell for cell in cells if "\n" in cell[1]]
    if sum(span[1].count("\t") - tabs * span[1].count("\n") for span in spans):
        return True  # As one cell, the lines would give a row of another width.
    rest = _QUOTED_TSV_CELL.sub('"', text).split("\n")
    others = [len(line) for line in rest if "\t" in line and '"' not in line][1:]
    median_length = statistics.median(others) if others else 0

    def is_like_rows(span: re.Match[str]) -> bool:
        start, end = text.rfind("\n", 0, span.start()) + 1, text.find("\n", span.end())
        lengths = [len(line) for line in text[start : end if end > 0 else None].split("\n")]
        return len(lengths) > 2 and 2 * statistics.median(lengths) >= median_length

    are_rows = all(map(is_like_rows, spans))
    is_escaped = any(
        _ESCAPED_QUOTATION.search(cell[1]) if "\n" in cell[1] else '""' in cell[1] for cell in cells
    )
    if are_rows == is_escaped:
        first, last = (text.count("\n", 0, place) + 1 for place in spans[0].span())
        raise InputError(
            f"{path}, line {first}: cannot tell whether a quoted cell runs to line {last}, or each"
            " line is a row. If cells are quoted, as by pandas or Excel, put the header's first"
            " name in quotes too. If each line is a row, put a space before this opening quote."
        )
    return are_rows


def _bare_tsv_rows(text: str) -> Iterator[Line]:
    """Yields each line as a row. Quotes stay, unless they are plainly escaped by doubling."""

    def unescaped(cell: str) -> str:
        match = _QUOTED_TSV_CELL.fullmatch(cell)
        return match[1].replace('""', '"') if match and '""' in cell else cell

    for number, line in enumerate(text.split("\n"), 1):
        yield number, [unescaped(cell) for cell in line.split("\t")] if line else []


def _parse_csv(blocks: Iterable[str], delimiter: str, path: Path) -> Iterator[Line]:
    csv.field_size_limit(max(MAX_RECORD, csv.field_size_limit()))
    lines = itertools.chain.from_iterable(map(io.StringIO, blocks))
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    number = 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            unit = "cell, which may lack its closing quote,"
            raise reading.too_long(f"{path}, line {number}", unit) from None
        raise InputError(
            f"{path}, line {number}: broken quoting ({error}). Put a cell that holds quotes in"
            " quotes and double those inside it, or name the separator with --delimiter."
        ) from None


def detect_delimiter(text: str, path: Path, options: FileOptions) -> str:
    """Returns --delimiter if it is given, a tab for a `.tsv` file, and else CleverCSV's guess."""
    if options.delimiter or suffix(path) == ".tsv":
        return options.delimiter or "\t"
    # Quoted cells are shortened, or the sample could end in one article, whose commas would decide.
    outline = _QUOTED_CELL.sub('"x"', text[: MAX_RECORD + _SAMPLE_CHARACTERS], _SAMPLE_CHARACTERS)
    sample = outline[:_SAMPLE_CHARACTERS].replace("\0", "")  # CleverCSV cannot parse NUL.
    dialect = clevercsv.Sniffer().sniff(sample, delimiters=[",", ";", "\t"])
    return dialect.delimiter if dialect and dialect.delimiter else ","


def _header_delimiter(text: str, sniffed: str) -> str:
    """Returns the sniffed separator if it splits the header, or else one that does, or a comma.

    The first line is the header, unless it may be a title above a line that the separator splits.
    In prose, unlike in a header, a space follows a comma or a semicolon.
    """
    outline = _QUOTED_CELL.sub('"x"', text[:_SAMPLE_CHARACTERS])
    lines = [line for line in outline.split("\n") if line.strip()][:_TITLE_LINES]
    if not lines or sniffed in lines[0]:
        return sniffed
    below = next((line for line in lines if sniffed in line), "")
    if below and f"{sniffed} " not in below and not _LOWER_CASE_HEADER.fullmatch(lines[0]):
        return sniffed
    return next((delimiter for delimiter in ",;\t" if delimiter in lines[0]), ",")


def read_sheets(data: bytes, path: Path) -> dict[str, list[Line]]:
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


def _read_sheets(data: bytes, path: Path) -> dict[str, list[Line]]:
    import openpyxl  # It is imported late, because that is slow.

    book: Any = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
    sheets: dict[str, list[Line]] = {}
    size = 0
    for sheet in book.worksheets:
        if sheet.sheet_state != "visible":
            continue
        sheet.reset_dimensions()  # Some programs declare a smaller range than they fill.
        for number, row in enumerate(itertools.islice(sheet.iter_rows(), _MAX_SHEET_ROWS), 1):
            cells = [_cell_text(cell) for cell in row]
            # One stored string can stand in many cells, so the size shows only in reading.
            size += _BYTES_PER_CELL * len(cells) + sum(map(len, cells))
            check_unpacked(size, len(data), path)
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                sheets.setdefault(sheet.title, []).append((number, cells))
    return sheets


def _cell_text(cell: Any) -> str:
    """Returns an openpyxl cell's value as text, much as Excel shows it."""
    value = cell.value
    if value is None or cell.data_type == "e":
        return ""
    if isinstance(value, str):
        from openpyxl.utils.escape import unescape

        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def sheet_rows(filled: Sequence[Line], keep_empty: bool) -> Iterator[Line]:
    """Yields a sheet's filled rows and, with `keep_empty`, the empty ones between them."""
    previous = filled[0][0] if filled else 0
    for number, cells in filled:
        if keep_empty:
            yield from ((empty, []) for empty in range(previous + 1, number))
        yield number, cells
        previous = number


def several_sheets(path: Path, names: Iterable[str]) -> InputError:
    """Returns the error for a workbook in which several sheets could be the one to read."""
    return InputError(
        f"{path}: cannot tell which of the sheets {', '.join(map(repr, names))} to read. Hide the"
        " others, or save each sheet as a file of its own."
    )


def json_rows(path: Path, options: FileOptions, may_be_array: bool = False) -> Iterator[PlacedRow]:
    """Yields the objects of a JSON Lines file or, if `may_be_array`, of a whole JSON document."""
    if may_be_array and not holds_json_lines(path, options):
        document = _parse_json(reading.read_text(path, options.encoding, ""), path, 1)
        items = enumerate(document if isinstance(document, list) else [document], 1)
        return checked_rows(path, ((f"item {number}", item) for number, item in items))
    lines = enumerate(
        reading.stream_lines(path, options.encoding, "" if may_be_array else "line"), 1
    )
    values = ((f"line {n}", _parse_json(line, path, n)) for n, line in lines if line.strip())
    return checked_rows(path, values)


def holds_json_lines(path: Path, options: FileOptions) -> bool:
    """Tells JSON Lines, which is often named `.json`, from one JSON document."""
    lines = filter(None, map(str.strip, reading.stream_lines(path, options.encoding, "")))
    first, second = next(lines, ""), next(lines, "")
    return not first or (bool(second) and first.startswith("{") and first.endswith("}"))


def checked_rows(path: Path, values: Iterable[tuple[str, object]]) -> Iterator[PlacedRow]:
    """Yields JSON values with their places, and refuses one that is not an object."""
    for place, value in values:
        if not isinstance(value, dict):
            raise InputError(f"{path}, {place}: not an object. Each row must be one JSON object.")
        yield place, value


def read_json_lines(path: Path) -> list[Row]:
    """Returns the rows of a JSON Lines file that tfrl wrote."""
    return [row for _, row in json_rows(path, FileOptions(encoding="utf-8"))]


def _parse_json(text: str, path: Path, line: int) -> object:
    """Parses JSON that starts on this line of a file, and refuses it if it is nested too deeply."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise reading.too_deep(f"{path}, line {line}") from None
    except ValueError as error:
        line, cause = line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", error)
        raise InputError(f"{path}, line {line}: not JSON ({cause}). Fix that line.") from None
    if text.count("[") + text.count("{") > MAX_NESTING:
        _check_nesting(value, f"{path}, line {line}")
    return value


def _check_nesting(value: object, place: str) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [x for x in level if isinstance(x, list | dict)]
        if not containers:
            return
        level = [inner for x in containers for inner in (x.values() if isinstance(x, dict) else x)]
    raise reading.too_deep(place)


def parquet_rows(path: Path) -> Iterator[PlacedRow]:
    """Yields the rows of a Parquet file. It needs the `parquet` extra."""
    reading.refuse_lfs_pointer(path)
    try:
        import pyarrow.parquet
    except ImportError:
        raise InputError(f"{path}: Parquet needs tfrl's `parquet` extra. Install it.") from None
    is_gzipped = path.suffix.lower() == ".gz"
    try:
        with io.BytesIO(reading.read_bytes(path, "")) if is_gzipped else path.open("rb") as source:
            packed = source.seek(0, io.SEEK_END)
            file = pyarrow.parquet.ParquetFile(source, buffer_size=_PARQUET_BUFFER)
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            check_unpacked(sum(group.total_byte_size for group in groups), packed, path)
            size, numbers = _BYTES_PER_ROW * file.metadata.num_rows, itertools.count(1)
            for batch in file.iter_batches(_PARQUET_BATCH, use_threads=False):
                size += batch.nbytes
                check_unpacked(size, packed, path)
                batch.validate(full=True)
                yield from ((f"row {next(numbers)}", row) for row in batch.to_pylist())
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(f"{path}: not a whole Parquet file ({error}). Copy it again.") from None


def to_json_lines(rows: Iterable[Row]) -> str:
    """Returns rows as JSON Lines, with characters outside ASCII left as they are."""
    return "".join(_JSON_ENCODER.encode(row) + "\n" for row in rows)


def to_csv(rows: Iterable[Sequence[object]], delimiter: str) -> str:
    """Returns rows as CSV. An apostrophe precedes a text that would run as a formula."""
    output = io.StringIO()
    csv.writer(output, delimiter=delimiter).writerows(
        [f"'{x}" if isinstance(x, str) and x.startswith(_FORMULA_STARTS) else x for x in row]
        for row in rows
    )
    return output.getvalue()
