"""Steps and beam search at two sizes, in seconds and in floors. Run nothing else meanwhile.

The text is made up, with Zipf's frequencies, and every example has the full length.
"""

import argparse
import json
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from commands import measured
from floors import SIZES, Size, matrix_rate
from tfrl.files.tables import to_json_lines
from tfrl.training.devices import start_tensorflow
from tfrl.training.metrics import StepTimer

_STEPS = {"SMALL": 150, "PAPER": 6}
_BASELINE_STEPS = {"SMALL": 30, "PAPER": 3}
_QUERIES = 500
_DECODED = {"SMALL": 640, "PAPER": 64}


def made_up_dataset(folder: Path, size: Size) -> Path:
    """Its words' ranks reach beyond the vocabulary, so that some can only be copied."""
    generator, ranks = np.random.default_rng(0), np.arange(1, int(1.5 * size.vocab_size))
    shape = 1000, size.max_enc_steps + size.max_dec_steps
    texts = np.char.mod("w%d", generator.choice(ranks, shape, p=(1 / ranks) / np.sum(1 / ranks)))
    rows = (
        {"article": " ".join(article), "abstract": " ".join(abstract)}
        for article, abstract in zip(*np.split(texts, [size.max_enc_steps], 1), strict=True)
    )
    folder.mkdir()
    (folder / "corpus.jsonl").write_text(to_json_lines(rows))
    measured("prepare", f"--input={folder / 'corpus.jsonl'}", f"--output_dir={folder / 'data'}")
    (folder / "data" / "vocab").write_text("".join(f"w{rank} 1\n" for rank in ranks))
    return folder / "data"


def training_step(**flags: Any) -> float:
    from tfrl.summarizer.resolve import resolve_training
    from tfrl.summarizer.train import train
    from tfrl.training.distribute import SINGLE

    plan = resolve_training(flags, True, SINGLE)
    return train(plan, SINGLE, threading.Event()).seconds_per_step


def opened(folder: Path, examples: int) -> tuple[Any, Any, Any]:
    """A run's settings, its model, and some of its training data."""
    from tfrl.summarizer.data import DataLoader
    from tfrl.summarizer.run import SummarizerRun
    from tfrl.text.config import CorpusOptions
    from tfrl.text.dataset import Dataset
    from tfrl.text.tokenized import TokenizedCorpus

    run = SummarizerRun(folder)
    pairs = Dataset(run.data_path, CorpusOptions()).examples("train")[:examples]
    texts = DataLoader(
        run.tokenizer, TokenizedCorpus.from_examples(pairs), run.config.decoding.lengths
    )
    return run.config, run.load_model(run.choose().checkpoint), texts


def beam_per_article(folder: Path, examples: int) -> float:
    """No summary may stop early."""
    from tfrl.summarizer.data import EVAL_BATCH_SIZE
    from tfrl.summarizer.inference import compile_beam_search, decode_batches

    config, model, texts = opened(folder, examples)
    decoding = config.decoding.overridden({"min_dec_steps": 10**6})
    timer = StepTimer()
    for _ in decode_batches(compile_beam_search(model, decoding), texts):
        timer.lap()
    return timer.median() / min(EVAL_BATCH_SIZE, len(texts))


def query_milliseconds(folder: Path) -> list[float]:
    """Each query follows new episodes, so the server is learning while it answers."""
    from tfrl.critic.client import CriticClient
    from tfrl.critic.local_server import local_server
    from tfrl.summarizer import critic_features
    from tfrl.summarizer.actor_critic import Actor
    from tfrl.summarizer.rewards import load_reward

    config, model, texts = opened(folder, 512)
    reward, times = load_reward(config.objective.reward), []
    assert reward
    with local_server(folder, {}) as address:
        client = CriticClient(address, critic_features.schema(model, config))
        batch = texts.shuffled(config.training)(0)
        episodes = Actor(model, config, reward).sample(batch, (0,)).episodes
        for _ in range(_QUERIES + 10):
            client.add(episodes)
            start = time.perf_counter()
            client.estimate(episodes)
            times.append(1000 * (time.perf_counter() - start))
        client.close()
    return times[10:]


