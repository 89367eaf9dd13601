"""Prefetching on background threads: `prefetch` and `ordered_map`, built on `ProducerThread` and `ClosableQueue`.

An error reaches the consumer after the items that came before it, and closing a generator ends its threads.
"""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any, Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Cancelled(RuntimeError):
    """Raised in a reader whose pass was abandoned. Unlike StopIteration, it cannot be taken for the end of the data."""

    def __init__(self) -> None:
        super().__init__("the pass was reset or abandoned while this was reading it")


class ClosableQueue(Generic[T]):
    """A blocking queue that can be closed, optionally with an error. A `capacity` of 0 means unbounded.

    A producer that has found the queue full sleeps until there is space for `refill` items.
    """

    def __init__(self, capacity: int = 0, refill: int = 1) -> None:
        self.capacity, self._refill = capacity, refill
        self.closed = self.killed = False
        self._items: deque[T] = deque()
        self._changed = threading.Condition()
        self._error: BaseException | None = None

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        return self.get()

    def wait_for_space(self) -> bool:
        """Block while the queue is full. Return False if it is closed."""
        if 0 < self.capacity <= len(self._items):
            with self._changed:
                while self.capacity - len(self._items) < self._refill and not self.closed:
                    self._wait()
        return not self.closed

    def put(self, item: T) -> bool:
        with self._changed:
            if not self.wait_for_space():
                return False
            self._items.append(item)
            self._changed.notify_all()
        return True

    def get(self, timeout: float | None = None) -> T:
        """Take the next item, or raise QueueTimeout. A closed and empty queue raises its error or StopIteration."""
        with self._changed:
            while not self._items:
                if self.closed:
                    raise Cancelled() if self.killed else self._error or StopIteration
                if not self._wait(timeout) and not self._items:
                    raise QueueTimeout
            item = self._items.popleft()
            if self.capacity - len(self._items) >= self._refill:
                self._changed.notify_all()
            return item

    def close(self, error: BaseException | None = None) -> None:
        """Refuse new items. The queued items are still delivered, and then `error` is raised."""
        with self._changed:
            if not self.closed:
                self.closed, self._error = True, error
                self._changed.notify_all()

    def kill(self) -> None:
        """Close the queue and drop its items. Consumers get `Cancelled`."""
        with self._changed:
            self.closed = self.killed = True
            self._items.clear()
            self._changed.notify_all()

    def _wait(self, timeout: float | None = None) -> bool:
        if isinstance(thread := threading.current_thread(), ProducerThread):
            thread.waits_for = self._changed
        check_cancelled()
        return self._changed.wait(timeout)


class QueueTimeout(Exception):
    """No item arrived within the timeout of `ClosableQueue.get`."""


class ProducerThread(threading.Thread):
    """A thread that starts at once and moves the items of `produce()` into `queue`, each only when there is space."""

    def __init__(self, produce: Callable[[], Iterable[Any]], queue: ClosableQueue[Any]) -> None:
        super().__init__(name="slotrec-read", daemon=True)
        self._produce, self.queue = produce, queue
        self.cancelled = False
        self.waits_for: threading.Condition | None = None
        self.start()

    def run(self) -> None:
        try:
            with closing_iter(self._produce()) as items:
                for item in items:
                    if not (self.queue.put(item) and self.queue.wait_for_space()):
                        break
        except BaseException as error:
            self.queue.close(error)
        finally:
            del self._produce
        self.queue.close()

    def cancel(self) -> None:
        """Kill the thread's queue, and wake the thread if it is blocked on any other ClosableQueue."""
        self.cancelled = True
        self.queue.kill()
        if changed := self.waits_for:
            with changed:
                changed.notify_all()


def stop_producers(producers: Iterable[ProducerThread], join_timeout: float | None = None) -> None:
    """Cancel and join the threads. A thread still busy after `join_timeout` seconds is left to end by itself."""
    if sys.is_finalizing():  # daemon threads are frozen at exit, and may hold the locks
        return
    producers, started = list(producers), time.monotonic()
    for producer in producers:
        producer.cancel()
    for producer in producers:
        if producer is not threading.current_thread():
            producer.join(None if join_timeout is None else max(started + join_timeout - time.monotonic(), 0))


def check_cancelled() -> None:
    """Raise `Cancelled` if the current thread is a ProducerThread that has been cancelled."""
    if isinstance(thread := threading.current_thread(), ProducerThread) and thread.cancelled:
        raise Cancelled


@contextmanager
def closing_iter(items: Iterable[T]) -> Iterator[Iterator[T]]:
    """Give an iterator over `items`, and close it at the end of the block if it is a generator."""
    source = iter(items)
    try:
        yield source
    finally:
        if isinstance(source, Generator):
            source.close()


def prefetch(items: Iterable[T], depth: int, join_timeout: float | None = None, refill: int = 1) -> Generator[T]:
    """Yield `items`, which a background thread produces up to `depth` ahead. With `depth` 0 there is no thread.

    Once it is that far ahead, the thread sleeps until `refill` items have been taken.
    """
    if depth == 0:
        with closing_iter(items) as source:
            yield from source
        return
    producer = ProducerThread(lambda: items, ClosableQueue[T](depth, refill))
    try:
        for item in producer.queue:  # noqa: UP028, as `yield from` would close the queue
            yield item
    finally:
        stop_producers([producer], join_timeout)


def ordered_map(
    function: Callable[[T], R], items: Iterable[T], *,
    workers: int, depth: int, ordered: bool = True, join_timeout: float | None = None,
) -> Generator[R]:  # fmt: skip
    """Yield `map(function, items)`, computed on `workers` threads (none if 0) up to `depth` items ahead.

    An error, from `function` or from `items`, is raised where plain `map` would raise it.
    Unless `ordered`, results come as they are ready.
    """
    if workers == 0:
        with closing_iter(items) as source:
            yield from (function(item) for item in source)
        return
    work: ClosableQueue[tuple[T, ClosableQueue[Any]]] = ClosableQueue()

    def submit() -> Iterator[ClosableQueue[Any]]:
        shared: ClosableQueue[Any] = ClosableQueue()
        with closing_iter(items) as source:
            for item in source:
                outcome = ClosableQueue[Any]() if ordered else shared  # receives (result, error)
                work.put((item, outcome))
                yield outcome

    def serve() -> Iterable[None]:
        for item, outcome in work:
            try:
                outcome.put((function(item), None))
            except BaseException as error:
                outcome.put((None, error))
        return ()

    producers = list[ProducerThread]()
    try:
        producers.extend(ProducerThread(serve, ClosableQueue()) for _ in range(workers))
        with closing(prefetch(submit(), max(depth, 1), join_timeout)) as outcomes:
            for outcome in outcomes:
                result, error = outcome.get()
                if error is not None:
                    raise error
                yield result
    finally:
        work.kill()
        stop_producers(producers, join_timeout)
