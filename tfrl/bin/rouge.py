"""Score summaries against references: ROUGE-1, ROUGE-2 and summary-level ROUGE-L.

A text file has a summary per line. JSON, CSV, TSV and Excel files have a `summary` (or `text`)
field. Line breaks and markers like <q>, <n>, <s> and <t> end a sentence. The files pair up row by
row. With --against, the difference between the two systems gets a 95% interval, from a bootstrap
that draws the same examples for both."""

import itertools
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tfrl.bin.tables import comparison_table, rouge_table
from tfrl.errors import InputError
from tfrl.files.reading import FileOptions, read_lines, suffix
from tfrl.files.tables import JSON_LINES, TABLES, WORKBOOK, json_rows, table_rows
from tfrl.flags import Given, require
from tfrl.settings import Settings, setting
from tfrl.text.columns import SUMMARY_NAMES, normalize_name
from tfrl.text.config import RougeConfig
from tfrl.text.examples import clean_text

# The markers of BertSum, Pegasus and ProphetNet. `clean_text` handles the common tags.
_SENTENCE_MARKER = re.compile(r"</?[qnst]>|\[X_SEP\]|<S_SEP>|\[unused2\]")


class Options(Settings):
    """The flags of `tfrl rouge`."""

    decoded: str = setting("", "The file of summaries to score.")
    reference: str = setting("", "The file of reference summaries, in the same order.")
    against: str = setting("", "Another system's summaries, to compare with.")
    scoring: RougeConfig = RougeConfig()
    encoding: str = setting("", "The files' encoding, if not UTF-8: cp1252 for Excel on Windows.")


def run(options: Options, given: Given) -> dict[str, Any]:
    """Prints the scores, and returns them for --json."""
    require(decoded=options.decoded, reference=options.reference)
    from tfrl.summarizer.compare import compare_summaries
    from tfrl.text.metrics import Rouge, count_words

    names = [name for name in (options.decoded, options.against) if name]
    references, *systems = _read_aligned(options.reference, names, FileOptions(options.encoding))
    rouge = Rouge([[reference] for reference in references], options.scoring)
    print(f"{len(references):,} summaries; {rouge}.")
    common = {"examples": len(references), "tokenizer": rouge.tokenizer}
    if not options.against:
        metrics = rouge.score(systems[0]).f1() | {"words": count_words(systems[0])}
        print(rouge_table({Path(options.decoded).name: metrics}))
        return metrics | common
    groups = compare_summaries(rouge, {"against": systems[1:], "decoded": systems[:1]})
    print(comparison_table(groups))
    return groups["decoded"] | common | {"against": groups["against"]}


def _read_aligned(reference: str, names: list[str], files: FileOptions) -> list[list[str]]:
    """Returns the references and then each system's summaries, which must pair up row by row."""
    *systems, references = (_read_summaries(Path(name), files) for name in (*names, reference))
    while references and not references[-1].strip():
        references.pop()
    for name, summaries in zip(names, systems, strict=True):
        while len(summaries) > len(references) and not summaries[-1].strip():
            summaries.pop()
        if not references or len(summaries) != len(references):
            raise InputError(
                f"{name} has {len(summaries)} summaries and {reference} has {len(references)}. They"
                " must pair up row by row, and not be empty."
            )
    # A blank line in all files is layout. In the references alone it is a misalignment.
    rows = list(zip(references, *systems, strict=True))
    for number, row in enumerate(rows, 1):
        if "".join(row).strip() and not row[0].strip():
            raise InputError(f"{reference}, row {number}: empty. Fill it, or drop the pair.")
    return [list(column) for column in zip(*(row for row in rows if row[0].strip()), strict=True)]


def _read_summaries(path: Path, files: FileOptions) -> list[str]:
    """Returns a file's summaries, with a sentence on each line."""
    if suffix(path) in (*JSON_LINES, ".json"):
        texts = _json_texts(path, files)
    elif suffix(path) in (*TABLES, WORKBOOK):
        texts = _table_texts(path, files)
    else:
        texts = read_lines(path, files.encoding)
    return [clean_text(_SENTENCE_MARKER.sub("\n", text)) for text in texts]


def _json_texts(path: Path, files: FileOptions) -> list[str]:
    texts = []
    for place, row in json_rows(path, files, may_be_array=suffix(path) == ".json"):
        fields = {normalize_name(name): value for name, value in row.items()}
        text = fields.get(_summary_field(path, fields))
        if not isinstance(text, str):
            raise InputError(f"{path}, {place}: no string named `summary` or `text`. Add one.")
        texts.append(text)
    return texts


def _table_texts(path: Path, files: FileOptions) -> list[str]:
    rows = [cells for _, cells in table_rows(path, files, keep_empty=True)]
    header, *body = list(itertools.dropwhile(lambda cells: not any(cells), rows)) or [[]]
    names = [normalize_name(name) for name in header]
    if not (field := _summary_field(path, names)):
        raise InputError(
            f"{path}: no column is named `summary` or `text`. Name it so in the first row, or give"
            " a .txt file with a summary per line."
        )
    if suffix(path) != WORKBOOK and any("".join(cells[len(names) :]).strip() for cells in body):
        raise InputError(
            f"{path}: a row has more cells than the header. Put cells that hold the separator in"
            " quotes."
        )
    return [dict(zip(names, cells, strict=False)).get(field, "") for cells in body]


def _summary_field(path: Path, names: Collection[str]) -> str:
    """Returns `summary`, else `text`, else "". Beside another summary, `text` may be an article."""
    if "summary" in names:
        return "summary"
    if "text" in names and (rivals := sorted(SUMMARY_NAMES.intersection(names))):
        raise InputError(
            f"{path}: the summaries may be in `text` or in `{rivals[0]}`. Rename the right one to"
            " `summary`."
        )
    return "text" if "text" in names else ""
