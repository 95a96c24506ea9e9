"""Summarize articles, and print a summary per line in their order, as soon as each batch is done.

A corpus file, of any format that `prepare` reads, has an article per row. Any other file, or
standard input, is one article. A folder stands for all its files. With --output, the same command
resumes after Ctrl-C or a kill."""

import contextlib
import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfrl.errors import Error, InputError, Interrupted, explained
from tfrl.files.appending import ResumableOutput, is_unfinished
from tfrl.files.guards import check_output
from tfrl.files.reading import FileOptions, suffix
from tfrl.files.tables import JSON_LINES, TABLES, to_csv, to_json_lines
from tfrl.flags import Given
from tfrl.settings import Settings, setting
from tfrl.summarizer.config import DecodingConfig, ModelChoice
from tfrl.text.config import CorpusOptions
from tfrl.text.examples import Example
from tfrl.text.patterns import is_blank
from tfrl.text.sources import article_files, file_source, read_articles
from tfrl.training.devices import gpu_setting, memory_advice, start_tensorflow
from tfrl.training.processes import stop_requests

if TYPE_CHECKING:
    from tfrl.summarizer.inference import SummaryResult, SummaryStream

_log = logging.getLogger(__name__)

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
    path = Path(options.output) if options.output else None
    files = _input_files(given.arguments, path)
    if path:
        if path.suffix.lower() not in _OUTPUTS:
            raise InputError(f"--output must end in one of {', '.join(_OUTPUTS)}.")
        check_output(path, files)
    start_tensorflow(options.gpu_num)
    from tfrl.summarizer.inference import (
        SummaryStream,
        check_run_output,
        truncation_notice,
        warn_if_alike,
    )
    from tfrl.summarizer.run import SummarizerRun

    folder = SummarizerRun(options.choice.path)
    if path:
        check_run_output(path, folder)
    output = ResumableOutput(path) if path else None
    with output.locked() if output else contextlib.nullcontext():
        checkpoint = folder.choose(options.choice.prefers_best).checkpoint
        examples = _read_examples(files, options, given)
        pretokenized = all(file_source(file).is_tokenized for file in files)
        stream = SummaryStream(folder, checkpoint, given.values, examples, pretokenized)
        results = _write(stream, examples, output) if output else _print(stream)

    summaries = [result.summary for result in results]
    long_articles = sum(result.is_article_truncated for result in results)
    long_summaries = sum(result.is_summary_truncated for result in results)
    counts = long_articles, long_summaries, len(results)
    if notice := truncation_notice(*counts, stream.config.lengths):
        _log.warning("%s", notice)
    warn_if_alike(examples, summaries)
    return {
        "summaries": summaries,
        "scores": [result.score for result in results],
        "truncated_articles": long_articles,
        "truncated_summaries": long_summaries,
    }


def _input_files(names: list[str], output: Path | None) -> list[Path]:
    """An unfinished output is not one of its folder's articles, so that the job can resume."""
    unfinished = output.resolve() if output and is_unfinished(output) else None
    return [
        file
        for given in map(Path, names or ["-"])
        for file in article_files(given)
        if file == given or file.resolve() != unfinished
    ]


def _read_examples(files: list[Path], options: Options, given: Given) -> list[Example]:
    reading, lines = CorpusOptions(options.files, options.article_field), given.values.get("lines")
    examples = [example for file in files for example in read_articles(file, reading, lines)]
    if all(is_blank(example.article) for example in examples):
        raise InputError(f"{', '.join(given.arguments) or 'Standard input'}: no text to summarize.")
    return examples


def _print(stream: "SummaryStream") -> list["SummaryResult"]:
    results = []
    for batch in stream.batches():
        print("\n".join(result.summary for result in batch), flush=True)
        results += batch
    return results


def _write(
    stream: "SummaryStream", examples: list[Example], output: ResumableOutput
) -> list["SummaryResult"]:
    """Add each batch to the output as it is made. An earlier output stays until the first is."""
    from tfrl.summarizer.inference import SummaryResult

    task, kind = stream.task(), suffix(output.path)
    results = output.saved(task, SummaryResult)[: len(examples)]
    if results:
        _log.info("Resuming after %d articles.", len(results))
    elif is_unfinished(output.path):
        _log.warning(
            "%s was begun with other articles, weights or flags, so it starts again.", output.path
        )
    try:
        with stop_requests() as stop:
            for number, batch in enumerate(stream.batches(len(results))):
                start = len(results)
                output.record(task, start, batch)
                results += batch
                if number:
                    output.append(_formatted(kind, examples, results, start))
                else:  # Whatever a kill left in the file is replaced by what was recorded.
                    output.replace(_formatted(kind, examples, results))
                if stop.is_set() and len(results) < len(examples):
                    raise Interrupted("Stopped.")
            output.finish(_formatted(kind, examples, results))
    except (Error, OSError) as error:
        kept = (
            f"{len(results):,} of {len(examples):,} articles are kept for {output.path}, and the"
            " same command goes on from there."
        )
        raise explained(error, kept if results else "") from error
    return results


def _formatted(
    kind: str, examples: Sequence[Example], results: Sequence["SummaryResult"], start: int = 0
) -> str:
    """Return the output's text for the results from `start` on."""
    rows = [(examples[n].id, results[n].summary) for n in range(start, len(results))]
    if kind in JSON_LINES:
        return to_json_lines({"id": name, "summary": summary} for name, summary in rows)
    if kind in TABLES:
        header = [] if start else [("id", "summary")]
        return to_csv([*header, *rows], "\t" if kind == ".tsv" else ",")
    return "".join(f"{summary}\n" for _, summary in rows)
