"""The prefetching primitives. Order is kept, errors reach the consumer, and closing stops the threads."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import repeat
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


def ordered_map(function: Callable[[T], R], items: Iterable[T], *, workers: int, depth: int) -> Generator[R]:
    """`map(function, items)` on threads, at most `depth` items ahead; inline if `workers` is 0.

    An error, from `function` or from `items`, is raised where plain `map` would raise it.
    """
    source = iter(items)
    pending: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(max(workers, 1), thread_name_prefix="slotrec-read")
    try:
        if workers == 0:
            yield from map(function, source)
            return
        while True:
            try:
                item = next(source)
            except StopIteration:
                break
            except Exception as error:
                pending.append(Future())
                pending[-1].set_exception(error)
                break
            pending.append(pool.submit(function, item))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        _close(source)


def prefetch(items: Iterable[T], depth: int) -> Generator[T]:
    """`items`, produced on a thread of their own at most `depth` ahead; inline if `depth` is 0."""
    source = iter(items)
    end: Any = object()
    results = ordered_map(lambda _: next(source, end), repeat(None), workers=min(depth, 1), depth=depth)
    try:
        for item in results:
            if item is end:
                return
            yield item
    finally:
        results.close()
        _close(source)


def _close(source: Iterator[Any]) -> None:
    if isinstance(source, Generator):
        source.close()
