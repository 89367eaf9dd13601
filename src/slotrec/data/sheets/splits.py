"""A look at each file of a table, and its splits as chunks, whatever the format."""

import codecs
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotrec.core import DataError
from slotrec.core.wording import folded, listing, quote, suggest
from slotrec.data.files import DataFile
from slotrec.data.holdout import Holdout
from slotrec.data.sheet import Dialect, Sheet
from slotrec.data.sheets import delimited, dialects, json_lines, parquet
from slotrec.data.sheets.chunk import Chunk, Loader
from slotrec.data.sheets.runs import Run, cuts_of, run_between, runs_of
from slotrec.data.splits import LONGEST_LINE, numbers_in_order, too_long, unpack

_HEAD = 1 << 20


def head_of(file: DataFile) -> bytes:
    """Its first lines, whole."""
    head = b""
    with closing(unpack(file, _HEAD)) as blocks:
        for block in blocks:
            if len(head) >= _HEAD and (end := max(head.rfind(b"\n"), head.rfind(b"\r"))) >= 0:
                return head[: end + 1]
            if len(head) > LONGEST_LINE:
                raise too_long(file, 0)
            head += block
    return head


def in_encoding(file: DataFile, encoding: str | None) -> DataFile:
    """A byte order mark overrules it."""
    if encoding in (None, "utf-8", "utf-8-sig") or head_of(file).startswith(codecs.BOM_UTF8):
        return file
    return replace(file, encoding=encoding, packing=file.packing or encoding)


def look(file: DataFile, dialect: Dialect, wanted: Collection[str]) -> DataFile:
    """`wanted` are columns by which to know the header."""
    if file.packing == "parquet" or (dialect.format == "parquet" and file.size):
        return replace(file, sheet=parquet.look(file))
    if file.holds_records:
        raise DataError(f"{file}: this is a RecordIO file, and features are made of a table. Give the table itself.")
    file = in_encoding(file, dialect.encoding)
    if b"\0" in (head := head_of(file))[:4096]:
        fix = (
            "If it is UTF-16 without a byte order mark, set encoding to utf-16-le. Otherwise save it as CSV or Parquet."
        )
        raise DataError(f"{file}: this is not text: it holds NUL bytes.\n{fix}")
    is_json = (
        re.match(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*["}]', head) if dialect.format is None else dialect.format == "jsonl"
    )
    sheet = json_lines.look(file, head) if is_json else dialects.look(file, head, dialect, wanted)
    return replace(file, sheet=sheet if file.packing else replace(sheet, cuts=cuts_of(file, sheet)))


def sheet_of(file: DataFile) -> Sheet:
    assert file.sheet is not None
    return file.sheet


def places_of(file: DataFile, wanted: Collection[str]) -> dict[str, int]:
    """A name fits its own spelling, or else one that differs in letter case, spaces, dashes or underscores."""
    names, exact, alike = sheet_of(file).names, dict[str, list[int]](), dict[str, list[int]]()
    for place, name in enumerate(names):
        exact.setdefault(name, []).append(place)
        alike.setdefault(folded(name), []).append(place)
    found = {
        name: exact.get(name) or [p for p in alike.get(folded(name), []) if names[p] not in wanted] for name in wanted
    }
    if twice := next((name for name, places in found.items() if len(places) > 1), None):
        numbers = " and ".join(str(place) for place in found[twice][:2])
        raise DataError(f"{file}: columns {numbers}, counted from 0, are both named {quote(twice)}. Rename one.")
    if names and (lacking := [name for name, places in found.items() if not places]):
        raise DataError(f"{file}: there is no column {listing(lacking)}.\n{suggest(lacking[0], names)}")
    return {name: places[0] if places else 0 for name, places in found.items()}


@dataclass(frozen=True, slots=True)
class SheetSplit:
    """Number `part` of file number `which`."""

    file: DataFile
    which: int
    part: int

    def __str__(self) -> str:
        cuts = sheet_of(self.file).cuts
        return f"{self.file} rows {cuts[self.part][1] + 1:,} to {cuts[self.part + 1][1]:,}" if cuts else str(self.file)


class SheetSplits:
    """Of files that were looked at. `rows` are those of all, if each can tell."""

    def __init__(self, files: Sequence[DataFile]) -> None:
        self._files, sheets = files, list(map(sheet_of, files))
        self._firsts = list(accumulate((len(s.cuts) - 1 if s.cuts else bool(s.names) for s in sheets), initial=0))
        self.rows = sum(sheet.cuts[-1][1] for sheet in sheets) if all(sheet.cuts for sheet in sheets) else None
        self._footers: dict[DataFile, Any] = {}

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, number: int) -> SheetSplit:
        which = int(np.searchsorted(self._firsts, number, side="right")) - 1
        return SheetSplit(self._files[which], which, number - self._firsts[which])

    def file_order(self, order: Sequence[int]) -> NDArray[np.int64]:
        return numbers_in_order(self._firsts, order)

    def every_loader(self, wanted: Collection[str]) -> Iterator[tuple[DataFile, Loader]]:
        for number in range(len(self)):
            split = self[number]
            for load in self.loaders(split, wanted):
                yield split.file, load

    def loaders(self, split: SheetSplit, wanted: Collection[str], holdout: Holdout | None = None) -> Iterator[Loader]:
        file, sheet, columns = split.file, sheet_of(split.file), places_of(split.file, wanted)

        def pick(first: int, chunk: Chunk) -> Chunk:
            return chunk.only(holdout.of_table(split.which, first, chunk.rows)) if holdout else chunk

        def parse(run: Run) -> Chunk:
            run = run.only(holdout.of_table(split.which, run.first, len(run))) if holdout else run
            return (delimited if sheet.format == "csv" else json_lines).parse(run, sheet, columns)

        if sheet.format == "parquet":
            for first, chunk in parquet.chunks(file, split.part, columns, self._footers):
                yield partial(pick, first, chunk)
        elif sheet.cuts:
            yield lambda: parse(run_between(file, sheet, split.part))
        else:
            yield from (partial(parse, run) for run in runs_of(file, sheet))


def chunks_of(
    files: Sequence[DataFile], dialect: Dialect, columns: Collection[str]
) -> Iterator[tuple[DataFile, Chunk]]:
    """Some columns of every row, in order and on the calling thread."""

    def looked(file: DataFile) -> DataFile:
        sheet = sheet_of(file := look(file, dialect, columns))
        if dialect.header:
            return file
        return replace(file, sheet=replace(sheet, names=tuple(map(str, range(len(sheet.names))))))

    for file, load in SheetSplits([file if file.sheet else looked(file) for file in files]).every_loader(columns):
        yield file, load()
