"""RecordIO files as a dataset: splits that are runs of chunks, and their blocks of rows."""

import threading
import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from slotrec.core import DataError
from slotrec.core.ahead import ordered_map
from slotrec.core.wording import count, listing, quote, suggest
from slotrec.data.binding import bind
from slotrec.data.blocks import Piece
from slotrec.data.converted import BadSample
from slotrec.data.files import DataFile
from slotrec.data.layout import Layout
from slotrec.data.record_rows import Part, parts_of
from slotrec.data.samples import Column, Samples
from slotrec.data.splits import numbers_in_order
from slotrec.data.tally import Tally
from slotrec.data.text import Block
from slotrec.recordio import Chunk, index
from slotrec.recordio.chunks import Scratch, fresh, read_payload
from slotrec.recordio.files import open_input
from slotrec.recordio.reading import payloads


@dataclass(frozen=True, slots=True)
class ChunkRun:
    file: DataFile
    chunks: Sequence[Chunk]


def first_part(files: Sequence[DataFile]) -> Part | None:
    """Tells the fields of all. Its values are not to be used."""
    if text := next((file for file in files if file.size and not file.holds_records), None):
        if records := next((file for file in files if file.holds_records), None):
            raise DataError(
                f"{text}: this is not a RecordIO file, as {records} of the same dataset is.\n"
                "Give a dataset files of one format."
            )
        index(text.path)  # which says what it is not
    for file in files:
        with closing(payloads(file.path)) as found:
            if (part := next((part for payload in found for part in parts_of(payload)), None)) is not None:
                return part
    return None


class ChunkSplits:
    """A split is as many chunks as fit in `split_bytes`, and at least one."""

    def __init__(self, files: Sequence[DataFile], split_bytes: int) -> None:
        self._runs: list[ChunkRun] = []
        self._firsts = [0]
        for file in files:
            run: list[Chunk] = []
            for chunk in index(file.path):
                if not run or chunk.end - run[0].offset > split_bytes:
                    self._runs.append(ChunkRun(file, run := []))
                run.append(chunk)
            self._firsts.append(len(self._runs))

    def __len__(self) -> int:
        return len(self._runs)

    def __getitem__(self, number: int) -> ChunkRun:
        return self._runs[number]

    def file_order(self, order: Sequence[int]) -> NDArray[np.int64]:
        return numbers_in_order(self._firsts, order)


class RecordBlocks:
    """Fields that have names fill the slots of those names. Others fill the layout's outputs, in order."""

    def __init__(self, splits: ChunkSplits, layout: Layout, cache: bool) -> None:
        self._splits, self._layout, self._named = splits, layout, replace(layout, outputs=layout.names)
        self._cache: dict[int, Block] | None = {} if cache else None
        self._own = threading.local()

    def read(
        self, turns: Iterable[tuple[int, int]], first_piece: int, workers: int, seed: tuple[int, ...] = ()
    ) -> Generator[Piece]:
        return ordered_map(self._piece, turns, workers=workers, depth=2 * workers + 2)

    def _piece(self, task: tuple[int, int]) -> Piece:
        (turn, number), started = task, time.thread_time()
        if self._cache is None or (block := self._cache.get(number)) is None:
            block = self._block(self._splits[number])
            if self._cache is not None:
                self._cache[number] = block
        return Piece(turn, 0, block, time.thread_time() - started)

    def _block(self, split: ChunkRun) -> Block:
        if not hasattr(own := self._own, "plain"):
            own.packed, own.plain = Scratch(), Scratch()
        parts: list[Part] = []
        with open_input(split.file.path) as file:
            for chunk in split.chunks:
                plain = own.plain if chunk is split.chunks[0] else fresh
                parts += parts_of(read_payload(file, chunk, packed=own.packed, plain=plain))
        ignored: dict[str, int] = {}
        picked = [self._pick(part, ignored) for part in parts]
        with np.errstate(invalid="ignore"):  # a signalling NaN is a bad row like any other
            rows, faults = bind(Samples(list(map(Column.concat, zip(*picked, strict=True)))), self._named)
        firsts, bad = np.cumsum([0, *map(len, parts)]), []
        for row, fault in faults.items():
            which = int(np.searchsorted(firsts, row, side="right")) - 1
            bad.append(BadSample(None, 0, False, f"{parts[which].place(row - int(firsts[which]))}: {fault}"))
        tally = Tally(rows=len(rows), skipped=len(bad), undeclared=sum(ignored.values()), undeclared_names=[*ignored])
        return Block(rows, tally, bad)

    def _pick(self, part: Part, ignored: dict[str, int]) -> list[Column]:
        layout = self._layout
        if part.named:
            by_name = {column.name: column for column in part.columns}
        elif len(part.columns) == len(layout.outputs):
            by_name = dict(zip(layout.outputs, part.columns, strict=True))
        else:
            found = f"has {count(len(part.columns), 'field')}, but there are {len(layout.outputs)} slots"
            fix = f"Name every field, in the record's order, in {layout.at('outputs')}."
            raise part.payload.error(part.first, f"{found}: {listing(layout.outputs)}", fix)
        picked = []
        for name in layout.names:
            own = name if name in by_name else next((n for n in by_name if n.lower() == name.lower()), None)
            if own is None:
                fix = f"{suggest(name, [c.name for c in part.columns])} Correct {layout.at('sparse_slots')}."
                raise part.payload.error(part.first, f"has no slot {quote(name)}", fix)
            picked.append(by_name.pop(own))
        for name in by_name.keys() - set(layout.outputs):
            ignored[name] = ignored.get(name, 0) + by_name[name].values.size
        return picked
