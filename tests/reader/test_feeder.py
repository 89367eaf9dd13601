import numpy as np
import pytest
from support import reader_fault, refused

from slotrec.reader import DataFeeder, batch, data


def fed(values, *declared):
    return DataFeeder([data("x", *declared)], None).feed([(value,) for value in values])["x"]


@pytest.mark.parametrize(
    ("declared", "values", "shape", "lod"),
    [
        (([1], "int64"), [1, 2.0], [2, 1], []),
        (([-1, 2, 2], "float32"), [[1, 2, 3, 4]], [1, 2, 2], []),
        (([None, 4], "float32"), [np.ones((2, 2))], [1, 4], []),
        (([-1], "int8"), [[1], [2]], [2], []),
        (([-1, -1], "float32"), [[1, 2, 3]], [1, 3], []),
        (([1], "int64", 1), [[1, 2], [], [3]], [3, 1], [[0, 2, 2, 3]]),
        (([1], "int64", 1), [[], []], [0, 1], [[0, 0, 0]]),
        (([2], "float32", 1), [np.ones((3, 2))], [3, 2], [[0, 3]]),
        (([1], "int64", 2), [[[1, 2], [3]], [[4]]], [4, 1], [[0, 2, 3], [0, 2, 3, 4]]),
        (([1], "int64"), [], [0, 1], []),
    ],
)
def test_a_field_gets_its_declared_form(declared, values, shape, lod):
    tensor = fed(values, *declared)
    assert (tensor.shape(), tensor.lod(), np.array(tensor).dtype.name) == (shape, lod, declared[1])


def test_values_are_kept_exactly():
    assert np.ravel(fed([2**63 - 1, 1.0, True], [1], "int64")).tolist() == [2**63 - 1, 1, 1]
    assert np.ravel(fed(["12", "3"], [1], "int64")).tolist() == [12, 3]
    assert np.ravel(fed([np.inf, 0.1], [1], "float32")).tolist() == [np.inf, np.float32(0.1)]


@reader_fault(8)
@pytest.mark.parametrize(
    ("declared", "values", "problem"),
    [
        (([1], "int64"), [1, 2.9], "2.9 in row 1"),
        (([1], "uint8"), [300], "300"),
        (([1], "uint8"), [-1], "-1"),
        (([1], "int64"), [2**63], "9223372036854775808"),
        (([1], "int64"), [2**63, -1], "cannot be int64"),
        (([1], "int64"), [np.nan], "nan"),
        (([1], "bool"), [2], "2"),
        (([1], "float16"), [1e6], "float16 cannot hold"),
        (([1], "float32"), [None], "None"),
        (([1], "float32"), ["a"], "cannot be float32"),
        (([2, 2], "float32"), [range(8)], "shape [1, 8]"),
        (([2, 2], "float32"), [range(3)], "shape [1, 3]"),
        (([3], "float32"), [[1, 2]], "shape [1, 2]"),
        (([2], "float32"), [1, 2], "shape [2]"),
        (([2], "float32"), [[1, 2], [3]], "unequal length"),
        (([1], "int64", 1), [1], "not nested"),
    ],
)
def test_nothing_is_changed_to_fit(declared, values, problem):
    with refused(ValueError, "field 'x'", problem):
        fed(values, *declared)


def test_a_sample_has_every_field():
    feeder = DataFeeder([data("x", [1]), data("y", [1])])
    for samples in ([(1, 2), (1,)], [1, 2]):
        with refused(AssertionError, "2 fields"):
            feeder.feed(samples)
    with refused(TypeError, "data(name"):
        DataFeeder(["x"])


def test_decorate_reader():
    feeder, batches = DataFeeder(["x"], None, {"x": data("x", [1], "int64")}), batch(lambda: zip(range(5)), 2)
    assert [np.ravel(feed["x"]).tolist() for feed in feeder.decorate_reader(batches, False)()] == [[0, 1], [2, 3], [4]]
    assert list(map(len, feeder.decorate_reader(batches, True, 2)())) == [2]
    with refused(ValueError, "2 places"):
        list(feeder.decorate_reader(batches, True, 2, drop_last=False)())
