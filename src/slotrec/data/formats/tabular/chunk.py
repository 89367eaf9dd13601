"""A chunk of a table's rows: the form in which every table format hands over its data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from slotrec.core import DataError
from slotrec.core.messages import quote
from slotrec.features.arrays import is_list, plain_array
from slotrec.io.listing import DataFile
from slotrec.io.splits import MAX_LINE_BYTES

if TYPE_CHECKING:
    from slotrec.data.queries.conditions import Condition


@dataclass(frozen=True, slots=True)
class BadRow:
    """A refused row of a table. `locate` may read the file up to the row, so it is called only if the row is shown."""

    locate: Callable[[], str]
    problem: str

    def describe(self, layout: object = None) -> str:
        return f"{self.locate()}: {self.problem}"


@dataclass(frozen=True, slots=True)
class TableChunk:
    """Up to BLOCK_ROWS rows of a table, as Arrow arrays under the column names that the caller asked for."""

    columns: Mapping[str, Any]
    rows: int
    locate: Callable[[int], str]  # a row's file and line
    bad_rows: Sequence[tuple[int, BadRow]] = ()  # rows that did not parse, each with the number of good rows before it
    blank_rows: int = 0
    filtered_rows: int = 0  # which the dataset's `where` has left out
    joined: Mapping[str, Any] = field(default_factory=dict)  # the side tables' columns for conditions and metrics

    def take(self, kept: NDArray[np.intp]) -> "TableChunk":
        """Return some rows, given in order. The counts of the rows that are not in the columns stay."""
        if kept.size == self.rows:
            return self
        columns = {name: array.take(kept) for name, array in self.columns.items()}
        joined = {name: array.take(kept) for name, array in self.joined.items()}
        return replace(
            self, columns=columns, joined=joined, rows=kept.size, locate=lambda row: self.locate(int(kept[row])),
            bad_rows=[(int(kept.searchsorted(before)), row) for before, row in self.bad_rows],
        )  # fmt: skip

    def with_errors(self, errors: Mapping[int, str]) -> list[tuple[int, BadRow]]:
        """Return `bad_rows` together with the rows that have `errors`, in file order."""
        found = ((row, BadRow(partial(self.locate, row), problem)) for row, problem in errors.items())
        return sorted([*self.bad_rows, *found], key=lambda pair: pair[0])

    def where(self, condition: "Condition | None", decimal: str, errors: Mapping[int, str]) -> "TableChunk":
        """Keep the rows that meet a condition. Among those, a row with an unreadable cell or in `errors` is bad."""
        passes = np.ones(self.rows, bool)
        if condition:
            columns = {name: self.joined.get(name, self.columns.get(name)) for name in condition.columns}
            passes = condition.test(cells := condition.reader(columns, self.rows, decimal))
            errors = {**errors, **cells.errors}
        filtered_rows = self.filtered_rows + self.rows - int(np.count_nonzero(passes))
        errors = {row: problem for row, problem in errors.items() if passes[row]}
        passes[list(errors)] = False
        counted = replace(self, bad_rows=self.with_errors(errors), filtered_rows=filtered_rows)
        return counted.take(np.flatnonzero(passes))


ChunkLoader = Callable[[], TableChunk]  # the part of reading a chunk that can run in parallel with other chunks


def arrow_chunk(table: Any, columns: Mapping[str, int], file: DataFile, first: int) -> TableChunk:
    """Make a chunk of an Arrow table that follows `first` rows of a file. `columns` maps names to flat columns."""
    table = flatten(table)
    found = {name: plain_array(table.column(index).combine_chunks()) for name, index in columns.items()}
    chunk = TableChunk(found, table.num_rows, lambda row: f"{file}, row {first + row + 1}")
    for name, array in found.items():
        if array.nbytes > MAX_LINE_BYTES and (large := np.flatnonzero(_cell_sizes(array) > MAX_LINE_BYTES)).size:
            problem = f"column {quote(name)} holds more than the limit of {MAX_LINE_BYTES >> 20} MiB for a row."
            raise DataError(f"{chunk.locate(int(large[0]))}: {problem}\nShorten the cell, or remove the row.")
    return chunk


def _cell_sizes(array: Any) -> NDArray[np.int64]:
    """Return about the bytes that each cell would take in a CSV file, where a number takes at least one."""
    if is_list(array.type):
        ends = np.append(0, np.cumsum(pc.list_value_length(array).fill_null(0).to_numpy()))
        return np.diff(np.append(0, np.cumsum(_cell_sizes(array.flatten()) + 1))[ends])
    if pa.types.is_dictionary(array.type):
        return np.append(_cell_sizes(array.dictionary), 0)[array.indices.cast(pa.int64()).fill_null(-1).to_numpy()]
    if array.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return pc.binary_length(array).fill_null(0).to_numpy().astype(np.int64)
    return np.ones(len(array), np.int64)


def flatten(table: Any) -> Any:
    """Replace each struct column of an Arrow table by a column for each of its fields, named STRUCT.FIELD."""
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table
