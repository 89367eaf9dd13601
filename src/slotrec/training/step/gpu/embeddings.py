"""The two ways to get a step's embedding rows onto a GPU: from tables on the host, or from tables on the device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor

from slotrec.core import TrainingError
from slotrec.core.messages import quote
from slotrec.embeddings import EmbeddingTable, OptimizerConfig, PulledRows
from slotrec.embeddings.index import HEADER
from slotrec.embeddings.optimizers import ROW_SQUARES, column_penalties
from slotrec.kernels.jit import I32, I64
from slotrec.kernels.threads import ThreadPool
from slotrec.training.step.gpu.optimizers import torch_update
from slotrec.training.step.gpu.transfer import DeviceTransfer, PendingTensor
from slotrec.training.step.parameter_store import ParameterStore, PreparedBatch, StepGradients

Push = Callable[[float, float, ThreadPool], None]  # applies a step's update, given loss_scale and rate_scale

_ROWS_PER_COPY = 1 << 18


class HostEmbeddings:
    """Keeps the tables off the device. Only a batch's distinct rows and their gradients are copied, most rows early."""

    running = nullcontext

    def __init__(self, store: ParameterStore, transfer: DeviceTransfer) -> None:
        self._store, self._tables, self._transfer = store, store.state.tables, transfer
        self._pulls: list[PulledRows] = []
        self._prefetched_batch: PreparedBatch | None = None
        # For each table: the rows, their upload, and the positions of those that are missing or about to be updated.
        self._prefetched: list[tuple[PulledRows, PendingTensor, I64]] = []

    def pull(self, prepared: PreparedBatch) -> list[Tensor]:
        """Return [distinct keys, width] for each table. Prefetched rows that have gone stale are uploaded again."""
        prefetched = self._prefetched if self._prefetched_batch is prepared else None
        self._prefetched_batch, self._prefetched = None, []
        if prefetched is None:
            self._pulls = self._store.pull(prepared)
            return [self._start_upload(*pair)() for pair in zip(self._tables, self._pulls, strict=True)]
        self._pulls = [pulled for pulled, _, _ in prefetched]
        vectors = []
        for table, lookup, (pulled, upload, stale) in zip(self._tables, prepared.lookups, prefetched, strict=True):
            vectors.append(upload())
            if stale.size:
                fresh = table.pull(lookup.ids[stale], lookup.spaces[stale], create=True)
                pulled.rows[stale] = fresh.rows
                vectors[-1][self._transfer.upload(stale)] = self._start_upload(table, fresh)()
        return vectors

    def prefetch(self, next_batch: PreparedBatch) -> None:
        """Upload the next batch's rows while the device computes. No row is created, so checkpoints are unaffected."""
        if self._store.is_remote or self._store.state.active_trackers:  # eviction may move rows between steps
            return
        self._prefetched_batch = next_batch
        for table, lookup, current in zip(self._tables, next_batch.lookups, self._pulls, strict=True):
            pulled = table.pull(lookup.ids, lookup.spaces, create=False)
            stale = ((pulled.rows < 0) | np.isin(pulled.rows, current.rows, kind="sort")) & self._store.training
            self._prefetched.append((pulled, self._start_upload(table, pulled), np.flatnonzero(stale)))

    def start_push(self, prepared: PreparedBatch, gradients: Sequence[Tensor]) -> Push:
        """Start downloading the gradients, and return the function that applies them once the loss is checked."""
        download = self._transfer.start_download(gradients)

        def push(loss_scale: float, rate_scale: float, pool: ThreadPool) -> None:
            padded = [np.zeros((1, *pulled.vectors.shape), np.float32) for pulled in self._pulls]
            for target, gradient in zip(padded, download(), strict=True):
                target[0, :, : gradient.shape[1]] = gradient
            self._store.push(StepGradients(prepared, self._pulls, padded, 1, loss_scale, rate_scale), pool)

        return push

    def _start_upload(self, table: EmbeddingTable, pulled: PulledRows) -> PendingTensor:
        return self._transfer.start_upload(pulled.vectors[:, : table.group.width])


