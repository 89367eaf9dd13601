"""What holds for every built-in model."""

from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from planted import CASES, planted_job
from rigs import RULE, SHAPES, Rig, steps

import slotrec
from slotrec.checkpoint import Checkpoint, Shelf
from slotrec.cluster.server import TableServer, Terms
from slotrec.cluster.sharded import open_sharded
from slotrec.cluster.strategies import Remote, Sync, dense_spans
from slotrec.cluster.wire import Link, Listener
from slotrec.core import Batch, Ragged
from slotrec.metrics.ranking import NO_SCORE
from slotrec.models.catalog import BUILT_IN
from slotrec.training.blueprint import Blueprint
from slotrec.training.compute import Compute
from slotrec.training.exchange import Exchange
from slotrec.training.network import Network

each_shape = pytest.mark.parametrize(("model", "options"), SHAPES, ids=[" ".join([n, *own]) for n, own in SHAPES])


def scores(exchange, batches):
    """Each row's logits, and its best scores if the model chooses. What depends on drawn negatives is left out."""
    exchange = exchange if isinstance(exchange, Exchange) else Exchange(exchange, False)
    parts = [
        np.column_stack([outputs[name] for name in ("logit", "top_scores") if name in outputs])
        for outputs in steps(exchange, batches)
    ]
    found = np.concatenate(parts)
    assert np.isfinite(found).all() and np.ptp(found[found > NO_SCORE]) > 0
    return found


def test_every_model_has_a_case():
    assert set(CASES) == set(BUILT_IN)


@pytest.mark.parametrize("model", CASES)
def test_it_learns_its_signal_and_does_not_without_its_mechanism(model, monkeypatch):
    case, job = CASES[model], planted_job(model)
    sign = -1 if case.high < 0 else 1
    case.handicap(monkeypatch)
    whole = sign * slotrec.run(job)[-1].metrics[case.metric]
    if callable(case.removed):
        case.removed(monkeypatch)
    without = sign * slotrec.run(job, {} if callable(case.removed) else case.removed)[-1].metrics[case.metric]
    assert whole > case.high and without < case.low, (whole, without)


@each_shape
def test_every_parameter_and_table_gets_a_gradient(model, options):
    sizes = {}

    class Watching(Exchange):
        def push(self, update, threads):
            dense = self.network.dense
            found = {name: own for name, own in dense.arrays(0)[1].items() if own.size}
            for table, gradient in zip(self.network.tables, update.gradients, strict=True):
                found |= {f"table {name}": gradient[0, :, columns] for name, columns in table.group.columns.items()}
            sizes.update({name: sizes.get(name, 0) + np.abs(own).sum() for name, own in found.items()})
            super().push(update, threads)

    rig = Rig(model, options)
    rig.trained(Watching(rig.network(), True))
    assert sizes and [name for name, size in sizes.items() if not 0 < size < np.inf] == []


@each_shape
def test_a_score_depends_on_neither_batch_nor_padding_and_survives_saving(model, options):
    rig = Rig(model, options)
    network, rows = rig.trained(), rig.rows
    together = scores(network, [rows])
    alone = scores(network, [rows.take(np.array([row])) for row in range(12)])
    assert alone == pytest.approx(together[:12], abs=2e-5, rel=1e-4)

    Shelf(Path("saved"), None).save(Path("saved/0"), {"epoch": 0, **network.describe()}, network.parts())
    checkpoint = Checkpoint.open(Path("saved/0"))
    loaded = Network(Blueprint.from_checkpoint(checkpoint, rig.blueprint.choice), None, 1, "cpu")
    loaded.load(checkpoint)
    assert np.array_equal(scores(loaded, [rows]), together)


@pytest.mark.parametrize("model", BUILT_IN)
def test_unseen_ids_and_empty_slots_give_finite_scores(model):
    rig = Rig(model, {})
    network, rows = rig.trained(), rig.rows.take(np.arange(20))
    unseen = replace(rows, ids=replace(rows.ids, values=rows.ids.values + 10**12))
    empty = replace(rows, ids=Ragged.from_array(np.empty((len(rows.ids), 0))))
    mixed = scores(network, [Batch.concat([rows, unseen, empty]), empty, unseen])
    assert mixed[40:60] == pytest.approx(mixed[60:80], abs=2e-5, rel=1e-4)
    steps(Exchange(network, True), [Batch.concat([rows, empty]), empty])
    scores(network, [rows])


@pytest.mark.parametrize("model", BUILT_IN)
def test_sharded_tables_give_the_same_scores(model):
    rig = Rig(model, {})
    with ExitStack() as stack:
        listeners = [stack.enter_context(closing(Listener(TableServer(), ("127.0.0.1", 0), "t"))) for _ in range(2)]
        servers = [stack.enter_context(closing(Link("server", each.address, "t", "w"))) for each in listeners]
        sharded, worker = rig.network(partial(open_sharded, servers, "p")), rig.network()
        terms = Terms(phase="p", training=True, dense_rule=RULE, table_rule=RULE, workers=1, lock_step=("w",))
        dense = sharded.dense.values.numpy()
        spans = dense_spans(dense.shape[1], 2)
        for server, span in zip(servers, spans, strict=True):
            server.call("begin", terms, dense[:, span], None)
        rig.trained(Sync(worker, servers, terms))
        for server, span in zip(servers, spans, strict=True):
            worker.dense.values.numpy()[:, span] = server.call("end")[0]
            server.call("begin", terms := replace(terms, training=False, lock_step=()), dense[:, span], None)
        assert not any(map(len, worker.tables)) and all(map(len, sharded.tables))
        found = scores(Remote(worker, servers, terms), [rig.rows])
    assert found == pytest.approx(scores(rig.trained(), [rig.rows]), abs=1e-4, rel=1e-3)


@pytest.mark.parametrize("model", BUILT_IN)
def test_two_threads_and_bfloat16_train_much_as_one_does(model):
    rig = Rig(model, {}, batch_size=256)
    slots, rows = len(rig.rows.schema.sparse), [rig.rows.take(np.arange(50))]
    rig.batches = [each.take(np.diff(each.ids.offsets[::slots]).argsort()) for each in rig.batches[:2]]  # unlike halves
    plain, threads, coarse = (
        scores(rig.trained(compute=compute), rows)[:, 0]
        for compute in (Compute(), Compute(threads=2), Compute(precision="bf16"))
    )
    assert threads == pytest.approx(plain, abs=1e-4, rel=1e-3)
    assert np.abs(coarse - plain).mean() < 0.1 * np.abs(plain).mean() + 0.01
