"""The threads that share one step: torch's settings on them, and sums across them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch

from slotrec.kernels.threads import ThreadPool

_LARGEST_KEPT_BLOCK = 31 << 20


class AllSum:
    """Sums a tensor over the step threads of one step, in their order, by way of thread 0.

    A thread must `leave` when its part ends, so that none waits for it. If one was still needed, `in_step` turns false.
    """

    def __init__(self, threads: int) -> None:
        self._parts, self._sums = ([SimpleQueue[Any]() for _ in range(threads)] for _ in range(2))
        self.in_step = True

    def __call__(self, thread: int, key: object, own: torch.Tensor) -> torch.Tensor:
        """`key` names what is summed, and must be the same on every thread."""
        if thread:
            self._parts[thread].put((key, own))
            total = self._receive(self._sums[thread], key)
            return own if total is None else total.clone()
        parts = [self._receive(queue, key) for queue in self._parts[1:]]
        total = torch.stack([own, *(part for part in parts if part is not None)]).sum(0)
        for queue in self._sums[1:]:
            queue.put((key, total))
        return total.clone()

    def leave(self, thread: int) -> None:
        for queue in [self._parts[thread]] if thread else self._sums[1:]:
            queue.put(None)

    def _receive(self, queue: SimpleQueue[Any], key: object) -> torch.Tensor | None:
        if (message := queue.get()) is None:
            queue.put(None)  # for the next call too
        elif message[0] == key:
            return message[1]
        self.in_step = False
        return None


@contextmanager
def step_threads(operator_threads: int) -> Iterator[ThreadPool]:
    """Provide a pool for one pass and set torch's intra-op threads. Torch's settings are restored afterwards."""
    old_threads = torch.get_num_threads()
    flushed_denormals = bool(np.float32(1e-30) * np.float32(1e-10) == 0)
    pool = ThreadPool(partial(_configure_torch, 1))
    # Once it has freed a block this large, glibc keeps freed tensors' memory for the next step: see mallopt(3).
    np.empty(_LARGEST_KEPT_BLOCK, np.uint8)
    try:
        _configure_torch(operator_threads)
        yield pool
    finally:
        torch.set_num_threads(old_threads)
        torch.set_flush_denormal(flushed_denormals)
        pool.close()


def _configure_torch(threads: int) -> None:
    torch.get_num_threads()  # torch sets a new thread's count on first use, which would undo the next line
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # Adam's averages for a dead unit become denormal, and would slow every step
