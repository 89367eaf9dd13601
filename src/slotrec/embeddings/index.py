"""The hash index from keys to row numbers, and the kernels that initialise and gather rows."""

import mmap
import sys

import numpy as np

from slotrec.embeddings.memory import allocate_zeroed
from slotrec.kernels.jit import F32, I32, I64, F32x2, I32x2, helper, kernel
from slotrec.kernels.simd import (
    LANES,
    WORD_LANES,
    first_free_or_tagged,
    load,
    load_word,
    peek,
    poke,
    prefetch,
    round_to_lanes,
    shift_right,
    store,
    trailing_zeros,
    wrapping_add,
    wrapping_mul,
)

HEADER = 3  # 32-bit words at the start of a row: the id's two halves, and its space

_LOW = 0xFFFFFFFF
_PREFETCH = 24  # how many keys ahead memory is prefetched
_FIRST_SIZE, _MOVED_AT_ONCE = 1 << 10, 1 << 20
_SMALL_SIZE = 1 << 21  # below it an index grows fourfold, which saves rehashing and wastes little memory
_MIX_1, _MIX_2, _GOLDEN = (c - (1 << 64) for c in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 0x9E3779B97F4A7C15))


def padded_width(width: int) -> int:
    """Return the columns that a step gives each key's weights: whole SIMD vectors, but one for a single weight."""
    return 1 if width == 1 else round_to_lanes(width)


