"""A table's chunks through its transform, as blocks of rows."""

from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotrec.core import Batch, DataError, Ragged
from slotrec.core.batch import GROUP, SEGMENT, WEIGHT
from slotrec.core.wording import count, listing, quote
from slotrec.data.blocks import Blocks, Maker
from slotrec.data.files import DataFile
from slotrec.data.layout import Layout, Table
from slotrec.data.samples import Seed
from slotrec.data.sheets.chunk import BadRow, Chunk, Loader
from slotrec.data.sheets.splits import SheetSplits, look, places_of, sheet_of
from slotrec.data.tally import Tally
from slotrec.data.text import Block
from slotrec.data.window import take_rows
from slotrec.features import Cells
from slotrec.features.labels import labels_of, weights_of

_LOOKS_AT_ONCE = 4


def table_of(layout: Layout) -> Table:
    assert layout.table is not None
    return layout.table


def columns_of(layout: Layout) -> list[str]:
    table, scoring = table_of(layout), layout.scoring
    named = [*table.transform.recipe.columns.values(), *table.labels, table.weight, scoring.group, *scoring.segments]
    return list(dict.fromkeys(name for name in named if name is not None))


def looked_at(files: Sequence[DataFile], layout: Layout, more: Collection[str] = ()) -> list[DataFile]:
    """Each file with its sheet, once it is known to have every column."""
    table, wanted = table_of(layout), [*columns_of(layout), *more]

    def check(file: DataFile) -> DataFile:
        file = file if file.sheet else numbered(look(file, table.dialect, wanted), table)
        places_of(file, wanted)
        return file

    with ThreadPoolExecutor(_LOOKS_AT_ONCE) as pool:
        return list(pool.map(check, files))


def numbered(file: DataFile, table: Table) -> DataFile:
    """Columns that have only numbers are training's if they are as many, or as many but for the labels."""
    sheet, width, labels = sheet_of(file), table.transform.width, table.transform.recipe.labels
    if table.dialect.header or not sheet.names:
        return file
    names = list(map(str, range(width or len(sheet.names))))
    if len(sheet.names) != len(names):
        names = [name for name in names if name not in labels]
    if len(sheet.names) != len(names):
        raise DataError(
            f"{file}: its rows have {count(len(sheet.names), 'column')}, and those of training had {width}.\n"
            f"Without a header only their order tells them apart: give all, or all but the label {listing(labels)}."
        )
    return replace(file, sheet=replace(sheet, names=tuple(names)))


class SheetBlocks(Blocks):
    def __init__(self, splits: SheetSplits, layout: Layout, cache: bool) -> None:
        super().__init__(cache)
        self._splits, self._layout, self._columns = splits, layout, columns_of(layout)

    def _makers(self, number: int, seed: Seed) -> Iterator[Maker]:
        split = self._splits[number]
        for load in self._splits.loaders(split, self._columns, self._layout.holdout):
            yield partial(self._block, load, split.file)

    def _block(self, load: Loader, file: DataFile) -> Block:
        return block_of(load(), file, self._layout)


def block_of(chunk: Chunk, file: DataFile, layout: Layout) -> Block:
    table, scoring = table_of(layout), layout.scoring
    cells = Cells(chunk.columns, chunk.rows, sheet_of(file).decimal, table.transform.recipe.missing_values)
    labels, counts = np.empty((chunk.rows, len(table.labels)), np.float32), Tally()
    for number, (name, rule) in enumerate(table.labels.items()):
        labels[:, number], own = labels_of(cells, name, rule)
        if number == 0:
            counts = Tally(**own)  # type: ignore[arg-type]
    rows, lacking = table.transform.apply(cells)
    notes: dict[str, NDArray[Any]] = dict(rows.notes)
    if table.weight is not None:
        notes[WEIGHT] = weights_of(cells, table.weight)
    if scoring.group is not None:
        notes[GROUP] = cells.ids(scoring.group)[0]
    for name in scoring.segments:
        places, words = cells.words(name)
        notes[SEGMENT + name] = np.array(words, object)[places]
    rows = Batch(layout.schema, within_rules(rows, layout, cells), rows.dense, labels, notes)
    bad = [*chunk.bad, *((row, BadRow(partial(chunk.place, row), problem)) for row, problem in cells.faults.items())]
    if cells.faults:
        rows = take_rows(rows, np.delete(np.arange(chunk.rows), list(cells.faults)))
    tally = replace(counts, rows=len(rows), skipped=len(bad), padded=lacking, blank=chunk.blank)
    return Block(rows, tally, [row for _, row in sorted(bad, key=lambda pair: pair[0])])


def within_rules(rows: Batch, layout: Layout, cells: Cells) -> Ragged:
    """What a model demands of its slots: a number of ids, or a closed vocabulary."""
    ids, slots = rows.ids, len(layout.schema.sparse)
    for number, slot in enumerate(layout.schema.sparse):
        if (rule := layout.rules.get(slot)) is None:
            continue
        if rule.length:
            problem = f"feature {quote(slot)} does not have the {rule.length} ids that the model takes."
            for row in np.flatnonzero(ids.lengths[number::slots] != rule.length).tolist():
                cells.faults.setdefault(row, problem)
        if not rule.size:
            continue
        bags = np.repeat(np.arange(len(ids)), ids.lengths)
        outside = (bags % slots == number) & (ids.values.view(np.uint64) >= rule.size)
        if layout.hash_ids:
            ids.values.view(np.uint64)[outside] %= np.uint64(rule.size)
        else:
            problem = f"feature {quote(slot)} has an id outside the model's vocabulary, 0 to {rule.size - 1}."
            for row in (bags[outside] // slots).tolist():
                cells.faults.setdefault(row, f"{problem}\nSet hash_ids: true on the dataset to fold ids into it.")
    return ids
