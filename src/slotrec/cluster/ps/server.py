"""The parameter server. It imports no torch."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotrec.checkpoint.folder import FileEntry
from slotrec.checkpoint.format import write_part
from slotrec.cluster.ps.gradients import Floats, GradientShard, SparseRows, apply_delta, merge_gradients, sum_by_key
from slotrec.core import SlotrecError, TrainingError
from slotrec.core.cpu_count import usable_cores
from slotrec.core.errors import explain_os_errors
from slotrec.core.messages import printable
from slotrec.embeddings import EmbeddingTable, OptimizerConfig, PulledRows
from slotrec.embeddings.eviction import TablesAndTrackers, create_tables
from slotrec.embeddings.index import HEADER
from slotrec.embeddings.optimizers import update_dense
from slotrec.io.paths import as_path, is_file
from slotrec.kernels.jit import I32, load_kernels
from slotrec.kernels.threads import ThreadPool

Mask = NDArray[np.bool_]


@dataclass(frozen=True, kw_only=True)
class PassSettings:
    """The settings that workers and servers share until a pass ends, or pauses for a checkpoint."""

    phase: str = ""
    training: bool = False
    dense_optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    sparse_optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    updates: int = 0  # the optimiser steps taken so far
    summed_loss: bool = False
    workers: int = 1
    sync_workers: tuple[str, ...] = ()  # in synchronous training, the workers whose gradients make up each update
    round_steps: int = 1  # the steps that a `half_async` or `geo` worker takes between two pushes
    pause_after: int | None = None  # the batches after which workers are asked to stop

    def loss_scale(self, rows: int) -> float:
        return 1.0 if self.summed_loss else 1 / rows


class ParameterServer:
    """The RPC service that holds one shard of each embedding table and one span of the dense parameters.

    A lock lets one call at a time work on the rows. `threads` share that call's rows; None stands for all cores.
    """

    def __init__(self, threads: int | None = 1) -> None:
        load_kernels()
        self._threads = threads or usable_cores()
        self._parallel_for = partial(ThreadPool().parallel_for, self._threads)
        self._lock, self._dense_lock = threading.Lock(), threading.Lock()
        self._phases: dict[str, TablesAndTrackers] = {}
        self.begin("", PassSettings(), np.zeros((1, 0), np.float32), None)

    # The driver's calls.

    def open(self, peer: str, phase: str, *arguments: Any) -> None:
        """Create this server's shards for a phase, from the arguments of `create_tables`."""
        self._phases[phase] = create_tables(*arguments)

    def on_shard(self, peer: str, target: tuple[str, bool, int], method: str, *arguments: Any) -> Any:
        """Call a method of a table, or of its tracker. `target` is (phase, whether the tracker, table number)."""
        phase, is_tracker, number = target
        with self._lock:
            return getattr(self._phases[phase][is_tracker][number], method)(*arguments)

    def has_file(self, peer: str, path: str) -> bool:
        """Whether this server reaches a file that the driver has written."""
        with suppress(OSError, SlotrecError):
            return is_file(as_path(path))
        return False

    def write_shard(
        self, peer: str, target: tuple[str, bool, int], rows: slice, folder: str, tag: str | None, part: str
    ) -> dict[str, FileEntry]:
        with explain_os_errors(TrainingError, f"a server cannot write to {printable(folder)}", "Fix that, and resume."):
            return write_part(as_path(folder), tag, part, self.on_shard(peer, target, "dump", rows))

    def begin(self, peer: str, settings: PassSettings, dense: Floats, frozen: Mask | None) -> None:
        """Start or continue a pass. `dense` is [1 + states, span], and `frozen` masks the weights that do not train."""
        with self._lock:
            self._settings, self._dense = settings, np.array(dense, order="C")
            self._barrier = ElasticBarrier(settings.sync_workers)
            self._tables, self._trackers = self._phases.get(settings.phase, ([], []))
            self._frozen = None if frozen is None else (frozen, self._dense[0].copy())
            self._updates, self._batches, self._rows = settings.updates, 0, 0
            self._paused = False

    def pause(self, peer: str) -> None:
        self._paused = True

    def end(self, peer: str) -> tuple[Floats, int, int]:
        """Return the dense values, the total number of updates, and the rows trained on since `begin`."""
        with self._lock:
            return self._dense.copy(), self._updates, self._rows

    # The workers' calls.

    def pull(self, peer: str, keys: list[SparseRows], train: bool, dense: bool) -> tuple[list[Floats], Floats | None]:
        """Return the keys' weights, and if asked the dense ones. To `train` with eviction, the keys carry counts."""
        if train and any(tracker is not None for tracker in self._trackers):
            self._combine(peer, keys, self._admit)
        with self._lock:
            padded, parallel_for = [], self._parallel_for if self._threads > 1 else None
            for table, tracker, (ids, spaces, _) in zip(self._tables, self._trackers, keys, strict=True):
                pulled = table.pull(ids, spaces, create=train and tracker is None, parallel_for=parallel_for)
                padded.append(pulled.vectors[:, : table.group.width])
        weights = list(map(np.ascontiguousarray, padded))
        with self._dense_lock:
            return weights, self._dense[0].copy() if dense else None

    def push(self, peer: str, gradients: GradientShard) -> bool:
        """Apply gradients and return whether to pause. Synchronous workers all wait, and all get the same answer."""
        return self._combine(peer, gradients, self._apply)

    def push_dense(self, peer: str, gradient: Floats, rows: int) -> Floats:
        """Apply a dense gradient ahead of the same step's `push`, and return the new dense weights."""
        with self._dense_lock:
            self._update_dense(gradient, self._updates + 1, self._settings.loss_scale(rows))
            return self._dense[0].copy()

    def on_barrier(self, peer: str, method: str, worker: str | None = None) -> None:
        """Have the caller, or else `worker`, "join", "meet" or "leave" the barrier."""
        getattr(self._barrier, method)(worker or peer)

    def fetch(self, peer: str, keys: list[SparseRows]) -> list[tuple[Mask, Floats, Mask]]:
        """For `geo`, return for each table which keys have a row, those rows with states, and which are frozen."""
        self._admit([keys])
        with self._lock:
            replies = []
            for table, tracker, (ids, spaces, _) in zip(self._tables, self._trackers, keys, strict=True):
                rows = table.find(ids, spaces, create=tracker is None)
                existing = rows[rows >= 0]
                values = np.ascontiguousarray(table.rows.array.take(existing, axis=0)[:, HEADER:])
                replies.append((rows >= 0, values, existing < table.frozen_rows))
            return replies

    def push_delta(self, peer: str, deltas: GradientShard, checksums: list[I32]) -> tuple[Floats, bool]:
        """For `geo`, apply deltas, with base checksums for each table and then the dense span. Returns dense, pause."""
        settings, workers = self._settings, self._settings.workers
        with self._lock:
            for table, (ids, spaces, delta), base in zip(self._tables, deltas.tables, checksums, strict=False):
                rows = table.find(ids, spaces, create=False)
                if not (kept := rows >= 0).all():  # some were evicted after they were fetched
                    rows, delta, base = rows[kept], delta[kept], base[kept]
                values = table.rows.array.take(rows, axis=0)
                apply_delta(values[:, HEADER:], delta, base, table.group.width, settings.sparse_optimizer, workers)
                table.rows.array[rows] = values
            if deltas.batches:
                flat, width = self._dense.reshape(1, -1), self._dense.shape[1]
                apply_delta(flat, deltas.dense, checksums[-1], width, settings.dense_optimizer, workers)
            self._updates += deltas.batches
            return self._dense.copy(), self._count_and_check_pause(deltas)

    def _combine(self, peer: str, part: Any, function: Any) -> Any:
        """Call `function` once on the parts of all synchronous workers, or else at once on this worker's alone."""
        return self._barrier.meet(peer, part, function) if self._settings.sync_workers else function([part])

    def _admit(self, parts: list[list[SparseRows]]) -> None:
        with self._lock:
            for tracker, counts in zip(self._trackers, zip(*parts, strict=True), strict=True):
                if tracker is not None:
                    tracker.admit(*sum_by_key(counts, [1.0] * len(counts)))

    def _apply(self, parts: list[GradientShard]) -> bool:
        merged = merge_gradients(parts, self._settings.summed_loss, pad=True)
        optimizer, loss_scale = self._settings.sparse_optimizer, self._settings.loss_scale(merged.rows)
        with self._lock:
            self._updates += 1
            for table, (ids, spaces, gradient) in zip(self._tables, merged.tables, strict=True):
                self._update_rows(table, SparseRows(ids, spaces, gradient), optimizer, loss_scale)
            if merged.dense.size:
                with self._dense_lock:
                    self._update_dense(merged.dense, self._updates, loss_scale)
            return self._count_and_check_pause(merged)

    def _update_rows(self, table: EmbeddingTable, keys: SparseRows, optimizer: OptimizerConfig, scale: float) -> None:
        rows = np.empty(keys.ids.size, np.int32)

        def find(part: slice) -> None:  # again, as eviction may have moved the rows since they were pulled
            rows[part] = table.find(keys.ids[part], keys.spaces[part], create=False)

        self._parallel_for(find, rows.size)
        update = table.make_updater(PulledRows(keys.values, rows), keys.values[None], optimizer, self._updates, scale)
        self._parallel_for(lambda part: update(part.start, part.stop), rows.size)

    def _update_dense(self, gradient: Floats, step: int, loss_scale: float) -> None:
        if gradient.shape != self._dense[0].shape:
            raise ValueError("the gradient does not fit this server's span")
        optimizer = self._settings.dense_optimizer
        update_dense(optimizer, step, loss_scale, self._dense, gradient[None], slice(0, gradient.size))
        if self._frozen:
            np.copyto(self._dense[0], self._frozen[1], where=self._frozen[0])

    def _count_and_check_pause(self, applied: GradientShard) -> bool:
        self._batches += applied.batches
        self._rows += applied.rows
        return self._paused or (self._settings.pause_after is not None and self._batches >= self._settings.pause_after)


