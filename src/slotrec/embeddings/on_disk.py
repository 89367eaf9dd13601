"""An embedding table whose rows are in a file, with the most recently used ones cached in memory.

The file is read and written by system calls. Mapping it is far slower: to write a changed page back, the system must
interrupt every core, and it writes the frequent rows' pages again and again.
"""

import os
import tempfile
import threading
import weakref
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from slotrec.core import TrainingError
from slotrec.core.cpu_count import usable_memory
from slotrec.core.errors import explain_os_errors
from slotrec.core.messages import printable
from slotrec.embeddings.group import TableGroup
from slotrec.embeddings.index import HEADER
from slotrec.embeddings.rows import KeyedRows
from slotrec.embeddings.table import EmbeddingTable, PulledRows
from slotrec.kernels.jit import I32, I64, F32x2
from slotrec.kernels.threads import ParallelFor

SEGMENT_BYTES = 1 << 20

_EVICTED_SHARE = 1 / 16  # of the cache at a time, so that finding the oldest rows costs little
_MAX_FILL = 2 / 3  # of the file. Below it, holes are filled before the file grows
_LINE, _RECORD = HEADER, HEADER + 1  # a key's columns: its line in the cache and its record in the file, from 1, or 0


def cache_bytes(tables: int) -> int:
    """Return the size of each table's cache. Together they take an eighth of the memory that the process may use."""
    return usable_memory() // (8 * max(tables, 1))


