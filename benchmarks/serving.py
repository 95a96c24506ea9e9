"""`tfrl serve` under load: its replies, latency, throughput and memory. Run nothing else meanwhile.

Each client sends one article at a time. Every reply is compared with that of `tfrl summarize`,
whose speed in batches is the baseline.
"""

import argparse
import concurrent.futures
import contextlib
import http.client
import itertools
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import grpc
import numpy as np

from tfrl.protos.serving.v1 import serving_pb2 as pb
from tfrl.protos.serving.v1.serving_pb2_grpc import ModelStub
from tfrl.text.config import CorpusOptions
from tfrl.text.examples import Example
from tfrl.text.sources import read_articles
from tfrl.training.devices import start_tensorflow

Client = Callable[[str], str]


def in_batches(model: str, examples: list[Example]) -> tuple[list[str], float]:
    """Returns what `tfrl summarize` writes, and its articles a second once it has compiled."""
    start_tensorflow()
    from tfrl.summarizer.inference import Summarizer
    from tfrl.summarizer.loading import load_model

    summarizer = Summarizer(load_model(model, {}))
    next(summarizer.summarize(examples))
    start = time.monotonic()
    summaries = [result.summary for batch in summarizer.summarize(examples) for result in batch]
    return summaries, len(examples) / (time.monotonic() - start)


def grpc_client(port: int) -> Client:
    stub = ModelStub(grpc.insecure_channel(f"127.0.0.1:{port}"))
    return lambda article: str(stub.Summarize(pb.SummarizeRequest(articles=[article])).summaries[0])


def http_client(port: int) -> Client:
    connection = http.client.HTTPConnection("127.0.0.1", port)

    def summarize(article: str) -> str:
        connection.request("POST", "/v1/summarize", json.dumps({"articles": [article]}).encode())
        return str(json.load(connection.getresponse())["summaries"][0])

    return summarize


def metric(port: int, name: str) -> float:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/metrics")
        lines = connection.getresponse().read().decode().splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith(f"{name} "))


def load(
    clients: list[Client], pairs: list[tuple[str, str]], seconds: float, http_port: int, rate: float
) -> str:
    """Runs the clients for so long, and describes what they saw."""
    numbers, start = itertools.count(), time.monotonic()
    earlier_batches = metric(http_port, "tfrl_batches_total")

    def keep_asking(client: Client) -> list[tuple[float, bool]]:
        calls = []
        while (sent := time.monotonic()) < start + seconds:
            article, expected = pairs[next(numbers) % len(pairs)]
            is_right = client(article) == expected
            calls.append((time.monotonic() - sent, is_right))
        return calls

    with concurrent.futures.ThreadPoolExecutor(len(clients)) as threads:
        futures, mebibytes = [threads.submit(keep_asking, client) for client in clients], []
        for _ in range(5):
            time.sleep(seconds / 5)
            mebibytes.append(f"{metric(http_port, 'process_resident_memory_bytes') / 2**20:,.0f}")
    latencies, are_right = zip(*(call for x in futures for call in x.result()), strict=True)
    speed = len(latencies) / (time.monotonic() - start)
    median, slow = 1000 * np.percentile(latencies, [50, 99])
    batch = len(latencies) / (metric(http_port, "tfrl_batches_total") - earlier_batches)
    return (
        f"{len(latencies):,} replies, {are_right.count(False)} different, {batch:.1f} to a batch;"
        f" {speed:.1f} a second ({speed / rate:.0%} of batches); median {median:.0f} ms, 99th"
        f" percentile {slow:.0f} ms; memory at each fifth {', '.join(mebibytes)} MiB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="A run, or hf://OWNER/NAME.")
    parser.add_argument("--articles", type=Path, required=True, help="A corpus file.")
    parser.add_argument("--count", type=int, default=1024, help="How many of its articles to use.")
    parser.add_argument("--seconds", type=float, default=300, help="Of the sixteen clients' test.")
    options = parser.parse_args()
    examples = read_articles(options.articles, CorpusOptions(), None)[: options.count]
    summaries, rate = in_batches(options.model, examples)
    print(f"In batches: {rate:.1f} articles a second", flush=True)
    pairs = [(x.article, summary) for x, summary in zip(examples, summaries, strict=True)]

    flags = f"--model={options.model}", "--port=0", "--http_port=0"
    command, start, log = [sys.executable, "-m", "tfrl", "serve", *flags], time.monotonic(), ""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        try:
            while "Ready for" not in log:
                log += server.stderr.readline() or sys.exit(log)
            print(f"Ready after {time.monotonic() - start:.0f} s", flush=True)
            port, http_port = map(
                int, re.findall(r"127\.0\.0\.1:(\d+)", log.split("Listening")[1])[:2]
            )
            tests = {
                "One gRPC client": ([grpc_client(port)], options.seconds / 30),
                "One HTTP client": ([http_client(http_port)], options.seconds / 30),
                "Sixteen clients, half of each kind": (
                    [x for _ in range(8) for x in (grpc_client(port), http_client(http_port))],
                    options.seconds,
                ),
            }
            for label, (clients, seconds) in tests.items():
                print(f"{label}: {load(clients, pairs, seconds, http_port, rate)}", flush=True)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
