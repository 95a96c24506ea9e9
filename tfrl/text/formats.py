"""A reader for each file format of a corpus. Each `from_*` function returns a file's examples.

The examples include those whose texts are empty. JSON Lines and Parquet need no reader here, since
`tfrl.files.tables` gives their rows, and `examples.from_rows` does the rest.
"""

import collections
import contextlib
import functools
import hashlib
import itertools
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from google.protobuf.message import DecodeError

from tfrl.errors import InputError
from tfrl.files import reading, tables
from tfrl.files.reading import MAX_RECORD, read_bytes, read_lines, read_text, suffix
from tfrl.files.tables import Line, PlacedRow, Row
from tfrl.text.columns import (
    SAMPLE_ROWS,
    ColumnDetector,
    Columns,
    NoSummaries,
    Required,
    normalize_name,
)
from tfrl.text.config import CorpusOptions
from tfrl.text.examples import Example, clean_text, detect_columns, from_rows, to_examples

_log = logging.getLogger(__name__)

_MAX_TITLE_ROWS = 8  # A table's header is one of this many first rows that are filled.
_KEYS_OF_ROWS = ("data", "rows", "records", "items", "examples", "articles", "documents")
_KEYS_ABOUT_CORPUS = ("description", "source")
# The words that tell the two files of a parallel corpus apart.
_ARTICLE_WORDS = {"src", "source", "article", "articles", "document", "input"}
_SUMMARY_WORDS = {"tgt", "trg", "target", "title", "abstract", "summary", "summaries", "ref"}
_LENGTH_BYTES, _CHECKSUM_BYTES = 8, 4
_NOT_BIN = "cut short, or not a .bin file. Copy or make it again."
_NOT_TFRECORD = "damaged, or not TFRecord. Copy it again; a compressed file's name must end in .gz."
_SENTENCE_ENDINGS = tuple(".!?'`\"’”)。！？")


def from_json(path: Path, options: CorpusOptions, required: Required) -> Iterator[Example]:
    """Reads an array of rows, JSON Lines, one row, or an object that wraps an array of rows."""
    read = functools.partial(tables.json_rows, path, options.files, may_be_array=True)
    if tables.holds_json_lines(path, options.files):
        return from_rows(path, read, options, required)
    rows = list(read())
    if len(rows) == 1:
        rows = _wrapped_rows(path, rows[0][1], options, required) or rows
    return from_rows(path, lambda: rows, options, required)


def _wrapped_rows(
    path: Path, document: Row, options: CorpusOptions, required: Required
) -> list[PlacedRow]:
    """Returns the rows that a lone object wraps, or none if the object is itself a row.

    A row may hold a list of objects, such as its authors, and a wrapper may have a title and a
    description. So it depends on which of the two has an article.
    """

    def columns_of(rows: list[PlacedRow]) -> Columns | None:
        with contextlib.suppress(InputError):
            return detect_columns(path, rows, options, required)
        return None

    keys = [k for k, x in document.items() if isinstance(x, list) and x and isinstance(x[0], dict)]
    if len(keys) != 1:
        return []
    items = [(f"item {number}", item) for number, item in enumerate(document[keys[0]], 1)]
    if outer := columns_of([("item 1", {k: x for k, x in document.items() if k != keys[0]})]):
        has_target = "target" in map(normalize_name, document)
        is_about_corpus = outer.article in _KEYS_ABOUT_CORPUS and not has_target
        may_wrap = is_about_corpus or normalize_name(keys[0]) in _KEYS_OF_ROWS
        sample = [(place, item) for place, item in items[:SAMPLE_ROWS] if isinstance(item, dict)]
        if not (may_wrap and columns_of(sample)):
            return []
    return list(tables.checked_rows(path, items))


def from_table(path: Path, options: CorpusOptions, required: Required) -> Iterator[Example]:
    """Reads CSV or TSV. Articles that are read without summaries keep their empty rows."""
    lines = tables.table_rows(path, options.files, keep_empty=not required.abstracts)
    return _below_header(path, lines, options, required)


def from_workbook(path: Path, options: CorpusOptions, required: Required) -> Iterator[Example]:
    """Reads the one Excel sheet that has the columns. Other sheets may hold notes or totals."""
    sheets = tables.read_sheets(read_bytes(path, ""), path)
    usable, errors = {}, []
    for name, filled in sheets.items():
        lines = tables.sheet_rows(filled, keep_empty=not required.abstracts)
        try:
            usable[name] = _below_header(path, lines, options, required)
        except InputError as error:
            errors.append((len(filled), error))
    if len(usable) > 1:
        raise tables.several_sheets(path, usable)
    if errors and not usable:
        raise max(errors, key=lambda item: item[0])[1]  # That of the longest sheet.
    if errors:
        others = ", ".join(repr(name) for name in sheets if name not in usable)
        _log.warning("%s: no examples are read from the sheets %s.", path, others)
    return next(iter(usable.values()), iter(()))


