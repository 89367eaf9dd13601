"""Blocks of rows from a converter."""

import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass

from slotrec.core import DataError
from slotrec.core.wording import count, listing
from slotrec.data.binding import bind
from slotrec.data.blocks import Piece, TextBlocks
from slotrec.data.files import DataFile
from slotrec.data.layout import Layout
from slotrec.data.samples import Converter, Samples, Seed
from slotrec.data.splits import Splits, Text, locate, read_packed
from slotrec.data.tally import Tally
from slotrec.data.text import Block


@dataclass(frozen=True, slots=True)
class BadSample:
    """`offset` is that of its line in `file`, or if not `exact`, of the first line of the run that it came from."""

    file: DataFile | None
    offset: int
    exact: bool
    problem: str

    def describe(self, layout: Layout | None = None) -> str:
        if self.file is None:
            return self.problem
        return f"{locate(self.file, self.offset)}{'' if self.exact else ' or a later line'}: {self.problem}"


def texts_of(files: Sequence[DataFile], piece_bytes: int) -> Generator[Text]:
    for file in files:
        yield from read_packed(file, piece_bytes)


def bad_sample(text: Text, origin: int | None, problem: str) -> BadSample:
    return BadSample(text.file, text.offset + (origin or 0), origin is not None, problem)


def _block(samples: Samples, converter: Converter, layout: Layout, text: Text | None, before: int = 0) -> Block:
    if len(samples) and len(samples.columns) != len(layout.outputs):
        place = f"{text.where(0)} or a later line: " if text else ""
        raise DataError(
            f"{place}{converter.name} gives {count(len(samples.columns), 'output')} a sample, but there are "
            f"{len(layout.outputs)}: {listing(layout.outputs)}.\nMake it agree with {layout.at('outputs')}."
        )
    rows, faults = bind(samples, layout)
    if text is None:
        bad = [BadSample(None, 0, False, problem) for _, problem in samples.refused]
        bad += [
            BadSample(None, 0, False, f"sample {before + n + 1:,} of {converter.name}: {f}") for n, f in faults.items()
        ]
    else:
        origins = samples.origins
        found = [(None if origins is None else int(origins[row]), fault) for row, fault in faults.items()]
        bad = sorted((bad_sample(text, *pair) for pair in samples.refused + found), key=lambda each: each.offset)
    return Block(rows, Tally(rows=len(rows), skipped=len(bad)), bad)


class ConvertedBlocks(TextBlocks):
    """Each run of lines is converted with a seed of its own, so it gives the same rows whenever and wherever."""

    def __init__(self, splits: Splits, layout: Layout, most_bad: int, cache: bool, converter: Converter) -> None:
        super().__init__(splits, converter.split_bytes, layout, most_bad, cache)
        self._converter = converter

    def _convert(self, text: Text, seed: Seed) -> Block:
        samples = self._converter.convert(text, seed, self._layout.outputs, self._most_bad)
        return _block(samples, self._converter, self._layout, text)


class StreamedBlocks:
    """A dataset that is one split. Resuming within it replays it from the start."""

    def __init__(self, files: Sequence[DataFile], layout: Layout, cache: bool, converter: Converter) -> None:
        self._files, self._layout, self._converter = files, layout, converter
        self._caches, self._cache = cache, list[Block]()

    def read(
        self, turns: Iterable[tuple[int, int]], first_piece: int, workers: int, seed: Seed = ()
    ) -> Generator[Piece]:
        with closing(self._blocks(seed)) as blocks:
            started = time.thread_time()
            for number, block in enumerate(blocks):
                if number >= first_piece:
                    yield Piece(0, number, block, time.thread_time() - started)
                started = time.thread_time()

    def _blocks(self, seed: Seed) -> Generator[Block]:
        if self._cache:
            yield from self._cache
            return
        kept, seen = [], 0
        with closing(self._converter.stream(self._files, seed)) as stream:
            for samples in stream:
                yield (block := _block(samples, self._converter, self._layout, None, seen))
                seen += len(samples)
                if self._caches:
                    kept.append(block)
        self._cache = kept