class HashIndex:
    """An open-addressing hash table with linear probing, from a key (id space, id) to a row number.

    An entry is (the top 32 bits of the key's hash) << 32 | (row + 1), or 0 if free. The key itself is in the row's
    header, which a lookup fetches anyway. An entry's own top bits give its first probe, so growing reads no rows.
    """

    def __init__(self) -> None:
        self._memory = allocate_zeroed(8 * _FIRST_SIZE)
        self._entries = np.frombuffer(self._memory, np.int64)

    def reserve(self, keys: int) -> None:
        """Grow to hold `keys` keys, at most three quarters full. Old pages are released as their entries move."""
        if 4 * keys <= 3 * (size := self._entries.size):
            return
        memory = allocate_zeroed(8 * max(keys * 4 // 3 + 1, size * 4 if size < _SMALL_SIZE else size * 8 // 5))
        grown = np.frombuffer(memory, np.int64)
        taken = np.zeros(grown.size // 64 + 1, np.int64)
        for start in range(0, size, _MOVED_AT_ONCE):
            part = self._entries[start : start + _MOVED_AT_ONCE]
            _rehash(part, grown, taken)  # entries keep their order, so the new pages are touched only gradually
            if sys.platform == "linux":
                self._memory.madvise(mmap.MADV_DONTNEED, 8 * start, part.nbytes)
        self._memory, self._entries = memory, grown

    def find(self, ids: I64, spaces: I32, rows: F32x2, size: int, create: bool) -> tuple[I32, int]:
        """Return each key's row number, and the new count of rows in use, which was `size`.

        An unknown key gets -1, or with `create` the next row; the caller must have reserved both index and `rows`.
        """
        found, (hashes, probes) = np.empty(ids.size, np.int32), np.empty((2, ids.size), np.int64)
        return found, _find(self._entries, rows.view(np.int32), size, create, ids, spaces, hashes, probes, found)


@helper
def _mix(value: int) -> int:
    """The SplitMix64 finaliser."""
    value = wrapping_mul(value ^ shift_right(value, 30), _MIX_1)
    value = wrapping_mul(value ^ shift_right(value, 27), _MIX_2)
    return value ^ shift_right(value, 31)


@helper
def _hash(key: int, space: int) -> int:
    return _mix(wrapping_add(key, wrapping_mul(space, _GOLDEN)))


@helper
def _first_probe(entry: int, size: int) -> int:
    return shift_right(wrapping_mul(shift_right(entry, 33), size), 31)


@helper
def _skip_other_keys(entries: I64, rows: I32x2, hashes: I64, probes: I64, i: int) -> None:
    """Advance key i's probe, without branches, to the entry that is likely to end its search, and fetch that row."""
    probe = peek(probes, i)
    if probe + WORD_LANES < entries.size:
        probe += first_free_or_tagged(entries, probe, peek(hashes, i))
    prefetch(rows, max((peek(entries, probe) & _LOW) - 1, 0) * rows.shape[1])
    poke(probes, i, probe)


@kernel
def _find(
    entries: I64, rows: I32x2, size: int, create: bool, ids: I64, spaces: I32, hashes: I64, probes: I64, found: I32
) -> int:
    """Each key passes three stages, `_PREFETCH` keys apart: fetching its entries, fetching its row, and the search."""
    stride = rows.shape[1]
    for i in range(ids.size):
        hashes[i] = _hash(ids[i], spaces[i])
        probes[i] = _first_probe(hashes[i], entries.size)
    for i in range(-2 * _PREFETCH, ids.size):
        if i + 2 * _PREFETCH < ids.size:
            prefetch(entries, peek(probes, i + 2 * _PREFETCH))
            prefetch(entries, peek(probes, i + 2 * _PREFETCH) + WORD_LANES - 1)
        if 0 <= i + _PREFETCH < ids.size:
            _skip_other_keys(entries, rows, hashes, probes, i + _PREFETCH)
        if i < 0:
            continue
        probe = peek(probes, i)
        while True:
            entry = peek(entries, probe)
            row = (entry & _LOW) - 1
            if entry == 0:
                if create:
                    row = size
                    size += 1
                    entries[probe] = (hashes[i] & ~_LOW) | size
                    rows[row, 0], rows[row, 1], rows[row, 2] = ids[i] & _LOW, ids[i] >> 32, spaces[i]
                break
            if (entry ^ hashes[i]) >> 32 == 0 and load_word(rows, row * stride) == ids[i] and rows[row, 2] == spaces[i]:
                break
            probe = probe + 1 if probe + 1 < entries.size else 0
        found[i] = row
    return size


@kernel
def _rehash(old: I64, new: I64, taken: I64) -> None:
    """Move entries from `old`, which is overwritten. `taken` has a bit for each of `new`, to avoid branches."""
    count = 0
    for i in range(old.size):
        entry = peek(old, i)
        poke(old, count, entry)
        count += entry != 0
    for i in range(count):
        probe = _first_probe(old[i], new.size)
        while True:
            word = probe >> 6
            probe += trailing_zeros(~shift_right(peek(taken, word), probe & 63))
            if probe >= new.size:
                probe = 0
            elif probe >> 6 == word:
                break
        poke(taken, word, peek(taken, word) | 1 << (probe & 63))
        poke(new, probe, old[i])


@kernel
def init_weights(rows: F32x2, headers: I32x2, positions: I32, seed: int, salts: I64, bounds: F32) -> None:
    """Draw rows[positions] uniformly from [-bound, bound), as a function of seed, key and column salt alone."""
    for row in positions:
        base = _mix(wrapping_add(_hash(load_word(headers, row * headers.shape[1]), headers[row, 2]), _mix(seed)))
        for d in range(salts.size):
            draw = _mix(wrapping_add(base, salts[d])) >> 40
            rows[row, HEADER + d] = np.float32(draw) * np.float32(2.0**-23) * bounds[d]


@kernel
def gather(rows: F32x2, found: I32, width: int, out: F32x2) -> None:
    """Copy the weights of the rows `found` to `out`, which has their `padded_width`. Row -1 gives zeros."""
    stride = rows.shape[1]
    for i in range(found.size):
        ahead = peek(found, min(i + _PREFETCH, found.size - 1)) * stride + HEADER
        prefetch(rows, ahead)
        prefetch(rows, ahead + width - 1)
        row = peek(found, i)
        if out.shape[1] == 1:
            out[i, 0] = peek(rows, row * stride + HEADER) if row >= 0 else 0
            continue
        for d in range(0, width, LANES):
            weights = load(rows, max(row, 0) * stride + HEADER + d, width - d if row >= 0 else 0)
            store(out, i * out.shape[1] + d, LANES, weights)
