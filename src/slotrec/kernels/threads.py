"""A pool of threads for kernels. Each thread takes a fixed part of the work, so timing cannot change a result."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

ParallelFor = Callable[[Callable[[slice], None], int], None]  # a parallel for-loop over slices of range(n)

_MIN_KEYS_PER_THREAD = 2048  # looking up fewer takes less time than waking a thread


class _PoolThread(threading.Thread):
    """A thread that calls each function in `jobs` with its own number, until it gets None.

    It puts (result, error) in `outcomes`. These queues hand work over far faster than a future does.
    """

    def __init__(self, number: int, set_up: Callable[[], None] | None) -> None:
        super().__init__(name=f"slotrec-step-{number}", daemon=True)
        self._number, self._set_up = number, set_up
        self.jobs, self.outcomes = SimpleQueue[Any](), SimpleQueue[Any]()
        self.start()

    def run(self) -> None:
        if self._set_up:
            self._set_up()
        while work := self.jobs.get():
            try:
                outcome: tuple[Any, BaseException | None] = work(self._number), None
            except BaseException as error:
                outcome = None, error
            del work  # it may hold a view of a table's rows, which would make the table copy them when it grows
            self.outcomes.put(outcome)


class ThreadPool:
    """Numbered threads, each of which is started when first needed and calls `set_up`. Thread 0 is the caller's own."""

    def __init__(self, set_up: Callable[[], None] | None = None) -> None:
        self._set_up, self._threads = set_up, list[_PoolThread]()

    def run(self, work: Callable[[int], T], num_threads: int) -> list[T]:
        """Call `work(number)` on each of `num_threads` threads, and return the results in order."""
        while len(self._threads) < num_threads - 1:
            self._threads.append(_PoolThread(len(self._threads) + 1, self._set_up))
        for thread in (others := self._threads[: num_threads - 1]):
            thread.jobs.put(work)
        try:
            results = [work(0)]
        finally:
            outcomes = [thread.outcomes.get() for thread in others]
        for result, error in outcomes:
            if error is not None:
                raise error
            results.append(result)
        return results

    def parallel_for(self, max_threads: int, work: Callable[[slice], None], size: int) -> None:
        """Call `work` on even slices of `size` keys of a table, using as many threads as pay off."""
        num_threads = max(min(max_threads, size // _MIN_KEYS_PER_THREAD), 1)
        self.run(lambda thread: work(even_slice(size, thread, num_threads)), num_threads)

    def close(self) -> None:
        for thread in self._threads:
            thread.jobs.put(None)
            thread.join()


def even_slice(size: int, part: int, parts: int, multiple: int = 1) -> slice:
    """Return slice number `part` of `range(size)` cut into `parts`, with the cuts rounded up to a `multiple`."""
    unit = parts * multiple
    return slice(min(-(-size * part // unit) * multiple, size), min(-(-size * (part + 1) // unit) * multiple, size))
