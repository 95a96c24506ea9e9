"""Summarize articles, and print a summary per line in their order.

A JSON Lines, CSV or .bin file has an article per row. Any other file, or standard input, is one
article."""

import dataclasses
import logging
import sys
from pathlib import Path
from typing import Any

from tfrl.bin.flags import Given
from tfrl.errors import InputError
from tfrl.files.atomic import write_text
from tfrl.files.config import FileOptions
from tfrl.files.reading import decode, read_text, suffix
from tfrl.files.tables import JSON_LINES, TABLES, json_lines, table
from tfrl.run.config import gpu_setting
from tfrl.run.devices import memory_advice, start_tensorflow
from tfrl.settings import Settings, setting
from tfrl.summarizer.config import DecodingConfig
from tfrl.summarizer.jobs import ModelChoice
from tfrl.text.columns import Wanted
from tfrl.text.config import CorpusOptions
from tfrl.text.corpus import is_pretokenized
from tfrl.text.examples import SUFFIXES, Example, read_examples

ARGUMENTS = "[FILE ...]"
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
    paths, output = [Path(name) for name in given.arguments or ["-"]], Path(options.output)
    if options.output and output.suffix.lower() not in _OUTPUTS:
        raise InputError(f"--output must end in one of {', '.join(_OUTPUTS)}.")
    if options.output and output.resolve() in (path.resolve() for path in paths):
        raise InputError(f"{output} is an input, and would be lost. Change --output.")
    start_tensorflow(options.gpu_num)
    from tfrl.summarizer.inference import plain_search, summarize
    from tfrl.summarizer.pages import Texts
    from tfrl.summarizer.runs import Run
    from tfrl.text.tokenized import Tokenized

    folder = Run(options.choice.path)
    model = folder.load_model(folder.choose(options.choice.prefers_best).checkpoint)
    config = folder.config_with(given.values).decoding
    examples = [example for path in paths for example in _read(path, options)]
    tokens = Tokenized.from_examples(examples, is_pretokenized(paths))
    if not tokens.article_lengths.any():
        raise InputError(f"{', '.join(given.arguments) or 'Standard input'}: no text to summarize.")
    limit = config.lengths.max_enc_steps
    if cut := (tokens.article_lengths > limit).sum():
        logging.getLogger(__name__).info(
            "%d of %d articles are cut to their first %d tokens.", cut, len(tokens), limit
        )

    decoded = summarize(plain_search(model, config), Texts(folder, tokens, config.lengths))
    summaries = [summary.text for summary in decoded.summaries]
    if options.output:
        write_text(output, _formatted(suffix(output), [e.id for e in examples], summaries))
    else:
        print("\n".join(summaries))
    return {"summaries": summaries}


def _read(path: Path, options: Options) -> list[Example]:
    if suffix(path) in SUFFIXES:
        reading = CorpusOptions(options.files, options.article_field)
        return list(read_examples(path, reading, Wanted(abstracts=False)))
    if path == Path("-"):
        name, text = "stdin", decode(sys.stdin.buffer.read(), "stdin", options.files.encoding)
    else:
        name, text = str(path), read_text(path, options.files.encoding)
    if not options.lines:
        return [Example(name, text)]
    lines = text.removesuffix("\n").split("\n")
    return [Example(f"{name}:{number}", line) for number, line in enumerate(lines, 1)]


def _formatted(kind: str, ids: list[str], summaries: list[str]) -> str:
    rows = list(zip(ids, summaries, strict=True))
    if kind in JSON_LINES:
        return json_lines({"id": name, "summary": summary} for name, summary in rows)
    if kind in TABLES:
        return table([("id", "summary"), *rows], "\t" if kind == ".tsv" else ",")
    return "".join(f"{summary}\n" for summary in summaries)
