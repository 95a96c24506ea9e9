"""Clients that ask and add as fast as a critic server lets them."""

import concurrent.futures
import contextlib
import time

import numpy as np
import psutil

from benchmarks.critic_journal import SCHEMA
from tfrl.critic.client import CriticClient
from tfrl.critic.types import Episodes


def episodes(rng, count=32, steps=SCHEMA.max_steps, k=SCHEMA.candidates):
    def random(*shape):
        return rng.random((count, steps, *shape), np.float32) / 10

    return Episodes(
        states=random(SCHEMA.state_width),
        actions=np.zeros((count, steps, k), np.int32),
        state_features=random(len(SCHEMA.state_features)),
        candidate_features=random(k, len(SCHEMA.candidate_features)),
        candidate_rewards=random(k),
        lengths=rng.integers(1, steps + 1, count),
        taken=rng.integers(k, size=(count, steps)),
        rewards=random(),
    )


def run_clients(address, pid, clients, seconds):
    """Loads the server for `seconds`, and returns each client's timings and the server's MiB.

    A row of timings has the seconds of one Estimate and one AddEpisodes, and the lag after them.
    """
    end = time.monotonic() + seconds

    def act(seed):
        rng, rows = np.random.default_rng(seed), []
        with contextlib.closing(CriticClient(address, SCHEMA)) as client:
            while time.monotonic() < end or not rows:
                # Queries come in ever new shapes, which must cost neither a trace nor memory.
                query = episodes(rng, *rng.integers(1, [65, 15, 25]))
                added, start = episodes(rng), time.perf_counter()
                assert np.isfinite(client.estimate(query).q).all()
                estimated, lag = time.perf_counter(), client.add(added).lag
                rows.append((estimated - start, time.perf_counter() - estimated, lag))
        return np.array(rows)

    with concurrent.futures.ThreadPoolExecutor(clients) as pool:
        futures, memory = [pool.submit(act, seed) for seed in range(clients)], []
        while concurrent.futures.wait(futures, seconds / 100).not_done:
            memory.append(psutil.Process(pid).memory_info().rss / 2**20)
    return [client.result() for client in futures], np.array(memory)
