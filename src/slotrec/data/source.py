"""A dataset as a stream of batches that can be resumed after any one of them."""

import copy
import hashlib
import logging
import time
import zlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from slotrec.core import Batch, DataError
from slotrec.core.ahead import prefetch
from slotrec.core.wording import count, listing, quote
from slotrec.data.blocks import BlockReader, Piece
from slotrec.data.converted import ConvertedBlocks, StreamedBlocks
from slotrec.data.files import DataFile
from slotrec.data.layout import Layout
from slotrec.data.notes import with_notes
from slotrec.data.records import ChunkSplits, RecordBlocks, first_part
from slotrec.data.samples import Converter
from slotrec.data.splits import SPLIT_BYTES, Splits
from slotrec.data.tally import Tally
from slotrec.data.window import Window, take_rows

if TYPE_CHECKING:
    from slotrec.data.sheets import SheetBlocks, SheetSplits

log = logging.getLogger("slotrec")

UNSTEADY = (
    "its reader or command gave other rows, or another order, for the same input.\n"
    "See that they follow from the input and the seed alone, and leave shuffling to shuffle_buffer."
)
BAD_LINES_SHOWN = 3
_SPLIT_ORDER, _WINDOW_ORDER = range(2)


class NoRowsError(DataError):
    """There is not even a bad line."""


@dataclass(frozen=True, slots=True)
class Position:
    """`offset` rows into window number `window`, which starts at (`turn`, `piece`), after all of `before`.

    digest: the tally's at the window's end.
    """

    turn: int = 0
    piece: int = 0
    window: int = 0
    offset: int = 0
    before: Tally = field(default_factory=Tally)
    digest: int = 0

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(**{**stored, "before": Tally(**stored["before"])})

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True, kw_only=True, slots=True)
class Order:
    """How a pass goes through the rows. The default is file order, to the last row."""

    seed: int = 0
    epoch: int = 0
    shuffle_buffer: int = 0
    shuffle_files: bool = False
    drop_last: bool = False

    def generator(self, *keys: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, self.epoch, *keys])


