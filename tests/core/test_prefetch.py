import threading
import time
from itertools import count, islice

import pytest

from slotrec.core.prefetch import ClosableQueue, ProducerThread, ordered_map, prefetch


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_results_keep_their_order_whichever_ends_first(workers):
    def slow_square(n):
        time.sleep(0.002 * (n % 3))
        return n * n

    assert list(ordered_map(slow_square, range(20), workers=workers, depth=5)) == [n * n for n in range(20)]


@pytest.mark.parametrize("depth", [0, 4])
def test_an_error_reaches_the_consumer_after_the_items_before_it(depth):
    def items():
        yield from (1, 2)
        raise KeyError("third")

    for stream in (prefetch(items(), depth), ordered_map(int, items(), workers=depth, depth=depth)):
        assert list(islice(stream, 2)) == [1, 2]
        with pytest.raises(KeyError, match="third"):
            next(stream)


def test_reading_ahead_is_bounded_and_closing_ends_the_threads():
    before, numbers = threading.active_count(), count()
    stream = prefetch(numbers, 3)
    assert next(stream) == 0
    time.sleep(0.05)
    stream.close()
    assert next(numbers) <= 4
    assert threading.active_count() == before


def test_a_producer_that_is_far_enough_ahead_sleeps_until_a_refill_fits():
    made = []

    def has_made(number):
        deadline = time.monotonic() + 5
        while len(made) < number and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.1)
        return len(made) == number

    queue = ClosableQueue(8, refill=5)
    producer = ProducerThread(lambda: (made.append(n) or n for n in range(20)), queue)
    assert has_made(8)
    assert list(islice(queue, 4)) == [0, 1, 2, 3] and has_made(8)
    assert next(queue) == 4 and has_made(13)
    assert list(queue) == list(range(5, 20))
    producer.join()
