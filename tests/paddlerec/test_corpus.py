"""PaddleRec's own configs, unchanged."""

import json
from pathlib import Path

import pytest
from support import click_job, fault, refused, write

import slotrec
from slotrec.config import load_job
from slotrec.paddlerec.fingerprints import STOCK
from slotrec.paddlerec.models import fingerprint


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


CODE = "import paddle.fluid as fluid\n\ndef net(x):\n    return fluid.layers.fc(x, size=1)\n"


def test_a_stock_file_maps_to_the_built_in_however_it_was_saved(monkeypatch, caplog):
    monkeypatch.setitem(STOCK, "fm", [fingerprint(write("stock.py", CODE))])
    saved = "\ufeff# mine\n" + CODE.replace("(x, ", "(\n  x,  # input\n  ").replace("    ", "\t")
    write("rank/fm/model.py", saved.replace("\n", "\r\n"))
    assert slotrec.run(click_job(model="{workspace}/rank/fm/model.py"))[-1].rows == 300
    assert "is PaddleRec's fm" in caplog.text


@pytest.mark.parametrize(
    ("named", "changed"),
    [("model.py", "model.py"), ("dygraph_model.py", "net.py"), ("dygraph_model.py", "static_model.py")],
)
@pytest.mark.parametrize(
    "code", [CODE.replace("size=1", "size=2"), CODE.replace("    return", "return"), "import paddle\n("]
)
def test_changed_paddle_code_is_never_replaced(monkeypatch, named, changed, code):
    monkeypatch.setitem(STOCK, "fm", [fingerprint(write("stock.py", CODE))])
    write(f"rank/fm/{changed}", code)
    with refused(
        slotrec.ConfigError, f"{changed} differs from PaddleRec's own fm", "-o phase.train.model=fm", "migrating.md"
    ):
        slotrec.run(click_job(model=f"rank/fm/{named}"))
