"""The files in which Paddle saves weights. Nothing in them is run."""

import codecs
import math
import pickle
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotrec.core import CheckpointError
from slotrec.core.wording import printable, quote

_TYPES = {0: "?", 1: "<i2", 2: "<i4", 3: "<i8", 4: "<f2", 5: "<f4", 6: "<f8", 20: "u1", 21: "i1"}


@dataclass(frozen=True)
class Variable:
    """`rows` are the ids of the rows of `values`, if it holds only some of a table's."""

    values: NDArray[Any]
    rows: NDArray[np.int64] | None = None


def read_variable(path: Path) -> Variable:
    """One file of `save_persistables`. No tag tells a LoDTensor from SelectedRows: one of them ends with the file."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"{printable(str(path))}: cannot be read: {error.strerror}.") from None
    problems = []
    for parse in (_lod_tensor, _selected_rows):
        try:
            found = parse(cursor := _Cursor(data))
            if cursor.at == len(data):
                return found
            problems.append("it goes on after its first tensor, as a file of several, which has no names, does")
        except ValueError as error:
            problems.append(str(error))
    raise CheckpointError(
        f"{printable(str(path))}: this is not one whole Paddle tensor: {problems[0]}.\n"
        "Use a folder that save_persistables wrote without a filename, or a .pdparams file."
    )


class _Cursor:
    def __init__(self, data: bytes) -> None:
        self.data, self.at = data, 0

    def take(self, size: int) -> memoryview:
        if not 0 <= size <= len(self.data) - self.at:
            raise ValueError(f"it is cut short at byte {self.at:,}")
        self.at += size
        return memoryview(self.data)[self.at - size : self.at]

    def number(self, code: str) -> int:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            value |= ((byte := self.number("B")) & 127) << shift
            if byte < 128:
                return value
        raise ValueError("a number in it is too long")

    def version(self) -> None:
        if found := self.number("I"):
            raise ValueError(f"its version is {found}, not 0")


def _lod_tensor(cursor: _Cursor) -> Variable:
    cursor.version()
    for _ in range(cursor.number("Q")):
        cursor.take(cursor.number("Q"))
    return Variable(_tensor(cursor))


def _selected_rows(cursor: _Cursor) -> Variable:
    cursor.version()
    rows = np.frombuffer(cursor.take(8 * cursor.number("Q")), "<i8")
    cursor.number("q")  # the height of the whole table
    if (values := _tensor(cursor)).shape[:1] != rows.shape:
        raise ValueError("its rows and their ids differ in number")
    return Variable(values, rows)


def _tensor(cursor: _Cursor) -> NDArray[Any]:
    cursor.version()
    about, kind, shape = _Cursor(bytes(cursor.take(cursor.number("i")))), None, []
    while about.at < len(about.data):
        tag, value = about.varint(), about.varint()
        if tag == 0x08:
            kind = _TYPES.get(value)
        elif tag == 0x10:
            shape.append(value)
        elif tag == 0x12:  # the dimensions, packed
            packed = _Cursor(bytes(about.take(value)))
            while packed.at < value:
                shape.append(packed.varint())
        else:
            raise ValueError("its description has an unknown field")
    if kind is None or len(shape) > 9:
        raise ValueError("its type or shape is unknown")
    return np.frombuffer(cursor.take(math.prod(shape) * np.dtype(kind).itemsize), kind).reshape(shape)


class _Array:
    """Stands in for an ndarray while unpickling, so that NumPy is given no state from the file."""

    def __init__(self, *_: Any) -> None:
        self.values: NDArray[Any] | None = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, kind, fortran, data = state
        data = data.encode("latin1") if isinstance(data, str) else data
        self.values = np.frombuffer(data, kind.dtype).reshape(shape, order="F" if fortran else "C")


class _Type:
    def __init__(self, code: str, *_: Any) -> None:
        if not isinstance(code, str) or np.dtype(code).kind not in "biuf":
            raise pickle.UnpicklingError(f"it holds an array of {quote(code)}, not of numbers")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            "numpy.core.multiarray._reconstruct": _Array,
            "numpy._core.multiarray._reconstruct": _Array,
            "numpy.ndarray": _Array,
            "numpy.dtype": _Type,
            "collections.OrderedDict": dict,
            "_codecs.encode": lambda text, _: codecs.encode(text, "latin1"),
        }
        if f"{module}.{name}" not in allowed:
            raise pickle.UnpicklingError(f"it asks for {quote(f'{module}.{name}')}, and only arrays are allowed")
        return allowed[f"{module}.{name}"]


def read_pdparams(path: Path) -> dict[str, Variable]:
    """The arrays of a pickled dict, by name."""
    try:
        with path.open("rb") as file:
            found = _Unpickler(file, encoding="latin1").load()
        arrays = {str(name): value.values for name, value in found.items() if isinstance(value, _Array)}
    except Exception as error:  # a damaged pickle raises nearly anything
        raise CheckpointError(
            f"{printable(str(path))}: this is not a whole .pdparams file: {printable(str(error))[:200]}.\n"
            "Copy it again, or save it with fluid.save."
        ) from None
    return {name: Variable(values) for name, values in arrays.items() if values is not None}
