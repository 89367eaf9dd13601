"""The `geo` strategy: a worker trains local copies of rows, and periodically sends the servers their deltas."""

from collections.abc import Sequence

import numpy as np
import torch

from slotrec.cluster.ps.gradients import Floats, GradientShard, SparseRows, row_checksums, row_delta
from slotrec.cluster.ps.server import Mask, PassSettings
from slotrec.cluster.ps.strategies import RemoteParameterStore, split_by_server
from slotrec.cluster.rpc import RpcClient, results_of
from slotrec.embeddings import EmbeddingTable, OptimizerConfig, PulledRows
from slotrec.embeddings.index import HEADER
from slotrec.kernels.jit import I32
from slotrec.kernels.threads import ParallelFor, ThreadPool
from slotrec.training.state import TrainState
from slotrec.training.step.parameter_store import ParameterStore, PreparedBatch, StepGradients


class _LocalRows:
    """The rows of one round, in the worker's own table, together with their values as they were fetched."""

    def __init__(self, table: EmbeddingTable) -> None:
        self.table = table
        self.clear()

    def clear(self) -> None:
        self.table.retain(np.zeros(len(self.table), bool))
        self._bases = [self.table.rows.array[:0, HEADER:].copy()]
        self._frozen_rows, self._frozen_values = np.zeros(0, np.int32), self._bases[0]

    def add(self, keys: SparseRows, found: Mask, values: Floats, frozen: Mask) -> None:
        """Store the reply of `ParameterServer.fetch`. Rows that are here already keep their local values."""
        old_size = len(self.table)
        rows = self.table.rows.find(keys.ids[found], keys.spaces[found], create=True)
        if not (new := rows >= old_size).all():
            rows, values, frozen = rows[new], values[new], frozen[new]
        self.table.rows.array[old_size : len(self.table), HEADER:] = values
        self._bases.append(values)
        if frozen.any():
            self._frozen_rows = np.concatenate([self._frozen_rows, rows[frozen]])
            self._frozen_values = np.concatenate([self._frozen_values, values[frozen]])

    def restore_frozen(self, updated: I32) -> None:
        """Undo a step's changes to the frozen weights among the `updated` rows."""
        if self._frozen_rows.size:
            rows, _, positions = np.intersect1d(updated, self._frozen_rows, return_indices=True)
            for columns in (self.table.group.columns[name] for name in self.table.frozen):
                self.table.rows.array[:, HEADER:][rows, columns] = self._frozen_values[positions, columns]

    def deltas(self, optimizer: OptimizerConfig) -> tuple[SparseRows, I32]:
        """Return each row's change since it was fetched, and its checksum at that time."""
        table, base = self.table, np.concatenate(self._bases)
        delta = row_delta(table.rows.array[: len(table), HEADER:], base, table.group.width, optimizer)
        return SparseRows(*table.rows.keys(), delta), row_checksums(base, table.group.width)


class GeoStrategy(RemoteParameterStore):
    """`geo`: trains locally for a round, which ends after `round_steps` or with the work unit, then synchronises."""

    prefetches = False

    def __init__(self, state: TrainState, servers: Sequence[RpcClient], settings: PassSettings) -> None:
        super().__init__(state, servers, settings)
        self._batches = self._rows = 0
        self._local = [_LocalRows(table) for table in state.tables]
        self._dense_base = state.dense.values.cpu().numpy().copy()
        self._dense_is_fresh = False

    def pull(self, prepared: PreparedBatch, parallel_for: ParallelFor | None = None) -> list[PulledRows]:
        """Fetch the rows that have no local copy. With eviction all keys are sent, as the servers must count them."""
        if not self._dense_is_fresh:
            self._synchronize()
        wanted = self._keys_of(prepared)
        for number, (table, tracker) in enumerate(zip(self.state.tables, self.state.trackers, strict=True)):
            if tracker is None:
                ids, spaces, counts = wanted[number]
                missing = ~table.has(ids, spaces)
                wanted[number] = SparseRows(ids[missing], spaces[missing], counts[:0])
        shards = zip(self.servers, split_by_server(wanted, len(self.servers))[1], strict=True)
        calls = [(shard, server.submit("fetch", shard)) for server, shard in shards if any(k.ids.size for k in shard)]
        for shard, future in calls:
            for local, keys, reply in zip(self._local, shard, future.result(), strict=True):
                local.add(keys, *reply)
        pairs = zip(self.state.tables, prepared.lookups, strict=True)
        return [table.pull(plan.ids, plan.spaces, create=False, parallel_for=parallel_for) for table, plan in pairs]

    def push(self, update: StepGradients, threads: ThreadPool) -> None:
        ParameterStore.push(self, update, threads)
        with self.timed():
            for local, pulled in zip(self._local, update.pulls, strict=True):
                local.restore_frozen(pulled.rows)
            self._rows += len(update.prepared.batch)
            self._batches += 1
            if self._batches == self.settings.round_steps:
                self._synchronize()

    def flush(self) -> None:
        if self._batches:
            self._synchronize()
        self._dense_is_fresh = False  # the wait for the next work unit may be long

    def _synchronize(self) -> None:
        """Send the round's deltas, drop the local rows, and take the servers' dense values."""
        dense = self.state.dense.values
        changes = [local.deltas(self.settings.sparse_optimizer) for local in self._local]
        routes, shards = split_by_server([deltas for deltas, _ in changes], len(self.servers))
        futures = []
        for number, span in enumerate(self.spans):
            current, base = (values[:, span].reshape(1, -1) for values in (dense.cpu().numpy(), self._dense_base))
            width = span.stop - span.start
            dense_delta = row_delta(current, base, width, self.settings.dense_optimizer)
            shard = GradientShard(self._rows, self._batches, shards[number], dense_delta)
            checksums = [sums[route[number]] for (_, sums), route in zip(changes, routes, strict=True)]
            futures.append(self.servers[number].submit("push_delta", shard, [*checksums, row_checksums(base, width)]))
        for local in self._local:
            local.clear()
        spans, pauses = zip(*results_of(futures), strict=True)
        self._dense_base = np.concatenate(spans, axis=1)
        dense.copy_(torch.from_numpy(self._dense_base))
        self.paused |= pauses[0]
        self._rows = self._batches = 0
        self._dense_is_fresh = True
