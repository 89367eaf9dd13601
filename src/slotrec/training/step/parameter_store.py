"""The source of a step's embedding rows and the destination of its gradients."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from slotrec.core import Batch
from slotrec.embeddings import LookupPlan, PulledRows
from slotrec.embeddings.table import NO_FLAGS
from slotrec.kernels.jit import I32, I64, U8, F32x2, F32x3
from slotrec.kernels.threads import ParallelFor, ThreadPool
from slotrec.training.state import TrainState

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class PreparedBatch:
    """A batch that is ready for a step: its negatives are sampled and its ids deduplicated."""

    batch: Batch
    lookups: list[LookupPlan]  # one for each embedding table
    key: tuple[int, int, int]  # (seed, epoch, batch number), which seeds all of the step's randomness
    counts: list[F32x2]  # each lookup's shows and clicks; empty unless a table is trained with eviction


StepItems = Iterator[tuple[PreparedBatch | None, T]]  # batches, and None where a work unit ends, with the caller's tags


class StepGradients(NamedTuple):
    """The embedding gradients of one step. The dense gradients are in the `DenseOptimizer`."""

    prepared: PreparedBatch
    pulls: list[PulledRows]
    gradients: list[F32x3]  # [threads, keys, padded width] for each embedding table
    num_threads: int  # that have computed gradients
    loss_scale: float
    rate_scale: float
    update_threads: int = 1  # that may apply them
    used: Mapping[int, U8] = {}  # by table, the flags of `make_updater`. Only a local store gets any


class ParameterStore:
    """Pulls rows from, and applies gradients to, this process's own `TrainState`. `cluster.ps` has remote stores."""

    is_remote = False  # a remote store waits for servers, so reading data ahead pays even on one thread

    def __init__(self, state: TrainState, training: bool) -> None:
        self.state, self.training = state, training
        self.seconds = 0.0  # the time that step thread 0 has spent on embeddings

    def look_ahead(self, items: StepItems[T]) -> StepItems[T]:
        """Return the steps to take. A remote store uses this to prefetch rows, and to stop early for a pause."""
        return items

    def pull(self, prepared: PreparedBatch, parallel_for: ParallelFor | None = None) -> list[PulledRows]:
        """Return each embedding table's rows for a batch. In training, new ids get rows, subject to admission."""
        for tracker, lookup, counts in zip(self.state.trackers, prepared.lookups, prepared.counts, strict=False):
            if tracker is not None:
                tracker.admit(lookup.ids, lookup.spaces, counts)
        return [
            table.pull(lookup.ids, lookup.spaces, create=self.training and tracker is None, parallel_for=parallel_for)
            for table, tracker, lookup in zip(self.state.tables, self.state.trackers, prepared.lookups, strict=True)
        ]

    def look_up(self, table: int, ids: I64, spaces: I32) -> F32x2:
        """Return the weights for a model's `inputs.lookup`, from any step thread. They get no gradient."""
        return self.state.tables[table].pull(ids, spaces, create=False).vectors

    def push(self, update: StepGradients, threads: ThreadPool) -> None:
        """Apply a step's gradients. Each step thread updates its own part of the rows and dense parameters."""
        state, num_threads = self.state, update.update_threads
        state.updates += 1
        dense, sparse = state.dense_config.scaled(update.rate_scale), state.sparse_config.scaled(update.rate_scale)
        updaters = []
        for number, (table, pulled) in enumerate(zip(state.tables, update.pulls, strict=True)):
            gradients, used = update.gradients[number], update.used.get(number, NO_FLAGS)
            updater = table.make_updater(pulled, gradients, sparse, state.updates, update.loss_scale, used)
            updaters.append((updater, pulled.rows.size))

        def update_part(thread: int) -> float:
            started = time.perf_counter()
            for update_rows, size in updaters:
                update_rows(size * thread // num_threads, size * (thread + 1) // num_threads)
            seconds = time.perf_counter() - started
            state.dense.update(dense, state.updates, update.loss_scale, update.num_threads, thread, num_threads)
            return seconds

        self.seconds += threads.run(update_part, num_threads)[0]

    @contextmanager
    def timed(self, thread: int = 0) -> Iterator[None]:
        started = time.perf_counter()
        yield
        if thread == 0:
            self.seconds += time.perf_counter() - started
