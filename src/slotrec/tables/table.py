"""A collision-free, growing table."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotrec.core import TrainingError
from slotrec.core.kernels import aligned_empty
from slotrec.core.simd import padded
from slotrec.tables.group import TableGroup, name_hash
from slotrec.tables.index import HEADER, MOST_ROWS, Index, gather, initialise
from slotrec.tables.optimizers import Rule, update_rows
from slotrec.tables.storage import RowStorage


@dataclass(frozen=True, slots=True)
class Pulled:
    """vectors: a copy of each key's weights, padded to whole SIMD vectors. rows: where they lie, or -1."""

    vectors: NDArray[np.float32]
    rows: NDArray[np.int32]


class Table:
    """The rows of one `TableGroup`: key, weights and optimiser states side by side.

    Only one thread may create rows, and no other may use the table meanwhile. Any number may
    pull without creating, or push disjoint parts.
    """

    def __init__(self, group: TableGroup, states: tuple[str, ...], seed: int) -> None:
        self.group, self.states, self._seed = group, states, seed
        self._l1, self._l2 = group.per_column("l1"), group.per_column("l2")
        self._spreads = group.per_column("init_std") * np.float32(math.sqrt(3))
        self._salts = np.concatenate([(name_hash(n) << 32) + np.arange(spec.dim) for n, spec in group.specs.items()])
        self.clear()

    def __len__(self) -> int:
        return self._size

    def clear(self) -> None:
        self._size = 0
        self._index = Index()
        self._storage = RowStorage(HEADER + self.group.width * (1 + len(self.states)))

    def pull(self, ids: NDArray[np.int64], spaces: NDArray[np.int32], *, create: bool) -> Pulled:
        """The weights of these keys. An unknown key gets a new row if `create`, and otherwise reads as zeros."""
        rows = self._find(ids, spaces, create)
        vectors = aligned_empty(ids.size, padded(self.group.width))
        gather(self._storage.array, rows, self.group.width, vectors)
        return Pulled(vectors, rows)

    def push(
        self, pulled: Pulled, gradients: NDArray[np.float32], part: slice, rule: Rule, step: int, loss_scale: float
    ) -> None:
        """Update `part` of the rows that a creating `pull` gave. gradients: [threads, *pulled.vectors.shape]."""
        if gradients.shape[1:] != pulled.vectors.shape or rule.states != self.states or part.stop > pulled.rows.size:
            raise ValueError("the gradients or the optimiser do not fit the pulled rows")
        rows = self._storage.array
        update_rows(rule, step, loss_scale, rows, HEADER, pulled.rows, gradients, part, self._l1, self._l2)

    def dump(self, part: slice = slice(None)) -> dict[str, NDArray[Any]]:
        """Copies of some rows: "ids", "spaces", and "TABLE/weights" and "TABLE/STATE" for each table."""
        rows = self._storage.array[: self._size][part]
        header = rows[:, :HEADER].view(np.int32)
        arrays: dict[str, NDArray[Any]] = {
            "ids": header[:, :2].copy().view(np.int64).ravel(),
            "spaces": header[:, 2].copy(),
        }
        return arrays | {name: rows[:, columns].copy() for name, columns in self._layout().items()}

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Add or overwrite the rows of a `dump`. What it lacks keeps its first value."""
        rows = self._find(np.array(arrays["ids"]), np.array(arrays["spaces"]), create=True)
        for name, columns in self._layout().items():
            if name in arrays:
                self._storage.array[rows, columns] = arrays[name]

    def _layout(self) -> dict[str, slice]:
        starts = {part: HEADER + i * self.group.width for i, part in enumerate(("weights", *self.states))}
        return {
            f"{table}/{part}": slice(start + columns.start, start + columns.stop)
            for table, columns in self.group.columns.items()
            for part, start in starts.items()
        }

    def _find(self, ids: NDArray[np.int64], spaces: NDArray[np.int32], create: bool) -> NDArray[np.int32]:
        if ids.shape != spaces.shape:
            raise ValueError("each id needs one space")
        before = self._size
        if create:
            if before + ids.size > MOST_ROWS:
                raise TrainingError(f"table {self.group.name} has reached its limit of {MOST_ROWS:,} rows.")
            self._index.reserve(before + ids.size)
            self._storage.reserve(before + ids.size)
        array = self._storage.array
        rows, size = self._index.find(ids, spaces, array, before, create)
        if size > before:
            initialise(array, array.view(np.int32), before, size, self._seed, self._salts, self._spreads)
            self._size = size
        return rows
