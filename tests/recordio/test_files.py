import gc
import io
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import names_here, reader_fault, refused, write

from slotrec import DataError, reader, recordio
from slotrec.recordio import Compressor, LoDTensor, RecordIOWriter, RecordWriter

KINDS = [("fluid", 0), ("fluid", 1), ("go", 0), ("go", 1), ("go", 2)]
DTYPES = ["bool", "int16", "int32", "int64", "float16", "float32", "float64", "uint8", "int8"]


def write_bytes(records, path="f", *options, **more):
    with RecordWriter(path, *options, **more) as writer:
        for record in records:
            writer.write(record)
    return path


def write_tensors(records, path="f", *options):
    with RecordIOWriter(path, *options) as writer:
        for record in records:
            for tensor in record:
                writer.append_tensor(tensor)
            writer.complete_append_tensor()
    return path


@given(st.lists(st.binary(max_size=40) | st.integers(0, 70_000).map(bytes), max_size=20), st.sampled_from(KINDS),
       st.integers(0, 12))  # fmt: skip
def test_byte_records_come_back(records, kind, per_chunk):
    write_bytes(records, "f", kind[1], per_chunk, dialect=kind[0])
    chunks = recordio.index("f")
    assert list(recordio.scan("f")) == records
    assert len(chunks) == -(-len(records) // max(per_chunk, 1))
    for chunk in chunks:
        assert (chunk.dialect, chunk.compressor) == kind
        assert list(recordio.scan("f", chunks=[chunk])) == records[chunk.first_record :][: chunk.num_records]


@st.composite
def tensors(draw):
    rows, lod = draw(st.integers(0, 5)), []
    shape = [rows, *draw(st.lists(st.integers(0, 3) | st.just(130), max_size=2))]
    for _ in range(draw(st.integers(0, 4))):
        lod.insert(0, [0, *sorted(draw(st.lists(st.integers(0, rows), max_size=3))), rows])
        rows = len(lod[0]) - 1
    return np.random.default_rng(rows).integers(100, size=shape).astype(draw(st.sampled_from(DTYPES))), lod


@given(st.lists(st.lists(tensors(), max_size=3), max_size=3), st.sampled_from([1, 9]))
def test_tensors_come_back(records, copies):
    """Nine copies fill a chunk with records of one form, which are read as one array."""
    records = [[(array + np.array(n, array.dtype), lod) for array, lod in r] for r in records for n in range(copies)]
    write_tensors([[LoDTensor(*pair) for pair in record] for record in records], "f", 1, 9)
    for found, record in zip(recordio.read_tensors("f"), records, strict=True):
        for tensor, (array, lod) in zip(found, record, strict=True):
            np.testing.assert_array_equal(np.array(tensor), array, strict=True)
            assert np.asarray(tensor).flags.aligned and np.asarray(tensor).flags.writeable
            assert tensor.lod() == lod
            assert tensor.recursive_sequence_lengths() == [np.diff(level).tolist() for level in lod]


def test_records_of_one_size_but_not_of_one_form_keep_their_own():
    records = [[LoDTensor(np.arange(6).reshape(2, 3) + n, [[0, n % 3, 2]])] for n in range(9)]
    records[5] = [LoDTensor(np.ones((3, 2)), [[0, 1, 3]])]
    found = [(t.lod(), np.array(t).tolist()) for (t,) in recordio.read_tensors(write_tensors(records))]
    assert found == [(t.lod(), np.array(t).tolist()) for (t,) in records]


def test_large_chunks_are_read_ahead_without_spoiling_each_other(no_thread_left):
    records = [np.random.default_rng(n).bytes(30_000 + n) for n in range(60)]
    for compressor in Compressor:
        assert list(recordio.scan(write_bytes(records, "f", compressor, 3))) == records
    abandoned = recordio.scan("f")
    assert [next(abandoned) for _ in range(10)] == records[:10]
    abandoned.close()


def test_any_memory_order_is_stored_row_by_row_and_a_tensor_as_it_was_when_appended():
    array = np.arange(6, dtype=">i4").reshape(2, 3).T
    with RecordIOWriter("f") as writer:
        writer.append_tensor(array)
        array[:] = 0
        writer.complete_append_tensor()
    assert np.array(next(recordio.read_tensors("f"))[0]).tolist() == [[0, 3], [1, 4], [2, 5]]


def test_what_cannot_be_stored_is_refused():
    with RecordIOWriter("f") as writer:
        for dtype in ("uint16", "uint64", "complex64", "str"):
            with refused(TypeError, "cannot be stored"):
                writer.append_tensor(np.zeros(2, dtype))
        for lod in ([[0, 3]], [[1, 2]], [[0, 2, 1, 2]], [[0, 3], [0, 1, 2]]):
            with refused(ValueError, "LoD"):
                writer.append_tensor(LoDTensor(np.zeros(2), lod))
    with refused(ValueError, "no gzip"):
        RecordIOWriter("f", Compressor.Gzip)
    with refused(DataError, "no/f", "No such file"):
        RecordWriter("no/f")
    with refused(DataError, "folder or a device"):
        RecordWriter(os.devnull)
    with RecordWriter("g") as writer, pytest.raises(TypeError):
        writer.write(5)


def test_text_and_buffers_are_stored_whole():
    assert list(recordio.scan(write_bytes(["café", np.ones(2, "<i2")]))) == ["café".encode(), b"\1\0\1\0"]


def test_closing_on_an_unfinished_record_is_an_error_and_loses_nothing():
    writer = RecordIOWriter("f")
    writer.append_tensor([1, 2])
    with refused(ValueError, "unfinished"):
        writer.close()
    assert not Path("f").exists()
    writer.complete_append_tensor()
    writer.close()
    writer.close()
    assert len(list(recordio.scan("f"))) == 1
    with refused(ValueError, "is closed"):
        writer.append_tensor([1])
    with refused(ValueError, "unfinished"), RecordIOWriter("g") as writer:
        writer.append_tensor([1])
    assert names_here() == ["f"]


@reader_fault(15)
def test_a_failed_or_forgotten_writer_leaves_the_old_file(caplog):
    write_bytes([b"old"])
    with pytest.raises(KeyError), recordio.create_recordio_writer("f", max_num_records=1) as writer:
        writer.complete_append_tensor()
        raise KeyError
    with refused(ValueError, "wrote nothing"):
        writer.close()
    RecordWriter("f").write(b"new")
    gc.collect()
    assert "never closed" in caplog.text
    assert (names_here(), list(recordio.scan("f"))) == (["f"], [b"old"])


def test_a_killed_writer_leaves_no_file_of_its_name():
    script = "import os, slotrec.recordio as r; w = r.RecordWriter('f', 1, 1); w.write(b'a'); os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert [name[0] for name in names_here()] == ["."]


class Trickle(io.RawIOBase):
    def __init__(self, data):
        self.data = io.BytesIO(data)

    def readinto(self, buffer):
        return self.data.readinto(memoryview(buffer)[:1])


def test_a_stream_may_give_a_byte_at_a_time():
    data = Path(write_bytes([b"a", b"bb", b"ccc"], "f", 1, 2)).read_bytes()
    seekable = io.BytesIO(data)
    for stream in (Trickle(data), seekable, seekable):
        assert list(recordio.scan(stream)) == [b"a", b"bb", b"ccc"]
    with refused(recordio.RecordIOError, f"chunk 1 at offset {recordio.index('f')[1].offset}"):
        list(recordio.scan(Trickle(data[:-1])))


def test_joined_files_of_any_kinds_are_one_file():
    parts = [Path(write_bytes([f"{kind}"], "f", kind[1], dialect=kind[0])).read_bytes() for kind in KINDS]
    assert list(recordio.scan(write("all", b"".join(parts)))) == [f"{kind}".encode() for kind in KINDS]


@reader_fault(14)
@pytest.mark.parametrize(("batches", "sizes"), [(12, [3, 3, 3, 3]), (3, [3]), (7, [3, 3, 1]), (0, [])])
def test_converters_write_every_batch(batches, sizes):
    feeder = reader.DataFeeder([reader.data("x", [1], "int64"), reader.data("y", [2])])
    source = reader.batch(lambda: ((n, [n, 0.5]) for n in range(2 * batches)), 2)
    assert recordio.convert_reader_to_recordio_files("a.recordio", 3, source, feeder, feed_order=["y", "x"]) == batches
    assert recordio.convert_reader_to_recordio_file("whole", source, feeder) == batches
    files = [list(recordio.read_tensors(f"a-{n:05}.recordio")) for n in range(len(names_here()) - 1)]
    assert list(map(len, files)) == sizes
    assert [v for file in files for _, x in file for v in np.ravel(x)] == list(range(2 * batches))
    assert [v for x, _ in recordio.read_tensors("whole") for v in np.ravel(x)] == list(range(2 * batches))
    with refused(AssertionError, ".recordio"):
        recordio.convert_reader_to_recordio_files("a.bin", 3, source, feeder)


def test_samples_are_pickled_into_shards_and_stale_ones_are_told_of(caplog):
    assert recordio.convert(".", lambda: range(7), 3, "part") == 7
    assert [list(recordio.read_pickles(f"part-0000{n}")) for n in range(3)] == [[0, 1, 2], [3, 4, 5], [6]]
    recordio.convert(".", lambda: range(6), 3, "part")
    assert "part-00002 is left from an earlier conversion" in caplog.text


def test_neither_package_imports_torch_or_numba():
    script = "import sys, slotrec.recordio, slotrec.reader; print({'torch', 'numba', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