class RecordFile:
    """Records of `width` floats in a nameless file in `folder`, which goes with the process.

    A record is never changed: it is freed, and another is written. So every write is of a whole segment.
    """

    def __init__(self, folder: Path, width: int) -> None:
        self._folder, self._width = folder, width
        with self._explaining_errors():
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        self._per_segment = max(SEGMENT_BYTES // (4 * width), 1)
        self._is_free = np.empty((0, self._per_segment), bool)  # [segments, records], with spare segments at the end
        self._free_counts = np.empty(0, np.int64)  # of each segment in the file

    def read(self, records: I64) -> F32x2:
        """Read ascending records. All are requested first, so that the disk fetches them side by side."""
        values, size, file = np.empty((records.size, self._width), np.float32), 4 * self._width, self._file.fileno()
        starts = np.flatnonzero((np.diff(records, prepend=-2) != 1) | (records % self._per_segment == 0))
        edges = (np.append(starts, records.size) * size).tolist()
        runs = list(zip((records[starts] * size).tolist(), edges, edges[1:], strict=False))
        with self._explaining_errors(), values.view(np.uint8).ravel().data as data:
            for offset, start, stop in runs:
                os.posix_fadvise(file, offset, stop - start, os.POSIX_FADV_WILLNEED)
            for offset, start, stop in runs:
                os.preadv(file, [data[start:stop]], offset)
        return values

    def write(self, values: F32x2) -> I64:
        """Store some rows, and return their records."""
        records, done = np.empty(len(values), np.int64), 0
        while done < len(values):
            number = self._segment_to_fill()
            first, is_free = number * self._per_segment, self._is_free[number]
            holes = np.flatnonzero(is_free)[: len(values) - done]
            whole = np.arange(first, first + self._per_segment)
            segment = np.zeros((whole.size, self._width), np.float32) if is_free.all() else self.read(whole)
            segment[holes], records[done : done + holes.size] = values[done : done + holes.size], first + holes
            self._write_at(segment, first * 4 * self._width)
            is_free[holes], done = False, done + holes.size
            self._free_counts[number] -= holes.size
        return records

    def free(self, records: I64) -> None:
        self._is_free.ravel()[records] = True
        np.add.at(self._free_counts, records // self._per_segment, 1)

    def _segment_to_fill(self) -> int:
        """Return the emptiest segment, or a new one if none is worth rewriting."""
        count = self._free_counts.size
        if (
            count
            and self._free_counts[emptiest := int(self._free_counts.argmax())] > (1 - _MAX_FILL) * self._per_segment
        ):
            return emptiest
        if count == len(self._is_free):
            self._is_free = np.concatenate([self._is_free, np.ones((count // 4 + 1, self._per_segment), bool)])
        self._free_counts = np.append(self._free_counts, self._per_segment)
        return count

    def _write_at(self, values: F32x2, offset: int) -> None:
        data = values.view(np.uint8).ravel()
        with self._explaining_errors():
            while data.size:  # a write that fills the disk is cut short, and the next one raises
                written = os.pwrite(self._file.fileno(), data.data, offset)
                data, offset = data[written:], offset + written

    def _explaining_errors(self) -> AbstractContextManager[None]:
        problem = f"the embedding tables cannot be kept in {printable(str(self._folder))}"
        return explain_os_errors(TrainingError, problem, "Free some space there, or name another table_path.")


class DiskTable(EmbeddingTable):
    """A table that may outgrow the memory. Its `rows` hold only each key, and where the key's values are."""

    def __init__(self, group: TableGroup, states: tuple[str, ...], seed: int, folder: Path, cache_bytes: int) -> None:
        self._folder, self._cache_bytes, self._lock = folder, cache_bytes, threading.Lock()
        super().__init__(group, states, seed)

    def clear(self) -> None:
        self.rows, self._file = KeyedRows(self.group.name, 2), RecordFile(self._folder, self.row_size)
        self._cache = np.zeros((max(self._cache_bytes // (4 * self.row_size), 1), self.row_size), np.float32)
        self._row_of_line = np.empty(0, np.int32)  # -1 if free. These arrays grow with the part of the cache in use
        self._last_used, self._free_lines, self._clock = np.empty(0, np.int64), np.empty(0, np.int64), 0
        self.freeze((), 0)

    def pull(self, ids: I64, spaces: I32, *, create: bool, parallel_for: ParallelFor | None = None) -> PulledRows:
        with self._lock:  # even reading changes the cache, so there is no use for `parallel_for`
            return super().pull(ids, spaces, create=create)

    def retain(self, kept: NDArray[np.bool_]) -> None:
        places = self._places[: len(self)]
        records = places[~kept, _RECORD].astype(np.int64)
        self._file.free(records[records > 0] - 1)
        new_numbers = np.append(np.where(kept, np.cumsum(kept) - 1, -1), -1).astype(np.int32)
        self._row_of_line = new_numbers[self._row_of_line]
        self._free_lines = np.flatnonzero(self._row_of_line < 0)
        super().retain(kept)

    def _locate(self, rows: I32, to_change: bool = False) -> tuple[F32x2, I32]:
        """Bring the rows into the cache. A row that is to change gives up its record, and gets another when evicted."""
        places, existing = self._places, rows[rows >= 0]
        lines = places[existing, _LINE]
        self._clock += 1
        self._last_used[lines[lines > 0] - 1] = self._clock
        if (missing := np.unique(existing[lines == 0])).size:
            self._load(missing)
        if to_change:
            self.rows.mark(rows)
            stored = np.unique(existing[places[existing, _RECORD] > 0])
            self._file.free(places[stored, _RECORD].astype(np.int64) - 1)
            places[stored, _RECORD] = 0
        return self._cache, np.where(rows >= 0, places[rows, _LINE].view(np.int32) - 1, -1)

    def _select(self, part: slice | I64) -> F32x2:
        rows = np.arange(*part.indices(len(self))) if isinstance(part, slice) else part
        cache, lines = self._locate(rows.astype(np.int32))
        return cache[lines]

    @property
    def _places(self) -> NDArray[np.uint32]:
        return self.rows.array.view(np.uint32)

    def _load(self, rows: I32) -> None:
        """Give each row a line, with its record, or with its key and zeros if it is new."""
        if rows.size > self._free_lines.size:
            self._make_room(rows.size - self._free_lines.size)
        lines, self._free_lines = np.split(self._free_lines, [rows.size])
        records = self._places[rows, _RECORD].astype(np.int64) - 1
        order = np.argsort(records)
        new, stored = np.split(order, [np.count_nonzero(records < 0)])
        self._cache[lines[stored]] = self._file.read(records[stored])
        self._cache[lines[new]] = 0
        self._cache.view(np.uint32)[lines[new], :HEADER] = self._places[rows[new], :HEADER]
        self._places[rows, _LINE], self._row_of_line[lines], self._last_used[lines] = lines + 1, rows, self._clock

    def _make_room(self, wanted: int) -> None:
        """Free `wanted` more lines. The cache outgrows its size only if one request needs more than it has."""
        in_use = self._row_of_line.size
        more = min(max(wanted, in_use), len(self._cache) - in_use)
        if more < wanted:
            more = max(more, wanted - self._evict(max(wanted, int(_EVICTED_SHARE * in_use))))
        if (beyond := in_use + more - len(self._cache)) > 0:
            self._cache = np.pad(self._cache, ((0, beyond), (0, 0)))
        self._row_of_line = np.pad(self._row_of_line, (0, more), constant_values=-1)
        self._last_used = np.pad(self._last_used, (0, more))
        self._free_lines = np.flatnonzero(self._row_of_line < 0)

    def _evict(self, count: int) -> int:
        """Free the `count` least recently used lines, but none of the current request's. Return how many were freed."""
        idle = np.flatnonzero((self._last_used < self._clock) & (self._row_of_line >= 0))
        if count < idle.size:
            idle = idle[np.argpartition(self._last_used[idle], count)[:count]]
        lines = idle[np.argsort(self._row_of_line[idle])]  # rows that are neighbours stay so in the file
        rows = self._row_of_line[lines]
        changed = self._places[rows, _RECORD] == 0
        self._places[rows[changed], _RECORD] = self._file.write(self._cache[lines[changed]]) + 1
        self._places[rows, _LINE], self._row_of_line[lines] = 0, -1
        return lines.size
