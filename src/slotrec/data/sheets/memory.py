"""An Arrow table in memory as chunks, like those of a file."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from slotrec.data.files import DataFile
from slotrec.data.layout import Layout
from slotrec.data.sheet import BLOCK_ROWS, Sheet
from slotrec.data.sheets.blocks import columns_of, numbered, table_of
from slotrec.data.sheets.chunk import Chunk, Loader, flat_columns
from slotrec.data.sheets.splits import places_of
from slotrec.features.spellings import LIKELY_COMMA


def loaders_of(rows: Any, layout: Layout) -> Iterator[tuple[DataFile, Loader]]:
    table, names = table_of(layout), tuple(name for name, _ in flat_columns(rows.slice(0, 0)))
    sheet = Sheet(format="parquet", names=names, decimal=LIKELY_COMMA if table.transform.decimal else ".")
    file = numbered(DataFile(Path("the table"), 0, None, sheet), table)
    places = places_of(file, columns_of(layout))

    def load(start: int) -> Chunk:
        part = rows.slice(start, BLOCK_ROWS)
        columns = flat_columns(part)
        found = {name: columns[place][1] for name, place in places.items()}
        return Chunk(found, part.num_rows, lambda row: f"the table, row {start + row + 1}")

    return ((file, partial(load, start)) for start in range(0, rows.num_rows, BLOCK_ROWS))
