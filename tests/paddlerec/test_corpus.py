"""PaddleRec's own configs, unchanged."""

import json
from pathlib import Path

import pytest
from support import click_job, fault, write

import slotrec
from slotrec.config import load_job


@fault(3)
@pytest.mark.parametrize("model", ["dnn", "deepfm", "fm", "logistic_regression"])
def test_a_rank_config_runs_with_the_originals_row_counts(model, shared, caplog):
    Path("models").symlink_to(shared / "corpus/v1")
    expected = json.loads((shared / "corpus/expected.json").read_text())[f"v1/rank/{model}/config.yaml"]
    passes = slotrec.run(f"models/rank/{model}/config.yaml")
    assert list(dict.fromkeys(result.runner for result in passes)) == expected["mode"]
    assert all(result.rows == expected["datasets"][result.dataset]["samples"] for result in passes)
    assert f"is PaddleRec's {model}" in caplog.text
    assert ('"dense_var" never occurs' in caplog.text and '"dense_feature"' in caplog.text) == (model == "dnn")
    assert "unknown key" not in caplog.text


def test_the_structure_of_every_config_is_accepted(shared):
    expected = json.loads((shared / "corpus/expected.json").read_text())
    for name, about in expected.items():
        config = shared / "corpus" / name
        job = load_job(config, {"workspace": config.parent})
        assert set(job.config.dataset) == set(about["datasets"])


def test_a_stock_models_file_is_not_run(caplog):
    write("rank/fm/model.py", "import paddle.fluid as fluid\nraise SystemExit\n")
    assert slotrec.run(click_job(model="{workspace}/rank/fm/model.py"))[-1].rows == 300
    assert "changes made to it have no effect" in caplog.text
