"""Turn a corpus into a dataset folder, and describe it.

It reads CSV, TSV, Excel, JSON, JSON Lines, Parquet, TFRecord, the originals' .bin and .story files,
and pairs of files like train.src and train.tgt, gzipped or not. The lengths and --vocab_size change
only the description: the dataset keeps everything."""

import dataclasses
from pathlib import Path
from typing import Any

from tfrl.flags import Given, require
from tfrl.settings import Settings, setting
from tfrl.summarizer.config import Architecture, Lengths
from tfrl.text.config import PrepareConfig
from tfrl.training.devices import start_tensorflow


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    input: str = setting("", "A file, a glob, or a folder; train, valid and test files stay apart.")
    output_dir: str = setting("", "The dataset folder to write.")
    preparation: PrepareConfig = PrepareConfig()
    lengths: Lengths = Lengths()
    vocab_size: int = setting(
        Architecture().vocab_size, "Words that a model would have; 0 takes all.", at_least=0
    )


def run(options: Options, given: Given) -> dict[str, Any]:
    require(input=options.input, output_dir=options.output_dir)
    start_tensorflow()
    from tfrl.files.reading import format_paths
    from tfrl.text.dataset import Limits, prepare
    from tfrl.text.sources import describe_skipped

    lengths = options.lengths
    limits = Limits(lengths.max_enc_steps, lengths.max_dec_steps, options.vocab_size)
    account = prepare(options.input, Path(options.output_dir), options.preparation, limits)
    causes = f" ({describe_skipped(account.skipped_by_cause)})" * bool(account.skipped)
    splits = ", ".join(f"{count:,} {split}" for split, count in account.splits.items())
    print(f"Read {account.examples + account.skipped:,} rows; skipped {account.skipped:,}{causes}.")
    for split, files in account.files.items():
        if files:
            print(f"  {split}: {format_paths(list(map(Path, files)))}")
        elif account.splits[split]:
            print(f"  {split}: held out of the training files")
    print(f"Wrote {options.output_dir}: {splits}.")
    for kind, tokens, cut, flag in (
        ("Article", account.article_tokens, account.articles_cut, "max_enc_steps"),
        ("Summary", account.abstract_tokens, account.abstracts_cut, "max_dec_steps"),
    ):
        print(
            f"{kind} tokens: median {tokens['p50']}, 90% from {tokens['p5']} to {tokens['p95']}."
            f" --{flag}={getattr(lengths, flag)} cuts {cut:.0%} of them short."
        )
    print(
        f"Vocabulary: {account.vocabulary:,} words. With --vocab_size={options.vocab_size},"
        f" {account.oov_rate:.1%} of tokens are out of it, and can only be copied."
    )
    print(f"Lead ({account.lead['rule']}) scores ROUGE-L {account.lead['rougeL']:.1f}.")
    return dataclasses.asdict(account) | {"output_dir": options.output_dir}
