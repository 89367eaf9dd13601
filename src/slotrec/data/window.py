"""Picking rows, in any order, from the blocks of a shuffle window."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from slotrec.core import Batch, Ragged
from slotrec.core.kernels import F32, I64, F32x2, kernel
from slotrec.core.simd import LANES, load, peek, prefetch, store

_NO_WEIGHTS = np.empty(0, np.float32)
_AHEAD = 4


class Window:
    """Some blocks of rows, in file order or, given a generator, shuffled."""

    def __init__(self, blocks: Sequence[Batch], generator: np.random.Generator | None) -> None:
        self._rows = Batch.concat(blocks)
        self._order = generator.permutation(len(self._rows)) if generator else np.arange(len(self._rows))

    def __len__(self) -> int:
        return self._order.size

    def cut(self, start: int, stop: int) -> Batch:
        return take_rows(self._rows, self._order[start:stop])


def take_rows(batch: Batch, rows: NDArray[np.int64]) -> Batch:
    ids, slots = batch.ids, len(batch.schema.sparse)
    size = int((ids.offsets[(rows + 1) * slots] - ids.offsets[rows * slots]).sum())
    values, offsets = np.empty(size, np.int64), np.empty(rows.size * slots + 1, np.int64)
    weights = None if ids.weights is None else np.empty(size, np.float32)
    dense = np.empty((rows.size, batch.dense.shape[1]), np.float32)
    _take(
        rows, slots, ids.values, ids.offsets, _NO_WEIGHTS if ids.weights is None else ids.weights, batch.dense,
        values, offsets, _NO_WEIGHTS if weights is None else weights, dense,
    )  # fmt: skip
    return Batch(batch.schema, Ragged(values, offsets, weights), dense, batch.labels[rows])


@kernel
def _take(
    rows: I64, slots: int, values: I64, offsets: I64, weights: F32, dense: F32x2,
    out_values: I64, out_offsets: I64, out_weights: F32, out_dense: F32x2,
) -> None:  # fmt: skip
    width, last = dense.shape[1], rows.size - 1
    used = out_offsets[0] = 0
    for i in range(rows.size):
        far, near = peek(rows, min(i + 2 * _AHEAD, last)), peek(rows, min(i + _AHEAD, last))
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
