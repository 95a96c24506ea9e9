"""What the critic's journal costs: the same server with and without it, in alternating rounds.

One client that waits for the learner between inserts shows the latency that a trainer sees. Eight
clients that never wait show the throughput, with the checkpoints that bound the journal's size.
"""

import argparse
import concurrent.futures
import contextlib
import multiprocessing
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from tfrl.critic.client import CriticClient
from tfrl.critic.local_server import address_file, critic_folder
from tfrl.critic.types import Episodes, Feature, Schema, layout
from tfrl.training.devices import start_tensorflow

_BATCH, _CLIENTS, _TIMED_INSERTS = 32, 8, 100
SCHEMA = Schema(  # The sizes of `--config=small_finetune`. The load tests use them too.
    reward="benchmark",
    state_width=128,
    max_steps=14,
    candidates=12,
    state_features=tuple(Feature(f"s{n}", n > 1) for n in range(7)),
    candidate_features=tuple(Feature(f"c{n}", n > 3) for n in range(8)),
    rewards_known=True,
)


def random_episodes() -> Episodes:
    rng = np.random.default_rng(0)
    fields = layout(SCHEMA, _BATCH, SCHEMA.max_steps, SCHEMA.candidates)
    arrays: dict[str, Any] = {
        name: (rng.random(x.shape) / 10).astype(x.dtype) for name, x in fields.items()
    }
    arrays["log_probabilities"] -= 1
    arrays["ends"][:] = False
    arrays["lengths"] += SCHEMA.max_steps
    return Episodes(**arrays)


def serve_until_killed(run: Path, has_journal: bool) -> None:
    start_tensorflow(threads=1, graphs=2)
    from tfrl.critic.config import CriticConfig, ServerConfig
    from tfrl_server.serving import open_server
    from tfrl_server.storage import Storage

    without = mock.patch.object(Storage, "append", lambda *_: None)
    config = ServerConfig.from_flat({"port": 0})
    with contextlib.nullcontext() if has_journal else without, open_server(run, config) as opened:
        opened.serve(CriticConfig(), threading.Event())


@contextlib.contextmanager
def server(run: Path, has_journal: bool) -> Iterator[str]:
    """Starts a server process and gives its address. It ends by SIGKILL."""
    address_file(run).unlink(missing_ok=True)
    process = multiprocessing.get_context("spawn").Process(
        target=serve_until_killed, args=(run, has_journal)
    )
    process.start()
    try:
        while not address_file(run).exists():
            if not process.is_alive():
                raise SystemExit("The server did not start.")
            time.sleep(0.02)
        yield address_file(run).read_text().strip()
    finally:
        process.kill()
        process.join()


def insert_milliseconds(client: CriticClient) -> list[float]:
    """Times inserts that each find the learner idle, as a trainer's do."""
    episodes, times = random_episodes(), []
    for _ in range(_TIMED_INSERTS + 1):
        start = time.perf_counter()
        client.add(episodes)
        times.append(1000 * (time.perf_counter() - start))
        while client.status().lag:
            time.sleep(0.005)
    return times[1:]  # The first builds the networks.


def saturate(address: str, seconds: float) -> int:
    """Queries and inserts without a pause, and returns the number of acknowledged episodes."""
    episodes, end, count = random_episodes(), time.monotonic() + seconds, 0
    with contextlib.closing(CriticClient(address, SCHEMA)) as client:
        while time.monotonic() < end:
            client.estimate(episodes)
            client.add(episodes)
            count += _BATCH
    return count


def measure(run: Path, has_journal: bool, seconds: float) -> dict[str, float]:
    """Runs one round in the folder `run`, and returns its results by their labels in the table."""
    with server(run, has_journal) as address:
        with contextlib.closing(CriticClient(address, SCHEMA)) as client:
            times = insert_milliseconds(client)
        start = time.perf_counter()
        with concurrent.futures.ThreadPoolExecutor(_CLIENTS) as pool:
            count = sum(pool.map(saturate, [address] * _CLIENTS, [seconds] * _CLIENTS))
        rate = count / (time.perf_counter() - start)
    size = sum(path.stat().st_size for path in critic_folder(run).glob("journal/*"))
    start = time.perf_counter()
    with (
        server(run, has_journal) as address,
        contextlib.closing(CriticClient(address, SCHEMA)) as client,
    ):
        kept, restart = client.status().episodes, time.perf_counter() - start
    return {
        "One client's insert, median (ms)": statistics.median(times),
        "One client's insert, 95th percentile (ms)": float(np.percentile(times, 95)),
        "Eight clients' episodes per second": rate,
        "Journal on disk (MiB)": size / 2**20,
        "Restart after SIGKILL (s)": restart,
        "Acknowledged episodes lost": count + _BATCH * (_TIMED_INSERTS + 1) - kept,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="Of full load in each round.")
    parser.add_argument("--rounds", type=int, default=3, help="The table gives their medians.")
    parser.add_argument("--folder", help="On the disk to measure; by default the temporary one.")
    options = parser.parse_args()
    rounds: dict[bool, list[dict[str, float]]] = {False: [], True: []}
    for has_journal in [False, True] * options.rounds:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            rounds[has_journal].append(measure(Path(folder), has_journal, options.seconds))
    print("| Measure | Without the journal | With it |\n|---|---|---|")
    for name in rounds[True][0]:
        medians = (statistics.median(row[name] for row in rows) for rows in rounds.values())
        print(f"| {name} | {' | '.join(f'{x:,.1f}'.removesuffix('.0') for x in medians)} |")


if __name__ == "__main__":
    main()
