"""Reading and parsing splits on threads, in order, with an optional cache."""

import threading
import time
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from slotrec.core.ahead import ordered_map
from slotrec.data.layout import Layout
from slotrec.data.splits import Split, Splits, Text, range_buffer, read_packed, read_range
from slotrec.data.text import Block, TextParser


@dataclass(frozen=True, slots=True)
class Piece:
    """Block number `piece` of the split in place `turn` of a pass. Only a packed file's split has several."""

    turn: int
    piece: int
    block: Block
    seconds: float


class BlockReader:
    def __init__(self, splits: Splits, split_bytes: int, layout: Layout, most_bad: int, cache: bool) -> None:
        self._splits, self._split_bytes, self._layout, self._most_bad = splits, split_bytes, layout, most_bad
        self._cache: dict[tuple[int, int], Block] | None = {} if cache else None
        self._pieces_in: dict[int, int] = {}
        self._own = threading.local()

    def read(
        self, turns: Iterable[tuple[int, int]], first_piece: int, workers: int, seed: tuple[int, ...] = ()
    ) -> Generator[Piece]:
        """The blocks of each (turn, split number), leaving out the first split's pieces before `first_piece`."""
        return ordered_map(
            partial(self._parse, seed), self._tasks(turns, first_piece), workers=workers, depth=2 * workers + 2
        )

    def _tasks(self, turns: Iterable[tuple[int, int]], skip: int) -> Iterator[tuple[int, int, int, Split | Text]]:
        for turn, number in turns:
            split = self._splits[number]
            pieces = self._pieces_in.get(number) if split.file.packing else 1
            if pieces is not None and (not split.file.packing or self._holds(number, pieces)):
                yield from ((turn, number, piece, split) for piece in range(skip, pieces))
            else:
                pieces = 0
                for pieces, text in enumerate(read_packed(split.file, self._split_bytes), 1):
                    if pieces > skip:
                        yield turn, number, pieces - 1, text
                self._pieces_in[number] = pieces
            skip = 0

    def _holds(self, number: int, pieces: int) -> bool:
        return self._cache is not None and all((number, piece) in self._cache for piece in range(pieces))

    def _parse(self, seed: tuple[int, ...], task: tuple[int, int, int, Split | Text]) -> Piece:
        turn, number, piece, source = task
        started, own = time.thread_time(), self._own
        block = None if self._cache is None else self._cache.get((number, piece))
        if block is None:
            if not hasattr(own, "buffer"):
                own.buffer = range_buffer(self._split_bytes)
            text = source if isinstance(source, Text) else read_range(source, own.buffer)
            block = self._convert(text, (*seed, number, piece))
            if self._cache is not None:
                self._cache[number, piece] = block
        return Piece(turn, piece, block, time.thread_time() - started)

    def _convert(self, text: Text, seed: tuple[int, ...]) -> Block:
        if not hasattr(self._own, "parser"):
            self._own.parser = TextParser(self._layout)
        return self._own.parser.parse(text, self._most_bad)
