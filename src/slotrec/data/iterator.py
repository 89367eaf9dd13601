"""One pass over a dataset's files: parsed blocks fill shuffle windows, and batches are cut from the windows."""

import time
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace

from slotrec.core import Batch, DataError
from slotrec.core.messages import quote
from slotrec.core.prefetch import prefetch
from slotrec.data.checks import ReadChecker
from slotrec.data.shuffle import ShuffleWindow
from slotrec.data.source import IteratorState, ReadOrder
from slotrec.data.stats import ReadStats

NOT_REPRODUCIBLE = (
    "its reader or command gave other rows, or another order, for the same input.\n"
    "Make them depend on the input and the seed alone, and leave shuffling to shuffle_buffer."
)

_BLOCKS_AHEAD = 4  # without shuffling, each block is a window


@dataclass(frozen=True, slots=True)
class _ReadPosition:
    """The state of a `FileIterator`. Resuming parses the current window again. The field names are stored keys."""

    turn: int = 0  # the window's first split, as an index into the pass's order of splits
    piece: int = 0  # the window's first block within that split
    window: int = 0  # the window's number, which seeds its shuffle
    offset: int = 0  # the rows already taken from the window
    before: ReadStats = field(default_factory=ReadStats)  # of all blocks before the window
    digest: int = 0  # `ReadStats.digest` at the window's end

    def to_state(self) -> IteratorState:
        """Return `asdict(self)` without its slow deep copies."""
        own, before = ({name: getattr(each, name) for name in each.__slots__} for each in (self, self.before))
        return own | {"before": before}


class FileIterator(Iterator[Batch]):
    """The `BatchIterator` of a `FileSource`. With several threads, parsing and shuffling run ahead of the caller."""

    def __init__(self, checker: ReadChecker, order: ReadOrder, threads: int, split_range: slice | None) -> None:
        self._checker = checker
        self._data = data = checker.data
        self._order, self._split_range = data.effective_order(order), split_range
        # The kernels parse faster than any model trains, so more parser threads would only delay the training step.
        parsers = threads if data.converter else threads // 2
        self._windows_ahead = 0 if threads == 1 else 1 if self._order.shuffle_buffer else _BLOCKS_AHEAD
        # A single parser of plain text needs no thread beside the one that fills the windows.
        is_plain = not data.converter and all(file.is_plain_text for file in data.files)
        self._workers = 0 if threads == 1 or (parsers == 1 and is_plain) else parsers
        self.expected_rows = checker.rows
        self._free_windows: list[ShuffleWindow] = []
        self._seconds = {"parse": 0.0, "join": 0.0, "cut": 0.0}  # only one thread writes each
        self._batches = self._cut_batches()
        self.set_state(_ReadPosition().to_state())

    def __next__(self) -> Batch:
        return next(self._batches)

    def get_state(self) -> IteratorState:
        return self._state

    def set_state(self, state: IteratorState) -> None:
        self._state, self._start = state, _ReadPosition(**{**state, "before": ReadStats(**state["before"])})
        self.stats = self._start.before

    @property
    def seconds(self) -> float:
        return sum(self._seconds.values())

    def close(self) -> None:
        self._batches.close()

    def _cut_batches(self) -> Generator[Batch]:
        """Yield the batches. One batch may take the last rows of a window and the first rows of the next."""
        parts: list[Batch] = []
        rows, offset = 0, self._start.offset
        with closing(prefetch(self._fill_windows(), depth=self._windows_ahead)) as windows, closing(self._data):
            for window, window_state in windows:
                size = len(window) if self._data.keeps_batches else self._checker.batch_size
                while offset < len(window):
                    started = time.thread_time()
                    parts.append(window.cut(offset, offset + size - rows))
                    offset += len(parts[-1])
                    rows += len(parts[-1])
                    self._state = {**window_state, "offset": offset}
                    self._seconds["cut"] += time.thread_time() - started
                    if rows == size:
                        yield Batch.concat(parts)
                        parts, rows = [], 0
                offset = 0
                window.clear()
                self._free_windows.append(window)
        if self._split_range is None:
            self._checker.check_pass(self.stats, self._order)
        if parts and not self._order.drop_last:
            yield Batch.concat(parts)

    def _fill_windows(self) -> Iterator[tuple[ShuffleWindow, IteratorState]]:
        """Yield windows of consecutive blocks with at least `shuffle_buffer` rows, each with the state at its start."""
        data, order, start = self._data, self._order, self._start
        splits = data.split_order(order)[self._split_range or slice(None)]
        turns = ((turn, int(splits[turn])) for turn in range(start.turn, splits.size))
        seed = order.seed, 0 if data.cache else order.epoch  # cached blocks serve every epoch
        window: ShuffleWindow | None = None
        with closing(data.blocks.read(turns, start.piece, self._workers, seed)) as blocks, closing(data):
            for parsed in blocks:
                if window is None:
                    start = replace(start, turn=parsed.turn, piece=parsed.piece, before=self.stats)
                    window = self._free_windows.pop() if self._free_windows else ShuffleWindow(order.shuffle_buffer)
                self._seconds["parse"] += parsed.seconds
                block = data.finish_block(parsed.block, int(splits[parsed.turn]), parsed.piece, self.stats.rows)
                self.stats = self._checker.check_block(block, self.stats)
                if self._checker.rows is None and data.has_even_splits:
                    self.expected_rows = self.stats.used_rows * len(data.splits) // (parsed.turn + 1)
                started = time.thread_time()
                window.add(block.rows)
                self._seconds["join"] += time.thread_time() - started
                if len(window) >= max(order.shuffle_buffer, 1):
                    yield self._shuffle(window, start)
                    window, start = None, replace(start, window=start.window + 1)
        if window is not None:
            yield self._shuffle(window, start)

    def _shuffle(self, window: ShuffleWindow, start: _ReadPosition) -> tuple[ShuffleWindow, IteratorState]:
        """Fix the order of a full window. A resumed pass first checks that it has read the same rows again."""
        if start.window == self._start.window and self._start.digest not in (0, self.stats.digest):
            problem = f"dataset {quote(self._checker.name)} cannot go on from within its pass"
            raise DataError(f"{problem}: {NOT_REPRODUCIBLE}")
        first_split = self._split_range.start if self._split_range else 0
        seed = self._order.seed, self._order.epoch, 1, (first_split << 32) + start.window  # `split_order` has stream 0
        window.set_order(seed if self._order.shuffle_buffer else None)
        return window, replace(start, digest=self.stats.digest).to_state()
