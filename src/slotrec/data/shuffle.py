"""The shuffle buffer, and a kernel that gathers rows from a batch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotrec.core import Batch, Ragged
from slotrec.kernels.jit import F32, I64, F32x2, kernel
from slotrec.kernels.simd import LANES, load, peek, prefetch, store

_NO_WEIGHTS = np.empty(0, np.float32)
_ONE_ID_A_BAG = np.empty(0, np.int64)  # stands in for a window's offsets while they are 0, 1, 2, ...
_PREFETCH_ROWS = 4


class ShuffleWindow:
    """A shuffle buffer of concatenated blocks. It is reused after `clear`, because fresh memory is slow to get."""

    def __init__(self, expected_rows: int) -> None:
        self._expected_rows = expected_rows
        self._arrays: dict[str, NDArray[Any]] = {}
        self._rows: Batch | None = None
        self._order = np.arange(0)

    def __len__(self) -> int:
        return 0 if self._rows is None else len(self._rows)

    def clear(self) -> None:
        self._rows = None

    def add(self, block: Batch) -> None:
        present = self._rows
        if present is None:
            self._rows = block  # not copied, unless a second one comes
            return
        headroom = 1.25 * min(self._expected_rows / max(len(present) + len(block), 1) + 1, 64)

        def joined(name: str, first: NDArray[Any], second: NDArray[Any], shift: int = 0) -> NDArray[Any]:
            array, size = self._arrays.get(name), len(first) + len(second)
            if array is None or len(array) < size:
                array = self._arrays[name] = np.empty((int(size * headroom), *first.shape[1:]), first.dtype)
            if first.base is not array:
                array[: len(first)] = first
            if shift:
                np.add(second, shift, out=array[len(first) : size])
            else:
                array[len(first) : size] = second
            return array[:size]

        old, new, weights = present.ids, block.ids, None
        if old.weights is not None or new.weights is not None:
            weights = joined("weights", old.weights_or_ones, new.weights_or_ones)
        if weights is None and _has_one_id_a_bag(new) and (old.offsets is _ONE_ID_A_BAG or _has_one_id_a_bag(old)):
            offsets = _ONE_ID_A_BAG
        else:
            old_offsets = np.arange(old.values.size + 1) if old.offsets is _ONE_ID_A_BAG else old.offsets
            offsets = joined("offsets", old_offsets, new.offsets[1:], old.values.size)
        ids = Ragged(joined("ids", old.values, new.values), offsets, weights)
        dense, labels = joined("dense", present.dense, block.dense), joined("labels", present.labels, block.labels)
        metadata = {key: joined(f"metadata {key}", present.metadata[key], new) for key, new in block.metadata.items()}
        self._rows = Batch(block.schema, ids, dense, labels, metadata)

    def set_order(self, seed: tuple[int, ...] | None) -> None:
        """Fix the order of the rows: shuffled, or without a `seed` as they were added."""
        self._order = np.random.default_rng(seed).permutation(len(self)) if seed else np.arange(len(self))

    def cut(self, start: int, stop: int) -> Batch:
        """Return a copy of the rows `start:stop` in the fixed order. The copy outlives the window."""
        window, rows = self._rows, self._order[start:stop]
        assert window is not None
        if window.ids.offsets is not _ONE_ID_A_BAG:
            return take_rows(window, rows)
        values = window.ids.values.reshape(len(window), len(window.schema.sparse)).take(rows, axis=0).ravel()
        return _with_other_columns(
            window, rows, Ragged(values, np.arange(values.size + 1)), window.dense.take(rows, axis=0)
        )


def _has_one_id_a_bag(ids: Ragged) -> bool:
    return ids.values.size == len(ids) and bool((ids.offsets[1:] > ids.offsets[:-1]).all())


def _with_other_columns(batch: Batch, rows: NDArray[np.int64], ids: Ragged, dense: F32x2) -> Batch:
    metadata = {name: column[rows] for name, column in batch.metadata.items()}
    return Batch(batch.schema, ids, dense, batch.labels.take(rows, axis=0), metadata)


def take_rows(batch: Batch, rows: NDArray[np.int64]) -> Batch:
    ids, slots = batch.ids, len(batch.schema.sparse)
    if (size := _count_ids(rows, len(batch), slots, ids.offsets)) < 0:
        raise IndexError("a row is outside the batch")
    values, offsets = np.empty(size, np.int64), np.empty(rows.size * slots + 1, np.int64)
    weights = None if ids.weights is None else np.empty(size, np.float32)
    dense = np.empty((rows.size, batch.dense.shape[1]), np.float32)
    _take(
        rows, slots, ids.values, ids.offsets, _NO_WEIGHTS if ids.weights is None else ids.weights, batch.dense,
        values, offsets, _NO_WEIGHTS if weights is None else weights, dense,
    )  # fmt: skip
    return _with_other_columns(batch, rows, Ragged(values, offsets, weights), dense)


@kernel
def _count_ids(rows: I64, batch_rows: int, slots: int, offsets: I64) -> int:
    """Count the ids in `rows`, or return -1 if a row is outside the batch."""
    size = 0
    for row in rows:
        if not 0 <= row < batch_rows:
            return -1
        size += peek(offsets, (row + 1) * slots) - peek(offsets, row * slots)
    return size


@kernel
def _take(
    rows: I64, slots: int, values: I64, offsets: I64, weights: F32, dense: F32x2,
    out_values: I64, out_offsets: I64, out_weights: F32, out_dense: F32x2,
) -> None:  # fmt: skip
    """Copy the ids, weights and dense values of `rows` to the `out_` arrays, prefetching the rows to come."""
    width, last = dense.shape[1], rows.size - 1
    used = out_offsets[0] = 0
    for i in range(rows.size):
        far, near = peek(rows, min(i + 2 * _PREFETCH_ROWS, last)), peek(rows, min(i + _PREFETCH_ROWS, last))
        for line in range(0, min(slots, 64) + 8, 8):
            prefetch(offsets, far * slots + line)
        for line in range(0, min(width, 128) + LANES, LANES):
            prefetch(dense, near * width + line)
        start = peek(offsets, near * slots)
        for line in range(start, min(peek(offsets, (near + 1) * slots), start + 64) + 8, 8):
            prefetch(values, line)

        row = peek(rows, i)
        start = peek(offsets, row * slots)
        length = peek(offsets, (row + 1) * slots) - start
        ends, taken = out_offsets[i * slots + 1 :], out_values[used:]
        for slot in range(slots):
            ends[slot] = peek(offsets, row * slots + 1 + slot) - start + used
        for j in range(length):
            taken[j] = peek(values, start + j)
        for j in range(0, length if weights.size else 0, LANES):
            store(out_weights, used + j, length - j, load(weights, start + j, length - j))
        for j in range(0, width, LANES):
            store(out_dense, i * width + j, width - j, load(dense, row * width + j, width - j))
        used += length
