"""Summarize articles, and print a summary per line in their order.

A corpus file, of any format that `prepare` reads, has an article per row. Any other file, or
standard input, is one article. A folder stands for all its files."""

import dataclasses
from pathlib import Path
from typing import Any

from tfrl.bin.flags import Given
from tfrl.errors import InputError
from tfrl.files.atomic import write_text
from tfrl.files.config import FileOptions
from tfrl.files.reading import suffix
from tfrl.files.tables import JSON_LINES, TABLES, json_lines, table
from tfrl.run.config import gpu_setting
from tfrl.run.devices import start_tensorflow
from tfrl.run.memory import memory_advice
from tfrl.settings import Settings, setting
from tfrl.summarizer.config import DecodingConfig
from tfrl.summarizer.jobs import ModelChoice
from tfrl.text.config import CorpusOptions
from tfrl.text.corpus import article_files, read_articles
from tfrl.text.examples import is_blank
from tfrl.text.sources import single

ARGUMENTS = "[FILE or FOLDER ...]"
FROM_RUN = tuple(DecodingConfig().flat())
_OUTPUTS = (*JSON_LINES, *TABLES, ".txt")


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    choice: ModelChoice = ModelChoice()
    output: str = setting(
        "", "Write ids and summaries to a .jsonl or .csv file, or lines to a .txt."
    )
    lines: bool = setting(False, "In plain text, each line is an article.")
    article_field: str = setting("", "The column of the articles, if its name is not plain.")
    files: FileOptions = FileOptions()
    decoding: DecodingConfig = DecodingConfig()
    gpu_num: int = gpu_setting()


@memory_advice("Lower --beam_size, --max_enc_steps or --max_dec_steps.")
def run(options: Options, given: Given) -> dict[str, Any]:
    files = [file for name in given.arguments or ["-"] for file in article_files(Path(name))]
    output = Path(options.output)
    if options.output and output.suffix.lower() not in _OUTPUTS:
        raise InputError(f"--output must end in one of {', '.join(_OUTPUTS)}.")
    if options.output and output.resolve() in (file.resolve() for file in files):
        raise InputError(f"{output} is an input, and would be lost. Change --output.")
    start_tensorflow(options.gpu_num)
    from tfrl.summarizer.decoding.inference import Summarizer

    summarizer = Summarizer(options.choice.path, options.choice.prefers_best, given.values)
    reading, lines = CorpusOptions(options.files, options.article_field), given.values.get("lines")
    examples = [example for file in files for example in read_articles(file, reading, lines)]
    if all(is_blank(example.article) for example in examples):
        raise InputError(f"{', '.join(given.arguments) or 'Standard input'}: no text to summarize.")
    decoded = summarizer(examples, all(single(file).is_tokenized for file in files))
    summaries = [summary.text for summary in decoded.summaries]
    if options.output:
        write_text(output, _formatted(suffix(output), [e.id for e in examples], summaries))
    else:
        print("\n".join(summaries))
    return {"summaries": summaries, "scores": decoded.scores}


def _formatted(kind: str, ids: list[str], summaries: list[str]) -> str:
    rows = list(zip(ids, summaries, strict=True))
    if kind in JSON_LINES:
        return json_lines({"id": name, "summary": summary} for name, summary in rows)
    if kind in TABLES:
        return table([("id", "summary"), *rows], "\t" if kind == ".tsv" else ",")
    return "".join(f"{summary}\n" for summary in summaries)
