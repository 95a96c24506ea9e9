"""Score summaries against references: ROUGE-1, ROUGE-2 and summary-level ROUGE-L.

A text file has a summary per line. A JSON Lines file has a `text` (or `summary`) field, with a
sentence per line. The two files pair up row by row."""

import dataclasses
from pathlib import Path
from typing import Any

from tfrl.bin.flags import Given, require
from tfrl.bin.tables import rouge_table
from tfrl.errors import InputError
from tfrl.files.config import FileOptions
from tfrl.files.reading import read_text, suffix
from tfrl.files.tables import JSON_LINES, json_rows
from tfrl.settings import Settings, setting
from tfrl.text.columns import normalise
from tfrl.text.config import RougeConfig


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    decoded: str = setting("", "The summaries to score.")
    reference: str = setting("", "Their references.")
    scoring: RougeConfig = RougeConfig()
    encoding: str = setting("", "The files' encoding, if not UTF-8, UTF-16 or Windows-1252.")


def run(options: Options, given: Given) -> dict[str, Any]:
    require(decoded=options.decoded, reference=options.reference)
    from tfrl.text.rouge import Rouge, count_words

    files = FileOptions(options.encoding)
    decoded, references = (
        _read(Path(name), files) for name in (options.decoded, options.reference)
    )
    while references and not references[-1].strip():
        references.pop()
    while len(decoded) > len(references) and not decoded[-1].strip():
        decoded.pop()
    if not references or len(decoded) != len(references):
        raise InputError(
            f"{options.decoded} has {len(decoded)} summaries and {options.reference} has"
            f" {len(references)}. They must pair up row by row, and not be empty."
        )
    # A blank line in both files is layout. In the references alone it is a misalignment.
    pairs = [pair for pair in zip(decoded, references, strict=True) if "".join(pair).strip()]
    for number, (summary, reference) in enumerate(zip(decoded, references, strict=True), 1):
        if summary.strip() and not reference.strip():
            raise InputError(
                f"{options.reference}, row {number}: empty. Fill it, or drop the pair."
            )
    summaries = [summary for summary, _ in pairs]
    rouge = Rouge([[reference] for _, reference in pairs], options.scoring)
    figures = rouge.score(summaries).f1() | {"words": count_words(summaries)}
    print(f"{len(pairs):,} summaries; {rouge}.")
    print(rouge_table({Path(options.decoded).name: figures}))
    return {**figures, "examples": len(pairs), "tokenizer": rouge.tokenizer}


def _read(path: Path, files: FileOptions) -> list[str]:
    if suffix(path) not in JSON_LINES:
        return read_text(path, files.encoding).removesuffix("\n").split("\n")
    texts = []
    for number, row in json_rows(path, files):
        fields = {normalise(name): value for name, value in row.items()}
        if not isinstance(text := fields.get("text", fields.get("summary")), str):
            raise InputError(f"{path}, line {number}: no string named `text`. Each row needs one.")
        texts.append(text)
    return texts
