"""Requests share batches, take turns, and fail alone."""

import concurrent.futures
import threading

import pytest

from tests.support import wait_until
from tfrl.serving.batching import Batcher


class Held:
    """A batcher whose first batch does not end until `release`, so that requests pile up."""

    def __init__(self, size):
        self.batches, self._started, self._go = [], threading.Event(), threading.Event()
        self._threads = concurrent.futures.ThreadPoolExecutor(8)
        self.batcher = Batcher(self._run, size)
        self._threads.submit(self.batcher, "first", [0], threading.Event())
        self._started.wait()

    def _run(self, options, items):
        if options == "first":
            self._started.set()
            self._go.wait()
        else:
            self.batches.append(items)
        if -1 in items:
            raise ZeroDivisionError
        return [f"{options}{item}" for item in items]

    def send(self, options, items, abandoned=None):
        before = len(self.batcher._requests)
        reply = self._threads.submit(self.batcher, options, items, abandoned or threading.Event())
        wait_until(lambda: len(self.batcher._requests) > before)
        return reply

    def release(self):
        self._go.set()
        self._threads.shutdown()


def test_requests_take_turns_and_only_equal_options_share_a_batch():
    held = Held(size=4)
    replies = [held.send("a", [1, 2, 3, 4, 5, 6]), held.send("b", [7]), held.send("a", [8])]
    held.release()
    assert held.batches == [[1, 8, 2, 3], [7], [4, 5, 6]]
    assert [x.result() for x in replies] == [[f"a{n}" for n in range(1, 7)], ["b7"], ["a8"]]


def test_an_item_that_fails_takes_no_other_request_with_it():
    held = Held(size=4)
    bad, good = held.send("a", [-1]), held.send("a", [2])
    held.release()
    assert isinstance(bad.exception(), ZeroDivisionError)
    assert good.result() == ["a2"]


def test_an_abandoned_request_is_not_run():
    held, abandoned = Held(size=4), threading.Event()
    left, stays = held.send("a", [1, 2], abandoned), held.send("b", [3])
    abandoned.set()
    held.release()
    assert (held.batches, stays.result()) == ([[3]], ["b3"])
    with pytest.raises(concurrent.futures.CancelledError):
        left.result()
