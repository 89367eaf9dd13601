"""Reads Parquet. A split is a row group, which is read a few pages at a time."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import accumulate, islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from slotrec.core import DataError
from slotrec.core.messages import quote
from slotrec.data.dialect import BLOCK_ROWS
from slotrec.data.formats.tabular.chunk import TableChunk, arrow_chunk, flatten
from slotrec.features.number_formats import LIKELY_POINT
from slotrec.io.listing import DataFile, TableFileInfo
from slotrec.io.paths import RemotePath
from slotrec.io.splits import MAX_LINE_BYTES
from slotrec.io.streams import damaged

_BUFFER_BYTES = 1 << 18  # for each column
_MAX_CHUNK_BYTES, _SHORT_CHUNK_BYTES = 128 << 20, 8 << 20  # a chunk that might pass the first is cut to the second


def inspect(file: DataFile) -> TableFileInfo:
    """Read a file's column names and row groups from its footer."""
    with _open(file) as stored:
        sizes = (stored.metadata.row_group(number).num_rows for number in range(stored.num_row_groups))
        names = _column_names(stored)
        boundaries = tuple(enumerate(accumulate(sizes, initial=0)))
    return TableFileInfo(format="parquet", names=names, boundaries=boundaries, decimal=LIKELY_POINT)


def chunks(
    file: DataFile, info: TableFileInfo, group: int, columns: Mapping[str, int], footers: dict[DataFile, Any]
) -> Iterator[tuple[int, TableChunk]]:
    """Yield a row group's chunks, each with the number of rows before it in the file. `footers` is a cache."""
    (_, first), (_, stop) = info.boundaries[group : group + 2]
    with _open(file, footers.get(file)) as stored:
        footers[file] = stored.metadata
        names = _column_names(stored)
        wanted = list({names[index] for index in columns.values()})
        rows = _rows_per_chunk(file, stored, group, wanted)
        for batch in stored.iter_batches(rows, [group], wanted, use_threads=False):
            table = _with_nanoseconds(flatten(pa.table(batch)), stored.schema)
            indices = {name: table.schema.get_field_index(names[index]) for name, index in columns.items()}
            yield first, arrow_chunk(table, indices, file, first)
            first += batch.num_rows
    if first != stop:
        raise damaged(file.path, "Parquet", f"row group {group} lacks rows")


def value_ranges(
    file: DataFile, group: int, columns: Mapping[str, int], footers: dict[DataFile, Any]
) -> dict[str, Any]:
    """Return, as an Arrow array, the least and greatest value of each column for which a row group states them."""
    with _open(file, footers.get(file)) as stored:
        footers[file], schema = stored.metadata, flatten(pa.Table.from_batches([], stored.schema_arrow)).schema
        by_path = _column_metadata(stored, group, [schema.names[index] for index in columns.values()])
        declared_types = {column.path: column.physical_type for column in stored.schema}
    ranges = {}
    for name, index in columns.items():
        field = schema.field(index)
        with suppress(KeyError, ValueError, TypeError, OverflowError, pa.ArrowException):
            column = by_path[field.name]
            if column.physical_type != declared_types[field.name]:  # damage, for which `statistics` aborts the process
                continue
            if (statistics := column.statistics) and statistics.has_min_max:
                kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
                ends = pa.array([statistics.min, statistics.max], kind)
                ranges[name] = ends.cast(pa.string()) if pa.types.is_large_string(kind) else ends
    return ranges


def _column_names(stored: Any) -> tuple[str, ...]:
    return tuple(flatten(pa.Table.from_batches([], stored.schema_arrow)).column_names)


def _column_metadata(stored: Any, group: int, wanted: list[str]) -> dict[str, Any]:
    """Return a row group's metadata for each stored column that is wanted or lies within a wanted one, by its path."""
    names, paths = set(wanted), stored.reader.column_paths
    chosen = [index for index, path in enumerate(paths) if not names.isdisjoint(accumulate(path, "{}.{}".format))]
    # Damaged metadata makes `column` abort the process. Reading no rows raises an error for it instead.
    next(stored.reader.iter_batches(0, [group], chosen, use_threads=False), None)
    row_group = stored.metadata.row_group(group)
    return {".".join(paths[index]): row_group.column(index) for index in chosen}


def _rows_per_chunk(file: DataFile, stored: Any, group: int, wanted: list[str]) -> int:
    """Choose how many rows to decode at a time. A few stored bytes may stand for a long value in every row."""
    rows, row_bytes, dictionaries = max(stored.metadata.row_group(group).num_rows, 1), 1, {}
    for path, column in _column_metadata(stored, group, wanted).items():
        values, size = -(-column.num_values // rows), column.total_uncompressed_size // rows
        if values > MAX_LINE_BYTES // 2 or size > 8 * MAX_LINE_BYTES:
            name = quote(path.partition(".")[0])
            problem = f"column {name} holds more than the limit of {MAX_LINE_BYTES >> 20} MiB for a row."
            raise DataError(f"{file}, row group {group}: {problem}\nShorten its cells.")
        row_bytes += max(8 * (values - 1), size - 16, 0)  # beyond that of one number
        may_expand = column.total_uncompressed_size * values * min(rows, BLOCK_ROWS) > _MAX_CHUNK_BYTES
        if may_expand and column.physical_type == "BYTE_ARRAY" and column.has_dictionary_page:
            dictionaries[path] = values
    if dictionaries:  # a column's first row comes with its whole dictionary
        with _open(file, stored.metadata, list(dictionaries)) as coded:
            for path, values in dictionaries.items():
                for batch in islice(coded.iter_batches(1, [group], [path], use_threads=False), 1):
                    row_bytes += values * _longest_in_dictionary(batch.column(0))
    return BLOCK_ROWS if row_bytes * BLOCK_ROWS <= _MAX_CHUNK_BYTES else max(_SHORT_CHUNK_BYTES // row_bytes, 1)


def _longest_in_dictionary(array: Any) -> int:
    while pa.types.is_nested(array.type) and array.type.num_fields:
        array = array.field(0) if pa.types.is_struct(array.type) else array.values
    return pc.max(pc.binary_length(array.dictionary)).as_py() or 0 if pa.types.is_dictionary(array.type) else 0


def _with_nanoseconds(table: Any, schema: Any) -> Any:
    """Give INT96 times Arrow's usual unit where they fit it. They are read in microseconds, which reach 9999."""
    if pa.timestamp("us") in table.schema.types:
        old_style = {column.path for column in schema if column.physical_type == "INT96"}
        for index, name in enumerate(table.column_names):
            if name in old_style:
                with suppress(pa.ArrowInvalid):
                    table = table.set_column(index, name, table[index].cast(pa.timestamp("ns")))
    return table


@contextmanager
def _open(file: DataFile, footer: Any = None, as_dictionary: list[str] | None = None) -> Iterator[Any]:
    try:
        with file.path.open("rb") if isinstance(file.path, RemotePath) else pa.OSFile(str(file.path)) as stream:
            yield pq.ParquetFile(
                stream, metadata=footer, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True,
                coerce_int96_timestamp_unit="us", read_dictionary=as_dictionary,
            )  # fmt: skip
    except (OSError, pa.ArrowInvalid, pa.ArrowNotImplementedError, UnicodeError) as error:
        raise damaged(file.path, "Parquet", error) from None
