"""The embedding table used in training: it grows with new ids, and no two ids share a row."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slotrec.embeddings.group import TableGroup, name_hash
from slotrec.embeddings.index import HEADER, gather, init_weights, padded_width
from slotrec.embeddings.optimizers import ROW_SQUARES, OptimizerConfig, RowUpdater, row_updater
from slotrec.embeddings.rows import KeyedRows
from slotrec.kernels.jit import I32, I64, U8, F32x2, F32x3, aligned_empty
from slotrec.kernels.threads import ParallelFor

NO_FLAGS = np.empty(0, np.uint8)


class PulledRows(NamedTuple):
    """The result of `EmbeddingTable.pull`."""

    vectors: F32x2  # a copy of each key's weights, in `padded_width` columns
    rows: I32  # each key's row number, or -1


class EmbeddingTable:
    """The rows of one `TableGroup`. A row holds its key, its weights and the optimiser's states side by side.

    While a thread creates rows, no other may use the table. Many may pull without creating, or update disjoint rows.
    """

    def __init__(self, group: TableGroup, states: tuple[str, ...], seed: int) -> None:
        self.group, self.states, self._seed = group, states, seed
        # [3, width]: each column's L1, its L2, and 1 if it is frozen.
        self.penalties = np.stack([group.per_column("l1"), group.per_column("l2"), np.zeros(group.width, np.float32)])
        self._init_bounds = group.per_column("init_std") * np.float32(math.sqrt(3))
        self._salts = np.concatenate([(name_hash(n) << 32) + np.arange(spec.dim) for n, spec in group.specs.items()])
        self._ends = np.array([columns.stop for columns in group.columns.values()], np.int32)
        self.row_size = max(columns.stop for columns in self._layout().values())  # in floats, with the key
        self.clear()

    def __len__(self) -> int:
        return len(self.rows)

    def clear(self) -> None:
        self.rows = KeyedRows(self.group.name, self.row_size - HEADER)
        self.freeze((), 0)

    def freeze(self, names: Collection[str], rows: int) -> None:
        """Stop training the named tables' weights in the first `rows` rows. Rows that are added later still train."""
        self.frozen = [name for name in self.group.specs if name in names]
        self.frozen_rows = rows if self.frozen else 0
        self.penalties[2] = [name in self.frozen for name, spec in self.group.specs.items() for _ in range(spec.dim)]

    def find(self, ids: I64, spaces: I32, create: bool) -> I32:
        """Return each key's row number. An unknown key gets a new, initialised row if `create`, and otherwise -1."""
        old_size = len(self)
        found = self.rows.find(ids, spaces, create)
        if len(self) > old_size:
            self._initialise(np.arange(old_size, len(self), dtype=np.int32))
        return found

    def pull(self, ids: I64, spaces: I32, *, create: bool, parallel_for: ParallelFor | None = None) -> PulledRows:
        """Copy out the keys' weights. An unknown key gets a new row if `create`, and otherwise reads as zeros.

        With `parallel_for`, several threads read and initialise rows. Only the calling thread adds keys to the index.
        """
        vectors = aligned_empty(ids.size, padded_width(self.group.width))
        if parallel_for is None:
            rows = self.find(ids, spaces, create)
            gather(*self._locate(rows), self.group.width, vectors)
            return PulledRows(vectors, rows)

        def read(part: slice) -> None:
            rows[part] = self.rows.find(ids[part], spaces[part], create=False)
            gather(self.rows.array, rows[part], self.group.width, vectors[part])

        def initialise(part: slice) -> None:
            created = rows[new[part]]
            self._initialise(created)
            gather(self.rows.array, created, self.group.width, fresh := aligned_empty(created.size, vectors.shape[1]))
            vectors[new[part]] = fresh

        rows = np.empty(ids.size, np.int32)
        parallel_for(read, ids.size)
        if create and (new := np.flatnonzero(rows < 0)).size:
            rows[new] = self.rows.find(ids[new], spaces[new], create=True)
            parallel_for(initialise, new.size)
        return PulledRows(vectors, rows)

    def vectors(self, ids: I64, spaces: I32) -> F32x2:
        """Return the keys' weights as [keys, width], with zeros for an unknown key."""
        return np.ascontiguousarray(self.pull(ids, spaces, create=False).vectors[:, : self.group.width])

    def has(self, ids: I64, spaces: I32) -> NDArray[np.bool_]:
        return self.find(ids, spaces, create=False) >= 0

    def make_updater(
        self,
        pulled: PulledRows,
        gradients: F32x3,
        optimizer: OptimizerConfig,
        step: int,
        loss_scale: float,
        used: U8 = NO_FLAGS,
    ) -> RowUpdater:
        """Return a function of (start, stop) that updates that range of the pulled rows; threads take a range each.

        `gradients` is [threads, *pulled.vectors.shape]. Drop the function before the table grows.
        `used` flags the [threads * keys] gradients that count, and may be empty if all do.
        """
        if gradients.shape[1:] != pulled.vectors.shape or optimizer.states != self.states:
            raise ValueError("the gradients or the optimiser do not fit the pulled rows")
        is_frozen = (pulled.rows < self.frozen_rows).view(np.uint8) if self.frozen_rows else NO_FLAGS
        targets = *self._locate(pulled.rows, to_change=True), gradients, used, is_frozen
        return row_updater(optimizer, step, loss_scale, self.penalties, self._ends, *targets)

    def dump(self, part: slice | I64 = slice(None)) -> dict[str, NDArray[Any]]:
        """Return copies of some rows: "ids", "spaces", and "TABLE/weights" and "TABLE/STATE" for each table."""
        rows = self._select(part)
        ids, spaces = self.rows.keys(part)
        return {"ids": ids, "spaces": spaces, **{name: rows[:, span].copy() for name, span in self._layout().items()}}

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Add or overwrite the rows of a `dump`. Columns that the dump lacks keep their initial values."""
        rows = self.find(np.array(arrays["ids"]), np.array(arrays["spaces"]), create=True)
        array, positions = self._locate(rows, to_change=True)
        for name, columns in self._layout().items():
            if name in arrays:
                array[positions, columns] = arrays[name]

    def retain(self, kept: NDArray[np.bool_]) -> None:
        """Drop the rows that are not `kept`. The others are numbered anew, in their old order."""
        self.rows.retain(kept)

    def _initialise(self, rows: I32) -> None:
        array, positions = self._locate(rows)
        init_weights(array, array.view(np.int32), positions, self._seed, self._salts, self._init_bounds)

    def _locate(self, rows: I32, to_change: bool = False) -> tuple[F32x2, I32]:
        """Return an array that holds the rows until the next call, and their positions in it. Row -1 stays -1."""
        if to_change:
            self.rows.mark(rows)
        return self.rows.array, rows

    def _select(self, part: slice | I64) -> F32x2:
        return self.rows.array[: len(self)][part]

    def _layout(self) -> dict[str, slice]:
        """Map each array of a `dump` to its columns in a row."""
        layout = {}
        for number, (table, columns) in enumerate(self.group.columns.items()):
            for block, part in enumerate(("weights", *self.states)):
                offset = HEADER + block * self.group.width
                start, stop = (number, number + 1) if part == ROW_SQUARES else (columns.start, columns.stop)
                layout[f"{table}/{part}"] = slice(offset + start, offset + stop)
        return layout
