"""safetensors files that are written in pieces and read in place, which that library does neither of."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_TYPES = {"I64": "<i8", "F32": "<f4", "I32": "<i4", "F16": "<f2", "I8": "i1", "U8": "u1"}
_NAMES = {np.dtype(kind): name for name, kind in _TYPES.items()}
_ALIGNMENT = 64


class Pieces(NamedTuple):
    """An array that is never whole in memory."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    pieces: Iterable[NDArray[Any]]


def as_bytes(arrays: Mapping[str, NDArray[Any] | Pieces]) -> Iterator[bytes]:
    """The widest types come first, so that each array is aligned."""
    header, end, widest_first = {}, 0, sorted(arrays.items(), key=lambda pair: -pair[1].dtype.itemsize)
    for name, array in widest_first:
        start, end = end, end + math.prod(array.shape) * array.dtype.itemsize
        header[name] = {"dtype": _NAMES[array.dtype], "shape": list(array.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-(len(text) + 8) % _ALIGNMENT)
    yield len(text).to_bytes(8, "little") + text
    for _, array in widest_first:
        yield from (piece.tobytes() for piece in (array.pieces if isinstance(array, Pieces) else [array]))


def arrays_in(data: Any) -> dict[str, NDArray[Any]]:
    """Views of a buffer. One that is not such a file raises ValueError, KeyError or TypeError."""
    start = 8 + int.from_bytes(data[:8], "little")
    return {
        name: np.frombuffer(
            data, _TYPES[own["dtype"]], math.prod(own["shape"]), start + own["data_offsets"][0]
        ).reshape(own["shape"])
        for name, own in json.loads(data[8 : min(start, 1 << 24)]).items()
    }