def baseline_step(folder: Path, steps: int) -> float:
    import tensorflow as tf

    from stock import Stock
    from tfrl.summarizer.learner import make_optimizer
    from tfrl.summarizer.objectives import reference_losses
    from tfrl.training.optimize import apply_gradients

    config, model, texts = opened(folder, 512)
    stock, batches = Stock(model), texts.shuffled(config.training)
    optimizer = make_optimizer(config.optimization, stock)

    @tf.function(autograph=False)
    def step(batch: Any) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = stock(batch)
        apply_gradients(
            tape, loss, stock.trainable_variables, optimizer, config.optimization.max_grad_norm
        )
        return loss

    @tf.function(jit_compile=True, autograph=False)
    def our_loss(batch: Any) -> tf.Tensor:
        memory, target = model.encode(batch), batch.target
        losses = reference_losses(model, memory, target, *model.decode(memory, [target]))
        return tf.reduce_mean(losses.likelihood + losses.coverage)

    np.testing.assert_allclose(step(batches(0).tensors), our_loss(batches(0).tensors), rtol=1e-4)
    times = []
    for number in range(steps):
        start = time.perf_counter()
        step(batches(number).tensors).numpy()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def start_and_memory(name: str, folder: Path, flags: dict[str, Any]) -> None:
    """Before this process grows, since a child's peak starts at its parent's."""
    command = "train", "--config=small", *(f"--{k}={v}" for k, v in flags.items()), "--max_iter=5"
    start, whole = time.time(), measured(*command)
    log = folder / "default" / "metrics.jsonl"
    later = sum(json.loads(line)["seconds"] for line in log.read_text().splitlines()[1:])
    parts = measured(*command, "--exp_name=parts", "--accumulate_steps=4")
    print(
        f"{name}: the first step ends {log.stat().st_mtime - later - start:.0f} s after the command"
        f" starts. The peak is {whole['gib']:.2f} GiB, or {parts['gib']:.2f} in four parts.",
        flush=True,
    )


def timings(name: str, folder: Path, flags: dict[str, Any]) -> Iterator[tuple[str, float]]:
    flags, mle = flags | {"max_iter": _STEPS[name]}, folder / "mle"
    yield "MLE step", training_step(**flags, exp_name="mle")
    if name == "SMALL":
        critic = {"ac_training": True, "critic_warmup_batches": 10, "exp_name": "actor_critic"}
        yield "actor-critic step", training_step(**flags, **critic)
    yield "beam of 4, per article", beam_per_article(mle, _DECODED[name])
    yield "MLE step from stock Keras layers", baseline_step(mle, _BASELINE_STEPS[name])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        flags = {}
        for name in options.sizes:
            folder, size = Path(scratch, name), SIZES[name]
            places = {"data_path": str(made_up_dataset(folder, size)), "log_root": str(folder)}
            flags[name] = size.flags | places
            start_and_memory(name, folder, flags[name])
        start_tensorflow()
        rows, rate = [], matrix_rate()
        for name in options.sizes:
            for work, seconds in timings(name, Path(scratch, name), flags[name]):
                rows.append((f"{name}, {work}", seconds, SIZES[name].gflop))
                rate = max(rate, matrix_rate())  # It wanders, and the highest is the strictest.
        print(f"\n| At {rate:.0f} GFLOP/s | Seconds | Floors |\n|---|---|---|")
        for work, seconds, gflop in rows:
            print(f"| {work} | {seconds:.3g} | {seconds * rate / gflop:.2f} |")
        if "SMALL" in flags:
            times = query_milliseconds(Path(scratch, "SMALL", "actor_critic"))
            median, worst = np.percentile(times, [50, 99])
            print(f"\nA query: {median:.1f} ms at the median, {worst:.1f} at the 99th percentile.")


if __name__ == "__main__":
    main()
