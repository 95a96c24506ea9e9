"""Writes summaries to the user's file as they are made, so that a stopped job can resume."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Sequence, Sized
from pathlib import Path

from tfrl.errors import Error, InputError, Interrupted, explained
from tfrl.files.guards import check_output, may_be_moved_data, namesakes
from tfrl.files.reading import expand_glob, suffix
from tfrl.files.tables import JSON_LINES, TABLES, to_csv, to_json_lines
from tfrl.files.writing import ResumableOutput, is_unfinished
from tfrl.interop import huggingface
from tfrl.summarizer.inference import Summarizer, SummaryResult
from tfrl.summarizer.run import SummarizerRun
from tfrl.text.examples import Example
from tfrl.text.sources import is_dataset
from tfrl.text.splits import SPLITS
from tfrl.training.processes import stop_requests

_log = logging.getLogger(__name__)

# Globs of what an output must not replace in a run's folder.
_RUN_ENTRIES = (
    "config.txt",
    "metrics.jsonl",
    "train",
    "eval",
    "dqn",
    "pretrained",
    "decode",
    "decode_*",
)


def check_model_output(output: Path, model: str) -> None:
    """Refuses an output that would replace the model's own files, its data or a prepared dataset's.

    Other tables and text files in the run's folder are the user's, such as an earlier output. Data
    that is no longer where the run stored it is recognised by its name, its folder's or a split's.
    """
    folder = output.resolve().parent
    protected = [folder / f"{split}.jsonl" for split in SPLITS] if is_dataset(folder) else []
    if huggingface.is_model(model):
        check_output(output, [*protected, Path(model, "merges.txt")])
        return
    run = SummarizerRun(Path(model))
    protected += [path for pattern in _RUN_ENTRIES for path in run.path.glob(pattern)]
    target_data, missing = run.config.objective.transfer.target.partial_data_path, []
    for pattern in filter(None, (run.data_path, target_data, run.provenance.eval_data_path)):
        try:
            protected += expand_glob(pattern)
        except InputError:
            missing.append(pattern)  # A run can summarize without its data.
    check_output(output, protected)
    if output.is_file() and not is_unfinished(output):
        for pattern in missing:
            if namesakes(pattern, output) or output.stem.lower() in SPLITS:
                raise may_be_moved_data(output, pattern)


def write_summaries(
    summarizer: Summarizer, examples: Sequence[Example], pretokenized: bool, output: ResumableOutput
) -> list[SummaryResult]:
    """Adds each batch to a locked output as soon as it is done, and returns all the results.

    It resumes if the output was begun with the same articles, weights and settings. An earlier
    output stays until the first batch is done.
    """
    fingerprint, extension = summarizer.fingerprint(examples, pretokenized), suffix(output.path)
    results = output.saved(fingerprint, SummaryResult)[: len(examples)]
    resumed = len(results)
    formatted = functools.partial(_format_results, extension, summarizer.columns, examples)
    if resumed:
        _log.info("Resuming after %d articles.", resumed)
    elif is_unfinished(output.path):
        _log.warning(
            "%s was begun with other articles, weights or flags, so it starts again.", output.path
        )
    with explaining_progress(results, len(examples), output.path), stop_requests() as stop:
        for batch in summarizer.summarize(examples, pretokenized, resumed):
            start = len(results)
            output.record(fingerprint, start, batch)
            results += batch
            if start == resumed:  # Whatever a kill left in the file gives way to the record.
                output.replace(formatted(results))
            else:
                output.append(formatted(results, start))
            if stop.is_set() and len(results) < len(examples):
                raise Interrupted("Stopped.")
        output.finish(formatted(results))
    return results


@contextlib.contextmanager
def explaining_progress(saved: Sized, total: int, output: Path) -> Iterator[None]:
    """Adds to an error in the block how many summaries are `saved` by then, if any are."""
    try:
        yield
    except (Error, OSError) as error:
        progress = (
            f"{len(saved):,} of {total:,} articles are kept for {output}, and the same command goes"
            " on from there."
        )
        raise explained(error, progress if saved else "") from error


def _format_results(
    extension: str,
    columns: list[str],
    examples: Sequence[Example],
    results: Sequence[SummaryResult],
    start: int = 0,
) -> str:
    """Returns the results from `start` on, as the text of a file with this extension."""
    rows = [
        {"id": examples[n].id, "rank": rank, **output._asdict()}
        for n in range(start, len(results))
        for rank, output in enumerate(results[n].outputs, 1)
    ]
    if extension in JSON_LINES:
        return to_json_lines({name: row[name] for name in columns} for row in rows)
    if extension in TABLES:
        cells = [[row[name] for name in columns] for row in rows]
        return to_csv(cells if start else [columns, *cells], "\t" if extension == ".tsv" else ",")
    return "".join(f"{on_one_line(row['summary'])}\n" for row in rows)


def on_one_line(summary: str) -> str:
    """Returns a summary for an output with one per line. A chat model may write several lines."""
    return " ".join(filter(None, summary.splitlines()))
