"""A worker's side of parameter-server training: scoring, and the `sync`, `async` and `half_async` strategies."""

from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch

from slotrec.cluster.ps.gradients import Floats, GradientShard, SparseRows, add_rows, merge_gradients, partition_keys
from slotrec.cluster.ps.server import PassSettings
from slotrec.cluster.rpc import RpcClient, results_of
from slotrec.embeddings import PulledRows
from slotrec.kernels.jit import I32, I64, aligned_empty
from slotrec.kernels.simd import LANES, round_to_lanes
from slotrec.kernels.threads import ParallelFor, ThreadPool, even_slice
from slotrec.training.state import TrainState
from slotrec.training.step.parameter_store import ParameterStore, PreparedBatch, StepGradients, StepItems, T

Routes = list[list[I32]]  # [table][server]: the positions of the keys that the server owns
KeysByServer = list[list[SparseRows]]  # [server][table]

_NO_VALUES = np.zeros((0, 0), np.float32)
_NO_ROWS = np.zeros(0, np.int32)
_NO_KEYS = SparseRows(np.zeros(0, np.int64), _NO_ROWS, _NO_VALUES)


def dense_spans(size: int, servers: int) -> list[slice]:
    """Return each server's span of the flat dense parameters."""
    return [even_slice(size, server, servers, LANES) for server in range(servers)]


def split_by_server(tables: Sequence[SparseRows], servers: int) -> tuple[Routes, KeysByServer]:
    routes = [partition_keys(table.ids, table.spaces, servers) for table in tables]
    if servers == 1:
        return routes, [list(tables)]
    shards: KeysByServer = [[] for _ in range(servers)]
    for (ids, spaces, values), route in zip(tables, routes, strict=True):
        for shard, owned in zip(shards, route, strict=True):
            shard.append(SparseRows(ids[owned], spaces[owned], values.take(owned, axis=0) if len(values) else values))
    return routes, shards


class RemoteParameterStore(ParameterStore):
    """Pulls rows from parameter servers. This class alone is for scoring; each training strategy adds a `push`."""

    is_remote = True
    prefetches = True  # the next batch's rows are requested before this batch's step
    reduced_bytes = 0  # sent and received in all-reduces

    def __init__(self, state: TrainState, servers: Sequence[RpcClient], settings: PassSettings) -> None:
        super().__init__(state, settings.training)
        self.servers, self.settings = servers, settings
        self.paused = False  # the first server has asked this worker to stop
        self.spans = dense_spans(state.dense.values.shape[1], len(servers))
        self._requests: deque[tuple[Routes, KeysByServer, list[Future[Any]]]] = deque()
        self._last_pull: tuple[Routes, KeysByServer] = [], []

    def look_ahead(self, items: StepItems[T]) -> StepItems[T]:
        """Prefetch one batch, but never past a work unit's end: the next lease may wait for this unit to finish."""
        item = next(items, None)
        while item is not None:
            following = None
            if self.prefetches and item[0] is not None:
                if not self._requests:
                    self._request(item[0])
                if not self.paused and (following := next(items, None)) and following[0] is not None:
                    self._request(following[0])
            yield item
            item = following or (None if self.paused else next(items, None))

    def flush(self) -> None:
        """Wait until the servers have all of this worker's updates. It is called at the end of each work unit."""

    def finish(self) -> None:
        """Flush for the last time before the pass ends or pauses."""
        self.flush()

    def pull(self, prepared: PreparedBatch, parallel_for: ParallelFor | None = None) -> list[PulledRows]:
        if not self._requests:
            self._request(prepared)
        routes, keys, futures = self._requests.popleft()
        self._last_pull = routes, keys
        weights, dense = zip(*results_of(futures), strict=True)
        self._set_dense(dense)
        return [PulledRows(self._assemble(table, route, weights), _NO_ROWS) for table, route in enumerate(routes)]

    def look_up(self, table: int, ids: I64, spaces: I32) -> Floats:
        wanted = [_NO_KEYS] * len(self.state.tables)
        wanted[table] = SparseRows(ids, spaces, _NO_VALUES)
        routes, keys = split_by_server(wanted, len(self.servers))
        replies = results_of(self._submit_each("pull", keys, False, False))
        return self._assemble(table, routes[table], [weights for weights, _ in replies])

    def _submit_each(self, method: str, parts: Iterable[Any], *common: Any) -> list[Future[Any]]:
        """Start a call on every server, whose first argument is that server's element of `parts`."""
        return [server.submit(method, part, *common) for server, part in zip(self.servers, parts, strict=True)]

    def _wants_dense(self) -> bool:
        """Return whether the pull that is about to be requested should bring the dense weights too."""
        return self.training

    def _set_dense(self, parts: Iterable[Floats | None]) -> None:
        for span, weights in zip(self.spans, parts, strict=True):
            if weights is not None:
                self.state.dense.values[0, span].copy_(torch.from_numpy(weights))

    def _keys_of(self, prepared: PreparedBatch) -> list[SparseRows]:
        pairs = zip(prepared.lookups, prepared.counts or [_NO_VALUES] * len(prepared.lookups), strict=True)
        return [SparseRows(lookup.ids, lookup.spaces, counts) for lookup, counts in pairs]

    def _gradient_shards(self, update: StepGradients, with_dense: bool = True) -> list[GradientShard]:
        """Sum the step threads' gradients for the latest pull, and split them by server."""
        routes, keys = self._last_pull
        dense = self.state.dense.summed_gradient(update.num_threads).cpu().numpy() if with_dense else _NO_VALUES.ravel()
        shards = []
        for server, span in enumerate(self.spans):
            tables = []
            for number, (ids, spaces, _) in enumerate(keys[server]):
                summed = np.zeros((ids.size, self.state.tables[number].group.width), np.float32)
                for gradient in update.gradients[number]:
                    add_rows(summed, None, gradient, routes[number][server])
                tables.append(SparseRows(ids, spaces, summed))
            shards.append(GradientShard(len(update.prepared.batch), 1, tables, dense[span]))
        return shards

    def _wait(self, pushes: Sequence[Future[bool]]) -> None:
        self.paused |= any(results_of(pushes)[:1])

    def _request(self, prepared: PreparedBatch) -> None:
        routes, keys = split_by_server(self._keys_of(prepared), len(self.servers))
        self._requests.append((routes, keys, self._submit_each("pull", keys, self.training, self._wants_dense())))

    def _assemble(self, table: int, route: Sequence[I32], weights: Sequence[list[Floats]]) -> Floats:
        """Put one table's rows from all servers back into the order of the keys."""
        vectors = aligned_empty(sum(map(len, route)), round_to_lanes(self.state.tables[table].group.width))
        vectors[:] = 0
        for owned, reply in zip(route, weights, strict=True):
            add_rows(vectors, owned, reply[table])
        return vectors


