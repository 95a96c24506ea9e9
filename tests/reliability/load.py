"""Clients that ask and add as fast as a critic server lets them."""

import concurrent.futures
import contextlib
import time

import numpy as np
import psutil

from tfrl.critic.client import CriticClient
from tfrl.critic.types import Episodes, Feature, Schema

# The sizes of `--config=small_finetune`.
SCHEMA = Schema(
    reward="load",
    state_width=128,
    max_steps=14,
    candidates=12,
    state_features=tuple(Feature(f"s{n}", n > 1) for n in range(7)),
    candidate_features=tuple(Feature(f"c{n}", n > 3) for n in range(8)),
    rewards_known=True,
)


def episodes(generator, count=32, steps=SCHEMA.max_steps, k=SCHEMA.candidates):
    def random(*shape):
        return generator.random((count, steps, *shape), np.float32) / 10

    return Episodes(
        states=random(SCHEMA.state_width),
        actions=np.zeros((count, steps, k), np.int32),
        state_features=random(len(SCHEMA.state_features)),
        candidate_features=random(k, len(SCHEMA.candidate_features)),
        candidate_rewards=random(k),
        lengths=generator.integers(1, steps + 1, count),
        taken=generator.integers(k, size=(count, steps)),
        rewards=random(),
    )


def hammer(address, pid, clients, seconds):
    """Each client's rows (seconds of Estimate and of Add, lag), and the server's MiB over time."""
    end = time.monotonic() + seconds

    def act(seed):
        generator, rows = np.random.default_rng(seed), []
        with contextlib.closing(CriticClient(address, SCHEMA)) as client:
            while time.monotonic() < end or not rows:
                # Queries come in ever new shapes, which must cost neither a trace nor memory.
                query = episodes(generator, *generator.integers(1, [65, 15, 25]))
                added, began = episodes(generator), time.perf_counter()
                assert np.isfinite(client.estimate(query).q).all()
                asked, lag = time.perf_counter(), client.add(added).lag
                rows.append((asked - began, time.perf_counter() - asked, lag))
        return np.array(rows)

    with concurrent.futures.ThreadPoolExecutor(clients) as pool:
        work, memory = [pool.submit(act, seed) for seed in range(clients)], []
        while concurrent.futures.wait(work, seconds / 100).not_done:
            memory.append(psutil.Process(pid).memory_info().rss / 2**20)
    return [client.result() for client in work], np.array(memory)
