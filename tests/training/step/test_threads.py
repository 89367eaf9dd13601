"""How many threads a pass uses, and that their number changes no row."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import write
from support.model_harness import ModelHarness, run_steps
from support.planted import planted_job

import slotrec
from slotrec.checkpoint import Checkpoint
from slotrec.training.step.compute import ComputeConfig
from slotrec.training.step.parameter_store import ParameterStore

pytestmark = pytest.mark.usefixtures("no_thread_left")


@pytest.fixture
def many_cores(monkeypatch):
    monkeypatch.setattr("slotrec.training.step.compute.usable_cores", lambda: 12)


@pytest.mark.parametrize(("layers", "threads"), [([8], 1), ([256, 128], 2), ([1024, 1024], 8)])
def test_a_fused_step_takes_more_threads_for_more_work(layers, threads):
    harness = ModelHarness("dnn", {"fc_sizes": layers, "act": "relu"}, batch_size=512)
    store = ParameterStore(harness.new_state(), True)
    run_steps(store, harness.batches[:1], ComputeConfig(threads=16, kernels=True))
    assert len(store.state.dense.gradients) == threads


@pytest.mark.parametrize("model", ["deepfm", "fm", "dcn"])
def test_batches_that_are_prepared_and_scored_side_by_side_keep_their_order(model, many_cores):
    job, found = planted_job(model, **({} if model == "fm" else {"act": "relu"})), []
    for threads in (1, 12):
        keys = {f"phase.{name}.thread_num": threads for name in ("train", "test")}
        keys |= {f"dataset.{name}.batch_size": 16 for name in ("train", "test")}
        keys |= {"runner.train.epochs": 1, "runner.train.save_checkpoint_path": f"ck{threads}"}
        keys |= {"runner.train.save_checkpoint_interval": 1, "runner.test.runner_result_dump_path": f"{threads}.json"}
        train, test = slotrec.run(job, keys)
        assert Checkpoint.open(Path(f"ck{threads}/0")).manifest.compute.threads == threads
        batches = json.loads(Path(f"{threads}.json").read_text())
        found.append((train.metrics, test.metrics, np.concatenate([batch["logit"] for batch in batches])))
    assert found[0][:2] == found[1][:2] and found[0][2].size == 300
    np.testing.assert_array_equal(found[0][2], found[1][2])


def test_a_bad_line_stops_batches_that_are_scored_side_by_side(many_cores):
    job = planted_job("deepfm", act="relu")
    write("test.txt", Path("test.txt").read_text() + "label:1 user:x\n")
    with pytest.raises(slotrec.DataError, match=r"test\.txt:301"):
        slotrec.run(job, {"runner.train.epochs": 1, "phase.test.thread_num": 12, "dataset.test.batch_size": 16})
