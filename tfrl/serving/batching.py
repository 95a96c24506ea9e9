"""Gathers the items of concurrent requests into batches, which one thread then runs."""

import collections
import concurrent.futures
import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

Options = TypeVar("Options")
Item = TypeVar("Item")
Result = TypeVar("Result")

# Clients that have just had their replies soon send their next requests. So a batch waits up to
# this long for each of them, and those that came while the last batch ran do not run alone.
_GATHERING_SECONDS = 0.015


@dataclasses.dataclass(eq=False)
class _Request:
    options: Any
    waiting: collections.deque[tuple[Any, concurrent.futures.Future[Any]]]
    abandoned: threading.Event


class Batcher(Generic[Options, Item, Result]):
    """Calls `run(options, items)` with up to `size` items whose requests have equal options.

    Requests take turns, an item at a time, so that a large one does not hold up the small ones.

    Attributes:
        batches: How many batches have run.
        items: How many items they held.
    """

    def __init__(self, run: Callable[[Options, list[Item]], Sequence[Result]], size: int) -> None:
        self._run, self._size = run, size
        self._requests: list[_Request] = []  # The next to be served is first.
        self._clients = 0  # The most requests that were under way at once during the last batch.
        self._under_way = 0
        self._arrived = threading.Condition()
        self.batches = self.items = 0
        threading.Thread(target=self._work, name="batches", daemon=True).start()

    def __call__(
        self, options: Options, items: Sequence[Item], abandoned: threading.Event
    ) -> list[Result]:
        """Returns each item's result. Once `abandoned` is set, it may raise `CancelledError`."""
        futures = [concurrent.futures.Future[Result]() for _ in items]
        with self._arrived:
            waiting = collections.deque(zip(items, futures, strict=True))
            self._requests.append(_Request(options, waiting, abandoned))
            self._under_way += 1
            self._clients = max(self._clients, self._under_way)
            self._arrived.notify()
        try:
            return [future.result() for future in futures]
        finally:
            with self._arrived:
                self._under_way -= 1

    def _waiting(self) -> int:
        return sum(len(request.waiting) for request in self._requests)

    def _work(self) -> None:
        while True:
            options, batch = self._next_batch()
            if batch:
                self._complete(options, batch)

    def _next_batch(self) -> tuple[Options, list[tuple[Item, concurrent.futures.Future[Result]]]]:
        with self._arrived:
            self._arrived.wait_for(lambda: self._requests)
            while len(self._requests) < self._clients and self._waiting() < self._size:
                if not self._arrived.wait(_GATHERING_SECONDS):
                    break
            self._clients = self._under_way
            for request in self._requests:
                while request.abandoned.is_set() and request.waiting:
                    request.waiting.pop()[1].cancel()
            options, batch = self._requests[0].options, list[Any]()
            turns = collections.deque(x for x in self._requests if x.options == options)
            while turns and len(batch) < self._size:
                if (request := turns.popleft()).waiting:
                    batch.append(request.waiting.popleft())
                    turns.append(request)
            others = [request for request in self._requests if request.options != options]
            self._requests = [request for request in (*others, *turns) if request.waiting]
            return options, batch

    def _complete(
        self, options: Options, batch: list[tuple[Item, concurrent.futures.Future[Result]]]
    ) -> None:
        try:
            results = self._run(options, [item for item, _ in batch])
        except Exception as error:
            if len(batch) == 1:
                batch[0][1].set_exception(error)
                return
            for one in batch:  # Only the item that is at fault should fail.
                self._complete(options, [one])
            return
        self.batches, self.items = self.batches + 1, self.items + len(batch)
        for (_, future), result in zip(batch, results, strict=True):
            future.set_result(result)