class ResidentEmbeddings:
    """Keeps weights and optimiser states on the device during a pass. Only row numbers and new rows are uploaded."""

    def __init__(self, store: ParameterStore, transfer: DeviceTransfer) -> None:
        self._state, self._training = store.state, store.training
        self._tables = [_DeviceTable(table, transfer) for table in store.state.tables]
        self._rows: list[Tensor] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        """Write the rows back to the host before each checkpoint, and at the end of the pass."""
        self._state.before_saving = self._write_back
        try:
            yield
        finally:
            self._state.before_saving = None
            self._write_back()

    def pull(self, prepared: PreparedBatch) -> list[Tensor]:
        pairs = zip(self._tables, prepared.lookups, strict=True)
        self._rows = [table.find(lookup.ids, lookup.spaces, self._training) for table, lookup in pairs]
        return [table.weights(rows) for table, rows in zip(self._tables, self._rows, strict=True)]

    def prefetch(self, next_batch: PreparedBatch) -> None:
        """Do nothing, as the rows are on the device already."""

    def start_push(self, prepared: PreparedBatch, gradients: Sequence[Tensor]) -> Push:
        def push(loss_scale: float, rate_scale: float, _: ThreadPool) -> None:
            state = self._state
            state.updates += 1
            for table, rows, gradient in zip(self._tables, self._rows, gradients, strict=True):
                table.update(state.sparse_config.scaled(rate_scale), state.updates, loss_scale, rows, gradient)
            state.dense.update(state.dense_config.scaled(rate_scale), state.updates, loss_scale)

        return push

    def look_up(self, table: int, ids: I64, spaces: I32) -> Tensor:
        return self._tables[table].weights(self._tables[table].find(ids, spaces, False))

    def _write_back(self) -> None:
        for table in self._tables:
            table.write_back()


class _DeviceTable:
    """A device copy of a table's weights and states, after one row of zeros. The host table keeps the key index."""

    def __init__(self, table: EmbeddingTable, transfer: DeviceTransfer) -> None:
        self._table, self._transfer = table, transfer
        self._size, self._dirty = 0, False
        self._values = torch.zeros(1, table.rows.array.shape[1] - HEADER, device=transfer.device)

    def find(self, ids: I64, spaces: I32, create: bool) -> Tensor:
        """Return the keys' row numbers on the device, 0 for an unknown key, and upload the rows that are new."""
        rows = self._table.find(ids, spaces, create)
        self._reserve(1 + len(self._table))
        for part in _chunks(self._size, len(self._table)):
            self._values[1:][part] = self._transfer.upload(self._table.rows.array[part, HEADER:])
        self._size = len(self._table)
        return self._transfer.upload(rows).long() + 1

    def weights(self, rows: Tensor) -> Tensor:
        return self._values[:, : self._table.group.width][rows]

    def update(self, optimizer: OptimizerConfig, step: int, loss_scale: float, rows: Tensor, gradient: Tensor) -> None:
        table, values = self._table, self._values[rows]
        penalties = self._transfer.upload(column_penalties(optimizer, loss_scale, table.penalties))
        blocks = values.split(table.group.width, dim=1)  # the weights, then each state
        columns = list(table.group.columns.values())
        before = values.clone() if table.frozen_rows else values
        torch_update(optimizer, step, loss_scale, blocks, gradient, penalties, columns)
        if table.frozen_rows:  # as on the CPU, restore the frozen weights and their row-wise states
            masks = [penalties[2] > 0]
            if optimizer.states == (ROW_SQUARES,):
                masks.append(masks[0][[span.start for span in columns]])
            for new, old, mask in zip(blocks, before.split(table.group.width, dim=1), masks, strict=False):
                new.copy_(torch.where(mask & (rows <= table.frozen_rows)[:, None], old, new))
        self._values[rows] = values
        self._dirty = True

    def write_back(self) -> None:
        for part in _chunks(0, self._size if self._dirty else 0):
            self._table.rows.array[part, HEADER:] = self._transfer.start_download([self._values[1:][part]])()[0]
        self._dirty = False

    def _reserve(self, rows: int) -> None:
        if rows <= len(self._values):
            return
        try:
            grown = self._values.new_empty(rows * 5 // 4, self._values.shape[1])
        except torch.OutOfMemoryError:
            problem = f"embedding table {quote(self._table.group.name)} has {rows - 1:,} rows, too many for the GPU."
            raise TrainingError(f"{problem}\nRemove table_device, and add --resume.") from None
        grown[: 1 + self._size] = self._values[: 1 + self._size]
        self._values = grown


def _chunks(start: int, stop: int) -> Iterator[slice]:
    return (slice(at, min(at + _ROWS_PER_COPY, stop)) for at in range(start, stop, _ROWS_PER_COPY))
