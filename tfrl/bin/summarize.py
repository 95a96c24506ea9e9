"""Summarize articles, and print a summary per line in their order, as soon as each batch is done.

A corpus file, of any format that `prepare` reads, has an article per row. Any other file, or
standard input, is one article. A folder stands for all its files. With --output, the same command
resumes after Ctrl-C or a kill. With --num_outputs, each article gets that many lines or rows."""

import contextlib
import logging
from pathlib import Path
from typing import Any

from tfrl.errors import InputError
from tfrl.files.guards import check_output
from tfrl.files.reading import FileOptions
from tfrl.files.tables import JSON_LINES, TABLES
from tfrl.files.writing import ResumableOutput, is_unfinished
from tfrl.flags import Given
from tfrl.settings import Settings, setting
from tfrl.summarizer.config import (
    DecodingConfig,
    OutputConfig,
    by_chunks_setting,
    prompt_setting,
    reward_weights_setting,
)
from tfrl.summarizer.jobs import ModelChoice
from tfrl.text.config import CorpusOptions
from tfrl.text.examples import Example, is_blank
from tfrl.text.sources import article_files, file_source, read_articles
from tfrl.training.devices import gpu_setting, memory_advice, start_tensorflow

_log = logging.getLogger(__name__)

EXAMPLE = """tfrl summarize --model=runs/mine --output=summaries.csv articles.csv
tfrl summarize --model=hf://facebook/bart-large-cnn article.txt"""
ARGUMENTS = "[FILE or FOLDER ...]"
COMMON_FLAGS = """
    model decode_from output lines article_field encoding prompt max_enc_steps max_dec_steps
    min_dec_steps beam_size length_penalty temperature top_p num_outputs reward_function by_chunks
    gpu_num json
"""
FROM_RUN = tuple(DecodingConfig().flat())
_OUTPUT_EXTENSIONS = (*JSON_LINES, *TABLES, ".txt")


class Options(Settings):
    choice: ModelChoice = ModelChoice()
    output: str = setting(
        "", "A .jsonl or .csv file for the ids and summaries, or a .txt file for the summaries."
    )
    lines: bool = setting(False, "Read each line of a plain text file as one article.")
    article_field: str = setting("", "The articles' column, if tfrl does not recognize its name.")
    files: FileOptions = FileOptions()
    prompt: str = prompt_setting()
    decoding: DecodingConfig = DecodingConfig()
    by_chunks: bool = by_chunks_setting()
    outputs: OutputConfig = OutputConfig()
    reward_function: str = setting(
        "", "Score and rank summaries by your own package.module:function.", repeats=True
    )
    reward_weights: str = reward_weights_setting()
    gpu_num: int = gpu_setting()


@memory_advice("Lower --beam_size, --max_enc_steps or --max_dec_steps.")
def run(options: Options, given: Given) -> dict[str, Any]:
    path = Path(options.output) if options.output else None
    files = _input_files(given.arguments, path)
    if path:
        if path.suffix.lower() not in _OUTPUT_EXTENSIONS:
            raise InputError(f"--output must end in one of {', '.join(_OUTPUT_EXTENSIONS)}.")
        check_output(path, files)
    start_tensorflow(options.gpu_num)
    from tfrl.summarizer import inference, output_files
    from tfrl.summarizer.loading import load_model, reward_config
    from tfrl.summarizer.rewards import Reward

    reward = None
    if options.reward_function:
        reward = Reward(reward_config(options.choice.name, given.values))
    if path:
        output_files.check_model_output(path, options.choice.name)
    output = ResumableOutput(path) if path else None
    with output.locked() if output else contextlib.nullcontext():
        model = load_model(options.choice.name, given.values, options.choice.prefers_best)
        examples = _read_examples(files, options, given)
        pretokenized = all(file_source(file).is_tokenized for file in files)
        summarizer = inference.Summarizer(
            model, options.outputs, reward, by_chunks=options.by_chunks
        )
        if output:
            results = output_files.write_summaries(summarizer, examples, pretokenized, output)
        else:
            results = []
            for batch in summarizer.summarize(examples, pretokenized):
                lines = [output_files.on_one_line(x.summary) for one in batch for x in one.outputs]
                print("\n".join(lines), flush=True)
                results += batch

    truncated = inference.count_truncated(results)
    if notice := inference.truncation_notice(truncated, len(results), model.decoding.lengths):
        is_covered = options.by_chunks or not truncated["truncated_articles"]
        _log.warning("%s%s", notice, "" if is_covered else " --by_chunks covers whole articles.")
    summaries = [result.summary for result in results]
    inference.warn_if_alike(examples, summaries)
    printed: dict[str, Any] = {"summaries": summaries, **truncated}
    printed["scores"] = [result.score for result in results]
    if any(result.listed for result in results):
        printed["outputs"] = [[x._asdict() for x in result.outputs] for result in results]
    return printed


def _input_files(names: list[str], output: Path | None) -> list[Path]:
    """Returns the files that the arguments name, or "-" for standard input.

    An unfinished output in one of the folders is left out, so that the job can resume.
    """
    unfinished = output.resolve() if output and is_unfinished(output) else None
    return [
        file
        for named in map(Path, names or ["-"])
        for file in article_files(named)
        if file == named or file.resolve() != unfinished
    ]


def _read_examples(files: list[Path], options: Options, given: Given) -> list[Example]:
    reading, lines = CorpusOptions(options.files, options.article_field), given.values.get("lines")
    has_reward = bool(options.reward_function)
    examples = [x for file in files for x in read_articles(file, reading, lines, has_reward)]
    if all(is_blank(example.article) for example in examples):
        raise InputError(f"{', '.join(given.arguments) or 'Standard input'}: no text to summarize.")
    return examples