def _below_header(
    path: Path, lines: Iterator[Line], options: CorpusOptions, required: Required
) -> Iterator[Example]:
    """Finds a table's header at once, and returns an iterator over the examples below it.

    The header is the first row that names the columns. Whatever stands above it is a title.
    """
    first = list(itertools.islice(lines, SAMPLE_ROWS))
    filled = [index for index, (_, cells) in enumerate(first) if "".join(cells).strip()]
    errors = []
    for index in filled[:_MAX_TITLE_ROWS]:
        (number, cells), body = first[index], first[index + 1 :]
        names = [normalize_name(name) for name in cells]
        header = [name.strip() for name in cells if name.strip()]
        sample = [dict(zip(names, row, strict=False)) for _, row in body if row]
        origin = f"{path}, line {number}"
        try:
            columns = ColumnDetector(origin, header, sample).detect(options, required)
        except InputError as error:
            width = len(cells) if isinstance(error, NoSummaries) else len(header)
            errors.append((width, _mixed_delimiters(origin, header, body) or error))
            continue
        rows = (_to_row(path, names, line) for line in itertools.chain(body, lines))
        return to_examples(path, rows, columns)
    if errors:
        raise max(errors, key=lambda item: item[0])[1]  # That of the widest row.
    return iter(())


def _mixed_delimiters(origin: str, header: list[str], body: list[Line]) -> InputError | None:
    """Returns an error if the header is a single cell like `id,text,summary`."""
    if len(header) > 1 or not body or not re.fullmatch(r"\w+([,;\t]\w+)+", "".join(header)):
        return None
    return InputError(
        f"{origin}: the header {header[0]!r} is one cell, so the rows are broken from line"
        f" {body[0][0]} on. The file mixes two separators, as when a spreadsheet has saved it"
        " again. Take the original, or name the right one with --delimiter."
    )


def _to_row(path: Path, names: list[str], line: Line) -> PlacedRow:
    number, cells = line
    is_workbook = suffix(path) == tables.WORKBOOK  # Its rows end at their last filled cell.
    if not is_workbook and any(cell.strip() for cell in cells[len(names) :]):
        raise InputError(
            f"{path}, line {number}: {len(cells)} cells, but the header has {len(names)}."
            " Put cells that hold the separator in quotes, or name another with --delimiter."
        )
    blank = dict.fromkeys(names, "") if is_workbook or not cells else {}
    return f"line {number}", blank | dict(zip(names, cells, strict=False))


def from_parallel(
    articles: Path, summaries: Path, options: CorpusOptions, required: Required
) -> Iterator[Example]:
    """Reads two files that have one text on each line, like `train.src` and `train.tgt`."""
    if required.group_field:
        raise InputError(f"{articles} has no columns. Leave --group_field out.")
    files, encoding = (articles, summaries), options.files.encoding
    counts, last_filled = [0, 0], 0  # Blank lines at the end need no partner.
    for side, file in enumerate(files):
        for line in reading.stream_lines(file, encoding):
            counts[side] += 1
            last_filled = max(last_filled, counts[side] if line.strip() else 0)
    if last_filled > min(counts):
        raise InputError(
            f"{articles} has {min(counts[0], last_filled):,} lines and {summaries} has"
            f" {min(counts[1], last_filled):,}. They must pair up line by line."
        )
    texts = (reading.stream_lines(file, encoding) for file in files)
    for number, (article, summary) in enumerate(zip(*texts, strict=False), 1):
        if article.strip() or summary.strip():
            yield Example(f"{articles.name}:{number}", clean_text(article), clean_text(summary))


def pair_files(files: Sequence[Path], neighbours: Sequence[Path]) -> list[tuple[Path, Path]]:
    """Returns the (articles, summaries) pairs of parallel files that include any of `files`.

    The names of a pair differ in one word, which tells each file's side. The other half of a pair
    may come from `neighbours`.
    """
    by_pattern: dict[tuple[object, ...], tuple[list[Path], list[Path]]] = {}
    for file in sorted({*files, *neighbours}):
        name = file.name.lower().removesuffix(".gz").removesuffix(".tagged")
        words = re.findall(r"[^\W\d_]+|\d+", name)
        for index, word in enumerate(words):
            if word in _ARTICLE_WORDS | _SUMMARY_WORDS:
                pattern = (file.parent, *words[:index], None, *words[index + 1 :])
                articles, summaries = by_pattern.setdefault(pattern, ([], []))
                (articles if word in _ARTICLE_WORDS else summaries).append(file)
    pairs, given = [], set(files)
    for articles, summaries in by_pattern.values():
        if articles and summaries and given.intersection(articles + summaries):
            chosen = [file for file in articles if file in given] or articles
            chosen += [file for file in summaries if file in given] or summaries
            if len(chosen) > 2:
                raise InputError(
                    f"{', '.join(map(str, chosen))}: cannot tell which two belong together. Give"
                    " one as --input and the other as --abstract_file."
                )
            pairs.append((chosen[0], chosen[1]))
    return pairs


def side_of(file: Path) -> str:
    """Returns "src" or "tgt" if a file's name clearly makes it half of a pair, and else ""."""
    match = re.search(r"(?<![a-z])(src|tgt)(?![a-z])|\.(source|target)(\.gz)?$", file.name.lower())
    if not match:
        return ""
    return "src" if (match[1] or match[2]) in ("src", "source") else "tgt"