class Source:
    """One that is `quiet` warns of nothing, as another will read the same rows."""

    def __init__(
        self, name: str, files: Sequence[DataFile], layout: Layout, *,
        batch_size: int, max_bad_rows: int = 0, cache: bool = False, split_bytes: int = SPLIT_BYTES,
        converter: Converter | None = None, quiet: bool = False,
    ) -> None:  # fmt: skip
        self.name, self.files, self.layout = name, files, layout
        self.batch_size, self.max_bad_rows = batch_size, max_bad_rows
        self.cache, self.converter = cache, converter
        self.whole, self.keeps_batches = bool(converter and converter.whole), bool(converter and converter.batches)
        self.packed = self.whole or any(file.packing and not file.holds_records for file in files)
        self.splits: Splits | ChunkSplits | SheetSplits
        self.blocks: BlockReader | StreamedBlocks | RecordBlocks | SheetBlocks
        self._counted: int | None = None  # the rows, where that is known beforehand
        if layout.table:
            from slotrec.data import sheets

            self.files = sheets.looked_at(files, layout)
            self.splits = sheets.SheetSplits(self.files)
            self.blocks, self._counted = sheets.SheetBlocks(self.splits, layout, cache), self.splits.rows
        elif converter:
            self.splits = Splits(files, converter.split_bytes)
            self.blocks = (
                StreamedBlocks(files, layout, cache, converter)
                if converter.whole
                else ConvertedBlocks(self.splits, layout, max_bad_rows, cache, converter)
            )
        elif layout.format == "recordio" or any(file.holds_records for file in files):
            self.keeps_batches = (first := first_part(files)) is not None and first.whole_batch
            self.splits = ChunkSplits(files, 0 if self.keeps_batches else split_bytes // 2)  # as many rows as in text
            self.blocks = RecordBlocks(self.splits, layout, cache)
        else:
            self.splits = Splits(files, split_bytes)
            self.blocks = BlockReader(self.splits, split_bytes, layout, max_bad_rows, cache)
        self.rows: int | None = None  # known after a whole pass
        self._said, self._quiet = set[str](), quiet

    @property
    def fingerprint(self) -> str:
        """Changes with the files' names and sizes, but not when their folder moves."""
        return hashlib.sha256(repr([(file.path.name, file.size) for file in self.files]).encode()).hexdigest()[:16]

    def over(self, files: Sequence[DataFile]) -> "Source":
        """The same dataset in other files, which are read too few times to be worth a cache."""
        return Source(
            self.name,
            files,
            self.layout,
            batch_size=self.batch_size,
            max_bad_rows=self.max_bad_rows,
            converter=self.converter,
        )

    def quietly(self) -> "Source":
        """For a look at the rows before they are trained on. It shares the cache."""
        twin = copy.copy(self)
        twin._said, twin._quiet = set(), True
        return twin

    def read(
        self, order: Order | None = None, start: Position | None = None, threads: int = 1, turns: slice | None = None
    ) -> "Reading":
        """With `turns`, only those places of the splits' order, and it is for the caller to `conclude` the pass."""
        if self.converter:
            self.converter.begin()
        return Reading(self, self.allowed(order or Order()), start or Position(), threads, turns)

    def close(self) -> None:
        """Stop a converter, which the threads that read ahead may be waiting for. The next `read` starts it again."""
        if self.converter:
            self.converter.interrupt()

    def allowed(self, order: Order) -> Order:
        return replace(order, shuffle_buffer=0, drop_last=False) if self.keeps_batches else order

    def split_order(self, order: Order) -> NDArray[np.int64]:
        generator = order.generator(_SPLIT_ORDER)
        if (
            self._counted is not None and self._counted <= order.shuffle_buffer
        ):  # so that the format makes no difference
            return np.arange(len(self.splits))
        if self.allowed(order).shuffle_buffer:
            return generator.permutation(len(self.splits))
        if order.shuffle_files and self.files:
            return self.splits.file_order(generator.permutation(len(self.files)).tolist())
        return np.arange(len(self.splits))

    def check_labels(self, tally: Tally) -> None:
        if tally.zero_labels and tally.negative_labels:
            raise DataError(
                f"dataset {quote(self.name)} has both 0 and -1 as labels ({listing(self.files)}), "
                "so it may have three classes.\nWrite the labels as 0 and 1, or as -1 and 1."
            )

    def warn_of_absent_slots(self, tally: Tally, whole: bool) -> None:
        for slot, warning in tally.absent_slots(self.layout, whole):
            self.say(logging.WARNING, warning, topic=f"absent {slot}")

    def conclude(self, tally: Tally, order: Order) -> None:
        """Judge a whole pass by all that was seen in it."""
        name = f"dataset {quote(self.name)}"
        self.check_labels(tally)
        if tally.skipped > self.max_bad_rows:
            problem = f"{name} has {count(tally.skipped, 'bad row')}, and max_bad_rows allows {self.max_bad_rows:,}."
            raise DataError(f"{problem}\nThe first of them are shown above. Correct them, or raise max_bad_rows.")
        if self.layout.holdout and not (tally.used or tally.skipped):
            raise DataError(f"{name} gets no row of {listing(self.files)}.\nAdd rows, or change or remove the holdout.")
        if (
            not (tally.used or tally.skipped)
            and self.converter
            and self.converter.if_no_rows
            and any(f.size for f in self.files)
        ):
            raise NoRowsError(f"{name} has no rows: in {listing(self.files)}, {self.converter.if_no_rows}.")
        if not tally.used:
            bad = f" but {count(tally.skipped, 'bad line')}" if tally.skipped else ""
            raise (DataError if tally.skipped else NoRowsError)(
                f"{name} has no rows: nothing{bad} is in {listing(self.files)}.\nCheck {self.layout.at('data_path')}."
            )
        if self.allowed(order).drop_last and tally.used < self.batch_size:
            raise DataError(
                f"{name} has {count(tally.used, 'row')}, fewer than one batch, and drop_last "
                f"would leave none.\nLower {self.layout.at('batch_size')}, or remove drop_last."
            )
        self.rows = tally.used
        self.warn_of_absent_slots(tally, whole=True)
        if tally.skipped and not self._quiet:
            log.warning("%s: skipped %s.", name, count(tally.skipped, "bad row"))
        if self.is_news("remarks"):
            for remark in tally.remarks(self.layout):
                self.say(logging.INFO, remark)

    def is_news(self, topic: str) -> bool:
        """True once for each topic, so that later epochs do not repeat a warning."""
        news = topic not in self._said and not self._quiet
        self._said.add(topic)
        return news

    def say(self, level: int, message: str, topic: str | None = None) -> None:
        if self.is_news(topic or message):
            log.log(level, "dataset %s: %s", quote(self.name), message)


class Reading:
    """One pass. Iterating gives each batch with the position after it.

    `tally` covers all that was parsed so far, and `seconds` is the processor time that took.
    `expected_rows` is an estimate for a progress bar.
    """

    def __init__(self, source: Source, order: Order, start: Position, threads: int, turns: slice | None) -> None:
        self._source, self._order, self._start, self._turns = source, order, start, turns
        # The kernels parse faster than any model trains, and more threads than that needs only delay the step.
        self._workers = 0 if threads == 1 else threads if source.converter else threads // 2
        self.tally = start.before
        self.expected_rows = source.rows
        self._spent: list[Window] = []
        self._seconds = [0.0, 0.0, 0.0]  # parsing, joining, cutting: each is written by one thread

    @property
    def seconds(self) -> float:
        return sum(self._seconds)

    def close(self) -> None:
        self._source.close()

    def __iter__(self) -> Generator[tuple[Batch, Position]]:
        size, skip = self._source.batch_size, self._start.offset
        parts: list[Batch] = []
        position, held = self._start, 0
        with closing(prefetch(self._windows(), depth=min(self._workers, 1))) as windows, closing(self):
            for window, start in windows:
                size = len(window) if self._source.keeps_batches else size
                offset, skip = skip, 0
                while offset < len(window):
                    started = time.thread_time()
                    parts.append(window.cut(offset, offset + size - held))
                    offset, held = offset + len(parts[-1]), held + len(parts[-1])
                    position = replace(start, offset=offset)
                    self._seconds[2] += time.thread_time() - started
                    if held == size:
                        yield Batch.concat(parts), position
                        parts, held = [], 0
                window.clear()
                self._spent.append(window)
        if self._turns is None:
            self._source.conclude(self.tally, self._order)
        if parts and not self._order.drop_last:
            yield Batch.concat(parts), position

    def _windows(self) -> Iterator[tuple[Window, Position]]:
        """Runs of blocks that hold `shuffle_buffer` rows or more, each with the position of its start."""
        order = self._source.split_order(self._order)[self._turns or slice(None)]
        start = replace(self._start, offset=0)
        turns = ((turn, int(order[turn])) for turn in range(start.turn, order.size))
        window: Window | None = None
        seed = self._order.seed, 0 if self._source.cache else self._order.epoch  # what is cached stands for any epoch
        with closing(self._source.blocks.read(turns, start.piece, self._workers, seed)) as pieces, closing(self):
            for piece in pieces:
                if window is None:
                    start = replace(start, turn=piece.turn, piece=piece.piece, before=self.tally)
                    window = self._spent.pop() if self._spent else Window(self._order.shuffle_buffer)
                piece = self._own_part(piece, int(order[piece.turn]))
                self._account(piece)
                started = time.thread_time()
                window.add(piece.block.rows)
                self._seconds[1] += time.thread_time() - started
                if len(window) >= max(self._order.shuffle_buffer, 1):
                    yield self._closed(window, start)
                    window, start = None, replace(start, window=start.window + 1)
        if window is not None:
            yield self._closed(window, start)

    def _own_part(self, piece: Piece, split: int) -> Piece:
        block, layout = piece.block, self._source.layout
        if self._source.converter:
            arrays = (block.rows.ids.values, block.rows.dense, block.rows.labels)
            digest = zlib.crc32(b"".join(array.tobytes() for array in arrays), self.tally.rows % 2**32)
            block = replace(block, tally=replace(block.tally, digest=digest))
        if layout.holdout and not layout.table:  # which leaves the others out before it parses them
            first = (split << 40) + (piece.piece << 24)
            kept = np.flatnonzero(layout.holdout.keeps(first % 2**63, len(block.rows)))
            tally = replace(block.tally, elsewhere=len(block.rows) - kept.size)
            block = replace(block, rows=take_rows(block.rows, kept), tally=tally)
        if not layout.table and (layout.scoring.group or layout.scoring.segments):
            block = replace(block, rows=with_notes(block.rows, layout.scoring))
        return piece if block is piece.block else replace(piece, block=block)

    def _closed(self, window: Window, start: Position) -> tuple[Window, Position]:
        if start.window == self._start.window and self._start.digest not in (0, self.tally.digest):
            raise DataError(f"dataset {quote(self._source.name)} cannot go on from within its pass: {UNSTEADY}")
        number = start.window + (self._turns.start << 32 if self._turns else 0)
        window.close(self._order.generator(_WINDOW_ORDER, number) if self._order.shuffle_buffer else None)
        return window, replace(start, digest=self.tally.digest)

    def _account(self, piece: Piece) -> None:
        source, block = self._source, piece.block
        for number, line in enumerate(block.bad_lines, self.tally.skipped + 1):
            if number > source.max_bad_rows:
                allowance = (
                    f"This is bad row {number:,} of the pass, and max_bad_rows allows {source.max_bad_rows:,}."
                    if source.max_bad_rows
                    else "To skip and count such lines, set max_bad_rows on the dataset."
                )
                raise DataError(f"{line.describe(source.layout)}\n{allowance}")
            if number <= BAD_LINES_SHOWN and source.is_news(f"bad line {number}"):
                log.warning("skipped %s", line.describe(source.layout))
        self.tally += block.tally
        self._seconds[0] += piece.seconds
        if source.rows is None and not source.packed:
            self.expected_rows = self.tally.used * len(source.splits) // (piece.turn + 1)
        source.check_labels(self.tally)
        for place in block.tally.cut_lines:
            warning = f"{place}: the last line has no line break and lacks slots, which were padded. Is the file cut?"
            source.say(logging.WARNING, warning)
        if self.tally.rows >= 50_000 and source.is_news("early look"):
            source.warn_of_absent_slots(self.tally, whole=False)
