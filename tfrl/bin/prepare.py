"""Turn a corpus into a dataset folder, and describe it.

It reads CSV, TSV, Excel, JSON, JSON Lines, Parquet, TFRecord, the originals' .bin and .story files,
and pairs of files like train.src and train.tgt, gzipped or not. --max_enc_steps, --max_dec_steps
and --vocab_size affect only the printed statistics. The dataset always keeps the full texts."""

import dataclasses
from pathlib import Path
from typing import Any

from tfrl.files.reading import format_paths
from tfrl.flags import Given, require
from tfrl.settings import Settings, setting
from tfrl.summarizer.config import Architecture, Lengths
from tfrl.text.config import PrepareConfig
from tfrl.text.examples import describe_skipped
from tfrl.text.sources import MAX_LISTED
from tfrl.training.devices import start_tensorflow


class Options(Settings):
    """The flags of `tfrl prepare`."""

    input: str = setting("", "The corpus: a file, a folder or a glob. Its named splits are kept.")
    output_dir: str = setting("", "The dataset folder to write.")
    preparation: PrepareConfig = PrepareConfig()
    lengths: Lengths = Lengths()
    vocab_size: int = setting(
        Architecture().vocab_size, "A model's vocabulary size; 0 keeps all words.", at_least=0
    )


def run(options: Options, given: Given) -> dict[str, Any]:
    """Prepares the dataset, prints its description, and returns that for --json."""
    require(input=options.input, output_dir=options.output_dir)
    start_tensorflow()
    from tfrl.text.preparation import ModelLimits, prepare

    lengths = options.lengths
    limits = ModelLimits(lengths.max_enc_steps, lengths.max_dec_steps, options.vocab_size)
    stats = prepare(options.input, Path(options.output_dir), options.preparation, limits)
    causes = f" ({describe_skipped(stats.skipped_by_cause)})" if stats.skipped else ""
    splits = ", ".join(f"{count:,} {split}" for split, count in stats.splits.items())
    print(f"Read {stats.examples + stats.skipped:,} rows; skipped {stats.skipped:,}{causes}.")
    for split, files in stats.files.items():
        if files:
            print(f"  {split}: {format_paths(list(map(Path, files)), MAX_LISTED)}")
        elif stats.splits[split]:
            print(f"  {split}: held out of the training files")
    print(f"Wrote {options.output_dir}: {splits}.")
    if stats.other_columns:
        print(f"Other columns, kept for your rewards: {', '.join(map(repr, stats.other_columns))}.")
    texts = [("Article", stats.article_tokens, stats.articles_cut, "max_enc_steps")]
    if stats.abstract_tokens["p50"]:
        texts.append(("Summary", stats.abstract_tokens, stats.abstracts_cut, "max_dec_steps"))
    else:
        print("The rows have no reference summaries, so only RL with your own reward can use them.")
    for kind, tokens, truncated, flag in texts:
        print(
            f"{kind} length: the median is {tokens['p50']} tokens, and 90% have {tokens['p5']} to"
            f" {tokens['p95']}. --{flag}={getattr(lengths, flag)} would truncate {truncated:.0%}."
        )
    print(
        f"Vocabulary: {stats.vocabulary:,} words. With --vocab_size={options.vocab_size},"
        f" {stats.oov_rate:.1%} of tokens would be unknown, and could only be copied."
    )
    if stats.lead:
        print(f"Lead ({stats.lead['rule']}) scores ROUGE-L {stats.lead['rougeL']:.1f}.")
    return dataclasses.asdict(stats) | {"output_dir": options.output_dir}