def from_bin(path: Path) -> Iterator[Example]:
    """Reads the originals' `.bin` file of `tf.Example`s, whose text is and stays tokenized."""
    for number, record in enumerate(_records(path, 0, _NOT_BIN), 1):
        place = f"{path}, record {number}"
        features = _features(record, place)
        if "article" not in features:
            raise InputError(f"{place}: no `article`; its features are {sorted(features)}.")
        article = " ".join(map(str, features["article"]))
        abstract = " ".join(map(str, features.get("abstract", ())))
        sentences = (sentence.strip() for sentence in re.split("</?s>", abstract))
        yield Example(f"{path.name}:{number}", article, "\n".join(filter(None, sentences)))


def tfrecord_rows(path: Path) -> Iterator[PlacedRow]:
    """Yields each `tf.Example` of a TFRecord file as a row. A list of one value is that value."""
    for _ in _records(path, _CHECKSUM_BYTES, _NOT_TFRECORD):
        pass  # This checks the size limits. TensorFlow verifies only the checksums.
    import tensorflow as tf

    compression, number = "GZIP" if path.suffix.lower() == ".gz" else "", 0
    try:
        records = tf.data.TFRecordDataset(str(path.absolute()), compression).as_numpy_iterator()
        for number, record in enumerate(records, 1):
            features = _features(record, f"{path}, record {number}").items()
            yield f"record {number}", {k: v[0] if len(v) == 1 else v for k, v in features}
    except tf.errors.OpError:
        raise InputError(f"{path}, record {number + 1}: {_NOT_TFRECORD}") from None


def _records(path: Path, checksum_bytes: int, message: str) -> Iterator[bytes]:
    """Yields records that each follow their length. A checksum may follow both of those."""
    chunks, unread = reading.stream_bytes(path, ""), bytearray()

    def take(size: int) -> bytes:
        while len(unread) < size and (chunk := next(chunks, b"")):
            unread.extend(chunk)
        taken = bytes(unread[:size])
        del unread[:size]
        return taken

    header_bytes = _LENGTH_BYTES + checksum_bytes
    for number, header in enumerate(iter(lambda: take(header_bytes), b""), 1):
        size = int.from_bytes(header[:_LENGTH_BYTES], "little")
        if size > MAX_RECORD and len(unread) + sum(map(len, chunks)) >= size + checksum_bytes:
            raise reading.too_long(f"{path}, record {number}", "record")
        record = take(size + checksum_bytes)
        if len(header) < header_bytes or len(record) < size + checksum_bytes:
            raise InputError(f"{path}, record {number}: {message}")
        yield record[:size]


def _features(record: bytes, place: str) -> dict[str, list[str | float]]:
    import tensorflow as tf  # It is imported late, so that other formats are read without it.

    try:
        return {
            name: [
                *map(bytes.decode, feature.bytes_list.value),
                *feature.int64_list.value,
                *feature.float_list.value,
            ]
            for name, feature in tf.train.Example.FromString(record).features.feature.items()
        }
    except (DecodeError, UnicodeDecodeError):
        raise InputError(f"{place}: not a tf.Example of UTF-8 text. Make it again.") from None


def from_stories(
    files: Sequence[Path], options: CorpusOptions, required: Required
) -> Iterator[Example]:
    """Reads CNN/Daily Mail's `.story` files, in which `@highlight` starts each summary sentence."""
    if required.group_field:
        raise InputError(f"{files[0]} has no columns. Leave --group_field out.")
    for file in files:
        text = clean_text(read_text(file, options.files.encoding, "text"))
        article, *highlights = re.split(r"(?m)^ *@highlight *$", text)
        yield Example(_story_id(file), _punctuated(article), _punctuated("\n".join(highlights)))


def stories_by_split(files: Sequence[Path], url_lists: Mapping[Path, str]) -> dict[str, list[Path]]:
    """Groups stories by the split of the list that has their URL, whose SHA-1 is their name."""
    splits = {
        hashlib.sha1(url.strip().encode(), usedforsecurity=False).hexdigest(): split
        for path, split in url_lists.items()
        for url in read_lines(path)
        if url.strip()
    }
    groups = collections.defaultdict(list)
    for file in files:
        groups[splits.get(_story_id(file), "")].append(file)
    folder, unlisted = next(iter(url_lists)).parent, groups.pop("", [])
    if not groups:
        raise InputError(f"{folder}: these lists name none of the stories. Check --url_lists.")
    if unlisted:
        _log.warning("%d stories are left out: no list in %s has them.", len(unlisted), folder)
    if missing := len(splits) - len(files) + len(unlisted):
        _log.warning("%d URLs in %s have no story.", missing, folder)
    return groups


def _story_id(file: Path) -> str:
    return Path(file.name.removesuffix(".gz")).stem


def _punctuated(text: str) -> str:
    """Drops blank lines and, as the originals do, gives a full stop to a line that lacks one."""
    lines = filter(None, map(str.strip, text.split("\n")))
    return "\n".join(line if line.endswith(_SENTENCE_ENDINGS) else f"{line}." for line in lines)
