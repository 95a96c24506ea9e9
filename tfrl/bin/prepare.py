"""Turn JSON Lines, CSV or the originals' .bin files, gzipped or not, into a dataset folder."""

import dataclasses
from pathlib import Path
from typing import Any

from tfrl.bin.flags import Given, require
from tfrl.run.devices import start_tensorflow
from tfrl.settings import Settings, setting
from tfrl.text.config import PrepareConfig


@dataclasses.dataclass(frozen=True)
class Options(Settings):
    input: str = setting("", "A file, a glob, or a folder; train, valid and test files stay apart.")
    output_dir: str = setting("", "The dataset folder to write.")
    preparation: PrepareConfig = PrepareConfig()


def run(options: Options, given: Given) -> dict[str, Any]:
    require(input=options.input, output_dir=options.output_dir)
    start_tensorflow()
    from tfrl.text.preparation import prepare

    account = prepare(options.input, Path(options.output_dir), options.preparation)
    splits = ", ".join(f"{count:,} {split}" for split, count in account.splits.items())
    print(f"Wrote {options.output_dir}: {splits}; {account.skipped:,} rows skipped.")
    print(f"Vocabulary: {account.vocabulary:,} words.")
    for kind, tokens in (("Article", account.article_tokens), ("Summary", account.abstract_tokens)):
        print(f"{kind} tokens: median {tokens['p50']}, 90% from {tokens['p5']} to {tokens['p95']}.")
    return dataclasses.asdict(account) | {"output_dir": options.output_dir}
