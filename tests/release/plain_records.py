"""RecordIO, Paddle's tensors and safetensors, read in the plainest way. What is not whole raises ValueError."""

import io
import math
import struct
import zlib
from itertools import pairwise

import cramjam
import numpy as np
from release.plain_text import need

DTYPES = {0: "?", 1: "<i2", 2: "<i4", 3: "<i8", 4: "<f2", 5: "<f4", 6: "<f8", 20: "u1", 21: "i1"}

_STREAM = b"\xff\x06\0\0sNaPpY"


class Cursor(io.BytesIO):
    @property
    def left(self):
        return len(self.getbuffer()) - self.tell()

    def take(self, size):
        need(0 <= size <= self.left)
        return self.read(size)

    def number(self, size, order="little"):
        return int.from_bytes(self.take(size), order)

    def skips(self, mark):
        found = self.getvalue().startswith(mark, self.tell())
        self.read(len(mark) * found)
        return found

    def varint(self):
        value = 0
        for shift in range(0, 70, 7):
            value |= ((byte := self.number(1)) & 127) << shift
            if byte < 128:
                return value
        raise ValueError


def _unsnappy(payload, dialect):
    """Each block goes to the library by itself, which checks its checksum."""
    data, plain, signature = Cursor(payload), b"", b"snappy\0" if dialect == "fluid" else _STREAM
    need(data.skips(signature))
    while data.left:
        if data.skips(signature):
            continue
        if dialect == "fluid":
            kind, size, checksum = int(not data.number(1)), data.number(2, "big"), data.take(4)[::-1]
            body = checksum + data.take(size)
        else:
            kind, body = data.number(1), data.take(data.number(3))
        need(kind < 2 or 0x80 <= kind < 0xFF)
        try:
            frame = _STREAM + struct.pack("<I", len(body) << 8 | kind) + body
            plain += bytes(cramjam.snappy.decompress(frame)) if kind < 2 else b""
        except cramjam.DecompressionError:
            raise ValueError from None
    return plain


def _gunzip(payload):
    try:
        plain = (stream := zlib.decompressobj(31)).decompress(payload)
    except zlib.error:
        raise ValueError from None
    need(stream.eof and not stream.unused_data)
    return plain


def _chunk(data):
    magic, *words = struct.unpack("<5I", data.take(20))
    dialect = "fluid" if words[2] <= 2 else "go"
    number, checksum, compressor, size = words if dialect == "fluid" else (words[3], *words[:3])
    need(magic == 0x01020304 and compressor <= 1 + (dialect == "go"))
    need(zlib.crc32(payload := data.take(size)) == checksum)
    plain = Cursor(_gunzip(payload) if compressor == 2 else _unsnappy(payload, dialect) if compressor else payload)
    records = []
    while plain.left:
        records.append(plain.take(plain.number(4)))
    need(len(records) == number)
    return records


def records_in(file):
    """Those before the first damage, and whether there is none."""
    data, records = Cursor(file), []
    try:
        while data.left:
            records += _chunk(data)
    except ValueError:
        return records, False
    return records, True


def _tensor(data):
    need(data.number(4) == 0 and (size := data.number(4)) <= 4096)
    about, dtype, shape, name = Cursor(data.take(size)), None, [], ""
    while about.left:
        match about.varint():
            case 0x08:
                dtype = DTYPES.get(about.varint())
            case 0x10:
                shape.append(about.varint())
            case 0x12:
                packed = Cursor(about.take(about.varint()))
                while packed.left:
                    shape.append(packed.varint())
            case tag:
                need(tag == 8002 and (named := about.take(about.varint()))[:1] == b"\1")
                name = named[1:].decode(errors="replace")
    need(dtype and len(shape) <= 32 and math.prod(filter(None, shape)) < 2**59)
    return np.dtype(dtype), shape, data.take(math.prod(shape) * np.dtype(dtype).itemsize), name


def _lod_tensor(data):
    need(data.number(4) == 0)
    lod = [np.frombuffer(data.take(data.number(8)), "<i8").tolist() for _ in range(data.number(8))]
    dtype, shape, elements, name = _tensor(data)
    for level, inner in pairwise([*lod, None]):
        need(level[:1] == [0] and level == sorted(level))
        need(level[-1:] == (shape[:1] if inner is None else [len(inner) - 1]))
    return dtype, shape, elements, name, lod


def tensors_in(record):
    """(dtype, shape, elements, name, LoD) of each."""
    data = Cursor(record)
    tensors = [_lod_tensor(data) for _ in range(data.number(4))]
    need(not data.left)
    return tensors


def variable_in(file):
    """(dtype, shape, elements, the rows' ids or None) of a LoDTensor or of SelectedRows."""
    try:
        return *tensors_in(b"\1\0\0\0" + file)[0][:3], None
    except ValueError:
        data = Cursor(file)
    need(data.number(4) == 0)
    rows, _ = np.frombuffer(data.take(8 * data.number(8)), "<i8").tolist(), data.take(8)
    dtype, shape, elements, _ = _tensor(data)
    need(shape[:1] == [len(rows)] and not data.left)
    return dtype, shape, elements, rows
