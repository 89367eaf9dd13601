"""Converts Arrow's many types to the few that features read, and normalises text."""

import re
import unicodedata
from contextlib import suppress
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

_UNUSUAL_SPACES = "\u00a0\u2002\u2003\u2009\u200b\u202f\u3000\ufeff"
_MANY_MARKS = re.compile(r"[^\w\x00-\x7f]{32}")  # a combining mark is neither a word character nor ASCII
_VIEWS = {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}


def is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def plain_array(array: Any) -> Any:
    """Replace views, run-end encoding and extension types, which few Arrow functions take, by the ordinary types."""
    kind = array.type
    if not kind.num_fields and not isinstance(kind, pa.BaseExtensionType | pa.DictionaryType):
        return array.cast(_VIEWS[kind]) if kind in _VIEWS else array
    if isinstance(kind, pa.BaseExtensionType):
        return as_text(array) if kind.extension_name == "arrow.uuid" else plain_array(array.storage)
    if isinstance(kind, pa.RunEndEncodedType):
        return plain_array(pc.run_end_decode(array))
    if isinstance(kind, pa.DictionaryType):
        values = plain_array(array.dictionary)
        return array if values.type == kind.value_type and not values.type.num_fields else values.take(array.indices)
    is_view = isinstance(kind, pa.ListViewType | pa.LargeListViewType)
    if is_view or (is_list(kind) and plain_array(array[:0].flatten()).type != kind.value_type):
        offsets = np.concatenate([[0], np.cumsum(pc.list_value_length(array).fill_null(0).to_numpy())])
        return pa.LargeListArray.from_arrays(offsets, plain_array(array.flatten()), mask=array.is_null())
    return array


def as_text(array: Any, by_cell: bool = False) -> Any:
    """Convert any array to valid UTF-8 strings. A cell whose bytes are not UTF-8 is spelt in hexadecimal.

    If most cells are not UTF-8, the column is taken for raw bytes, and all are spelt so. `by_cell` turns that off.
    """
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        if not isinstance(array.type, pa.BaseExtensionType):
            text = array if pa.types.is_string(array.type) else _unsliced(array).cast(pa.string())
            if not is_ascii(text):
                text.validate(full=True)  # Parquet does not check its strings
            return text
    if array.type in (pa.string(), pa.large_string()):
        array, by_cell = array.cast(pa.large_binary()), True
    cells = array.to_pylist()
    texts = [cell if cell is None else _decoded(cell) if isinstance(cell, bytes) else str(cell) for cell in cells]
    is_raw = not by_cell and 2 * (texts.count(None) - array.null_count) > len(array) - array.null_count
    pairs = zip(cells, texts, strict=True)
    return pa.array(
        [cell.hex() if cell is not None and (is_raw or text is None) else text for cell, text in pairs], pa.string()
    )


def _unsliced(array: Any) -> Any:
    """Copy an array if it is a slice. Arrow 27's `ascii_lower` returns wrong bytes for text that was cast from one."""
    return pa.concat_arrays([array]) if array.offset else array


def _decoded(cell: bytes) -> str | None:
    with suppress(UnicodeDecodeError):
        return cell.decode()
    return None


def string_buffers(array: Any) -> tuple[NDArray[np.uint8], NDArray[np.int32]]:
    """Return a string array's bytes and offsets for the kernels. A null becomes an empty cell."""
    array = array.fill_null("") if array.null_count else array
    if not len(array):
        return np.zeros(0, np.uint8), np.zeros(1, np.int32)
    _, offsets, data = array.buffers()
    return np.frombuffer(data or b"", np.uint8), np.frombuffer(offsets, np.int32, len(array) + 1, 4 * array.offset)


def is_ascii(array: Any) -> bool:
    text, offsets = string_buffers(array)
    return bool(text[offsets[0] : offsets[-1]].max(initial=0) < 128)


def normalized(array: Any, ignore_case: bool = False) -> Any:
    """Normalise strings to NFC, strip the unusual spaces around them, and perhaps fold their letter case."""
    if is_ascii(array):
        return pc.ascii_lower(array) if ignore_case else array
    coded = array.dictionary_encode()
    cells = [_composed(cell).strip(_UNUSUAL_SPACES) for cell in coded.dictionary.to_pylist()]
    if ignore_case:
        cells = [_composed(cell.casefold()) for cell in cells]
    return pa.array(cells, pa.string()).take(coded.indices)


def _composed(cell: str) -> str:
    """Return the NFC form. Python sorts combining marks in quadratic time, so long runs of them are sorted here."""
    if len(cell) > 32 and _MANY_MARKS.search(cell):
        letters = "".join(unicodedata.normalize("NFD", cell[at : at + 32]) for at in range(0, len(cell), 32))
        runs = groupby(letters, lambda letter: unicodedata.combining(letter) > 0)
        cell = "".join("".join(sorted(run, key=unicodedata.combining)) for _, run in runs)
    return unicodedata.normalize("NFC", cell)


def concat_columns(arrays: list[Any]) -> Any:
    """Concatenate a column's chunks. If their types differ, as in JSON or across files, the result is text."""
    arrays = [array.dictionary_decode() if pa.types.is_dictionary(array.type) else array for array in arrays]
    if len({array.type for array in arrays}) == 1:
        return pa.concat_arrays(arrays)
    if not any(is_list(array.type) for array in arrays):
        return pa.concat_arrays(list(map(as_text, arrays)))
    cells = (cell if isinstance(cell, list) else [cell] for array in arrays for cell in array.to_pylist())
    return pa.array([[str(value) for value in cell if value is not None] for cell in cells], pa.list_(pa.string()))
