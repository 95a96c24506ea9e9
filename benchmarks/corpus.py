"""Measures `prepare`, the start of `train` and padding, on a corpus and on ten copies of it."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from commands import measured
from floors import SIZES, Size
from tfrl.files.tables import read_json_lines, to_json_lines
from tfrl.training.devices import start_tensorflow

_BATCHES = 1000


def padding(data: Path, size: Size, buckets: int) -> dict[str, float]:
    """Returns padding's share of each kind of work, and of all of a step's matrix work."""
    from tfrl.nn.ops import chunk_size
    from tfrl.summarizer.data import sorting_lengths
    from tfrl.text.batching import BucketSampler
    from tfrl.text.tokenized import TokenizedCorpus

    tokens = TokenizedCorpus.read(data / "tokens")
    batch, longest = size.batch_size, size.max_dec_steps
    articles = tokens.article_lengths.clip(1, size.max_enc_steps)
    summaries = np.minimum(tokens.abstract_lengths + 1, longest)
    sampler = BucketSampler(articles, sorting_lengths(tokens, longest), batch, buckets, 0)
    chunk = chunk_size(batch * longest)
    needed, done = np.zeros((2, len(size.weights)))
    for rows, width in map(sampler.__getitem__, range(_BATCHES)):
        source, target = articles[rows], summaries[rows]
        words, steps = target.sum(), batch * target.max()
        needed += source.sum(), words, words, source @ target, words
        done += batch * width, steps, batch * longest, steps * width, -(-words // chunk) * chunk
    shares = dict(zip(size.weights._fields, (1 - needed / done).tolist(), strict=True))
    return shares | {"all": 1 - float(needed @ size.weights / (done @ size.weights))}


def prepare_and_start(label: str, corpus: str, data: Path) -> None:
    """Prints the time and memory of `prepare`, and of the first 20 steps of `train`."""
    stats = measured("prepare", f"--input={corpus}", f"--output_dir={data}")
    start = measured(
        "train", f"--data_path={data}", f"--log_root={data}_runs", "--config=small", "--max_iter=20"
    )
    print(
        f"{label}: {stats['examples']:,} examples. `prepare` takes {stats['seconds']:.0f} s"
        f" ({stats['examples'] / stats['seconds']:,.0f} a second) and {stats['gib']:.2f} GiB."
        f" 20 steps of `train` take {start['seconds']:.0f} s and {start['gib']:.2f} GiB.",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--input", required=True, help="Anything that `tfrl prepare` reads.")
    parser.add_argument("--size", choices=SIZES, default="PAPER", help="For the padding.")
    parser.add_argument("--length_buckets", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data, copies = Path(scratch, "data"), Path(scratch, "copies")
        prepare_and_start("As it is", options.input, data)
        copies.mkdir()
        for split in ("train", "valid", "test"):
            (copies / f"{split}.jsonl").write_text(
                10 * to_json_lines(read_json_lines(data / f"{split}.jsonl"))
            )
        prepare_and_start("Ten copies", str(copies), Path(scratch, "tenfold"))
        start_tensorflow()
        shares = padding(data, SIZES[options.size], options.length_buckets)
        print("Padding:", ", ".join(f"{kind} {share:.1%}" for kind, share in shares.items()))


if __name__ == "__main__":
    main()