class ElasticBarrier:
    """A barrier whose members can join and leave at any time. Each round combines one value from every member."""

    def __init__(self, members: Iterable[str] = ()) -> None:
        self._lock, self._members = threading.Lock(), dict.fromkeys(members)
        self._arrived: dict[str, Any] = {}
        self._round: Future[Any] = Future()
        self._combine: Callable[[list[Any]], Any] = list

    def join(self, member: str) -> None:
        with self._lock:
            self._members[member] = None

    def leave(self, member: str) -> None:
        with self._lock:
            self._members.pop(member, None)
            self._arrived.pop(member, None)
            self._release_if_complete()

    def meet(self, member: str, part: Any = None, combine: Callable[[list[Any]], Any] = list) -> Any:
        """Wait for all members. `combine` runs once, on their parts in joining order, and all get its result."""
        with self._lock:
            self._members.setdefault(member)
            self._arrived[member], self._combine = part, combine
            current = self._round
            self._release_if_complete()
        return current.result()

    def _release_if_complete(self) -> None:
        if self._arrived and len(self._arrived) == len(self._members):
            parts, current = [self._arrived[member] for member in self._members], self._round
            self._arrived, self._round = {}, Future()
            try:
                current.set_result(self._combine(parts))
            except Exception as error:
                current.set_exception(error)
