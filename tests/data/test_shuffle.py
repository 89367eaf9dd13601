import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from slotrec.core import Batch, Ragged, Schema
from slotrec.data.shuffle import ShuffleWindow

LENGTHS = {"single": [1, 1], "uneven": [0, 2], "longer": [1, 3], "weighted": [1, 1]}


def block(kind, rows, rng):
    lengths = LENGTHS[kind] * rows
    ids = Ragged.from_lengths(rng.integers(1000, size=sum(lengths)), lengths)
    weights = rng.random(ids.values.size, np.float32) if kind == "weighted" else None
    dense, labels = rng.random((2, rows, 1), np.float32)
    return Batch(Schema(("a", "b")), Ragged(ids.values, ids.offsets, weights), dense, labels, {"n": rng.random(rows)})


def columns(batch):
    arrays = batch.ids.values, batch.ids.offsets, batch.ids.weights_or_ones, batch.dense, batch.labels
    return [array.tolist() for array in (*arrays, batch.metadata["n"])]


@given(st.lists(st.lists(st.tuples(st.sampled_from(["single", *LENGTHS]), st.integers(0, 5)), min_size=1), max_size=3))
def test_a_reused_window_gives_back_its_rows_whether_or_not_each_bag_has_one_id(fillings):
    window, rng = ShuffleWindow(8), np.random.default_rng(0)
    for filling in fillings:
        blocks = [block(kind, rows, rng) for kind, rows in filling]
        window.clear()
        for each in blocks:
            window.add(each)
        window.set_order((1,))
        whole = Batch.concat(blocks)
        order = np.random.default_rng((1,)).permutation(len(whole))
        bags = whole.ids.take((2 * order[:, None] + [0, 1]).ravel())
        wanted = Batch(whole.schema, bags, whole.dense[order], whole.labels[order], {"n": whole.metadata["n"][order]})
        assert columns(window.cut(0, len(whole))) == columns(wanted)
