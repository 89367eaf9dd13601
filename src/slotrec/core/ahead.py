"""The one prefetching primitive, a `Pump` that fills a `Channel`, and two generators made of it.

Errors reach the consumer after the items before them, and closing a generator ends its threads.
"""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Cancelled(RuntimeError):
    """Not an end of the data, so nothing may take what it has so far for the whole."""

    def __init__(self) -> None:
        super().__init__("the pass was reset or abandoned while this was reading it")


class Channel(Generic[T]):
    """A blocking queue that can end. A `capacity` of 0 is no bound."""

    def __init__(self, capacity: int = 0) -> None:
        self.capacity, self.closed, self.killed = capacity, False, False
        self._items: deque[T] = deque()
        self._changed, self._waiting = threading.Condition(), 0
        self._error: BaseException | None = None

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        return self.get()

    def wait_for_room(self) -> bool:
        """False if it is closed."""
        if 0 < self.capacity <= len(self._items):
            with self._changed:
                while self.capacity <= len(self._items) and not self.closed:
                    self._wait()
        return not self.closed

    def put(self, item: T) -> bool:
        with self._changed:
            if not self.wait_for_room():
                return False
            self._items.append(item)
            if self._waiting:
                self._changed.notify_all()
        return True

    def get(self, seconds: float | None = None) -> T:
        """Once it is closed and empty, raises its error or StopIteration. After `seconds`, `Stalled`."""
        with self._changed:
            while not self._items:
                if self.closed:
                    raise Cancelled() if self.killed else self._error or StopIteration
                if not self._wait(seconds) and not self._items:
                    raise Stalled
            if self._waiting:
                self._changed.notify_all()
            return self._items.popleft()

    def close(self, error: BaseException | None = None) -> None:
        """What it holds is still delivered."""
        with self._changed:
            if not self.closed:
                self.closed, self._error = True, error
                self._changed.notify_all()

    def kill(self) -> None:
        """What it holds is dropped."""
        with self._changed:
            self.closed = self.killed = True
            self._items.clear()
            self._changed.notify_all()

    def _wait(self, seconds: float | None = None) -> bool:
        if isinstance(thread := threading.current_thread(), Pump):
            thread.waits_for = self._changed
        check_cancelled()
        self._waiting += 1
        try:
            return self._changed.wait(seconds)
        finally:
            self._waiting -= 1


class Stalled(Exception):
    """Nothing came in time."""


class Pump(threading.Thread):
    """Moves the items of `produce()` into `channel`, taking one only when there is room for it."""

    def __init__(self, produce: Callable[[], Iterable[Any]], channel: Channel[Any]) -> None:
        super().__init__(name="slotrec-read", daemon=True)
        self._produce, self.channel = produce, channel
        self.cancelled = False
        self.waits_for: threading.Condition | None = None
        self.start()

    def run(self) -> None:
        try:
            with opened(self._produce()) as items:
                for item in items:
                    if not (self.channel.put(item) and self.channel.wait_for_room()):
                        break
        except BaseException as error:
            self.channel.close(error)
        finally:
            del self._produce
        self.channel.close()

    def cancel(self) -> None:
        """Also wakes it from a wait for any other channel."""
        self.cancelled = True
        self.channel.kill()
        if changed := self.waits_for:
            with changed:
                changed.notify_all()


def stop(pumps: Iterable[Pump], patience: float | None = None) -> None:
    """One that is still in other code after `patience` seconds ends when that returns."""
    if sys.is_finalizing():  # its threads no longer run, and may hold the locks
        return
    pumps, started = list(pumps), time.monotonic()
    for pump in pumps:
        pump.cancel()
    for pump in pumps:
        if pump is not threading.current_thread():
            pump.join(None if patience is None else max(started + patience - time.monotonic(), 0))


def check_cancelled() -> None:
    if isinstance(thread := threading.current_thread(), Pump) and thread.cancelled:
        raise Cancelled


@contextmanager
def opened(items: Iterable[T]) -> Iterator[Iterator[T]]:
    """An iterator over `items`. If it is a generator, it is closed with the block."""
    source = iter(items)
    try:
        yield source
    finally:
        if isinstance(source, Generator):
            source.close()


def prefetch(items: Iterable[T], depth: int, patience: float | None = None) -> Generator[T]:
    """`items`, produced on a thread of their own at most `depth` ahead; inline if `depth` is 0."""
    if depth == 0:
        with opened(items) as source:
            yield from source
        return
    pump = Pump(lambda: items, Channel[T](depth))
    try:
        for item in pump.channel:  # noqa: UP028, as `yield from` would close the channel
            yield item
    finally:
        stop([pump], patience)


def ordered_map(
    function: Callable[[T], R], items: Iterable[T], *,
    workers: int, depth: int, ordered: bool = True, patience: float | None = None,
) -> Generator[R]:  # fmt: skip
    """`map(function, items)` on threads, at most `depth` items ahead; inline if `workers` is 0.

    An error, from `function` or from `items`, is raised where plain `map` would raise it.
    Unless `ordered`, results come as they are ready.
    """
    if workers == 0:
        with opened(items) as source:
            yield from (function(item) for item in source)
        return
    work: Channel[tuple[T, Channel[Any]]] = Channel()

    def submit() -> Iterator[Channel[Any]]:
        anywhere: Channel[Any] = Channel()
        with opened(items) as source:
            for item in source:
                work.put((item, place := Channel[Any]() if ordered else anywhere))
                yield place

    def serve() -> Iterable[None]:
        with suppress(Cancelled):
            for item, place in work:
                try:
                    place.put((function(item), None))
                except BaseException as error:
                    place.put((None, error))
        return ()

    pumps = [Pump(serve, Channel()) for _ in range(workers)]
    try:
        with closing(prefetch(submit(), max(depth, 1), patience)) as places:
            for place in places:
                result, error = place.get()
                if error is not None:
                    raise error
                yield result
    finally:
        work.kill()
        stop(pumps, patience)