class SyncStrategy(RemoteParameterStore):
    """`sync`: each update combines one batch from every worker that still has data."""

    prefetches = False

    def push(self, update: StepGradients, threads: ThreadPool) -> None:
        with self.timed():
            self._wait(self._submit_each("push", self._gradient_shards(update)))

    def finish(self) -> None:
        results_of(server.submit("on_barrier", "leave") for server in self.servers)


class AsyncStrategy(RemoteParameterStore):
    """`async`: no worker waits for another. Rows travel during the steps, so they lack the worker's own last update.

    A worker does wait for fresh dense weights: every step changes all of them, and Adam oscillates with that lag.
    """

    _pending: Sequence[Future[bool]] = ()
    _dense_is_fresh = False  # it is not at the start of a work unit, as the wait for its lease may have been long

    def push(self, update: StepGradients, threads: ThreadPool) -> None:
        with self.timed():
            dense = self.state.dense.summed_gradient(update.num_threads).cpu().numpy()
            replies = self._submit_each("push_dense", (dense[span] for span in self.spans), len(update.prepared.batch))
            shards = self._gradient_shards(update, with_dense=False)
            self._wait(self._pending)
            self._pending = self._submit_each("push", shards)
            self._set_dense(reply.result() for reply in replies)

    def flush(self) -> None:
        self._wait(self._pending)
        self._pending = ()
        self._dense_is_fresh = False

    def _wants_dense(self) -> bool:
        was_fresh, self._dense_is_fresh = self._dense_is_fresh, True
        return not was_fresh


class HalfAsyncStrategy(RemoteParameterStore):
    """`half_async`: a worker merges a round's steps into one update, then waits for all that hold a work unit."""

    prefetches = False
    _in_barrier = False
    _unsent: Sequence[list[GradientShard]] = ()  # each step's gradients, by server

    def pull(self, prepared: PreparedBatch, parallel_for: ParallelFor | None = None) -> list[PulledRows]:
        if not self._in_barrier:
            self._in_barrier = True
            self.servers[0].submit("on_barrier", "join")
        return super().pull(prepared)

    def push(self, update: StepGradients, threads: ThreadPool) -> None:
        with self.timed():
            self._unsent = [*self._unsent, self._gradient_shards(update)]
            if len(self._unsent) == self.settings.round_steps:
                self._push_merged()
                self.servers[0].call("on_barrier", "meet")

    def flush(self) -> None:
        if self._unsent:
            self._push_merged()
        self._in_barrier = False
        self.servers[0].call("on_barrier", "leave")

    def _wants_dense(self) -> bool:
        return not self._unsent

    def _push_merged(self) -> None:
        merged = [merge_gradients(parts, self.settings.summed_loss) for parts in zip(*self._unsent, strict=True)]
        self._wait(self._submit_each("push", merged))
        self._unsent = []
