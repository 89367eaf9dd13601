"""The command line: its output, exit statuses and start-up."""

import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support import COMMAND, click_job, command, invoke, write

import slotrec
from slotrec.core.registry import BUILT_IN_NAMES, DEMO_NAMES, ESTIMATOR_NAMES, RECOMMENDER_NAMES


def test_run_prints_results_to_stdout_and_writes_the_summary():
    job = click_job()
    write("train.txt", Path("train.txt").read_text() + "click:x\n")
    write("test.txt", "click:0 user:1\n")
    overrides = ["runner.train.epochs=2", "dataset.train.max_bad_rows=1"]
    done = invoke("run", job, "-o", overrides[0], "-o", overrides[1], "--summary", "out.json")
    assert done.returncode == 0
    assert [line.split(" ")[0] for line in done.stdout.splitlines()] == ["train/train", "train/train", "test/test"]
    assert "Warning: skipped train.txt:601" in done.stderr
    passes = json.loads(Path("out.json").read_text())["passes"]
    keys = ("runner", "phase", "dataset", "epoch", "training", "rows", "skipped_rows")
    assert [tuple(result[key] for key in keys) for result in passes[1:]] == [
        ("train", "train", "train", 1, True, 600, 1),
        ("test", "test", "test", 1, False, 1, 0),
    ]
    assert passes[0]["seconds"] > 0
    assert passes[-1]["metrics"]["auc"] is None
    assert [result["metrics"] for result in passes] == [result.metrics for result in slotrec.run(job, overrides)]


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["run"], "Missing argument"),
        (["run", "nowhere.yaml"], "ConfigError: nowhere.yaml"),
        (["run", "job.yaml", "--summary", "no/out.json"], "ConfigError: --summary"),
        (["run", "job.yaml", "-o", "dataset.train.data_path=job.yaml"], "DataError: job.yaml:1:"),
        (["check", "job.yaml", "-o", "dataset.test.data_path=job.yaml"], "DataError: job.yaml:1:"),
        (["demo", "."], "holds other files"),
    ],
)
def test_a_users_mistake_exits_with_2_and_no_traceback(arguments, phrase):
    click_job()
    done = invoke(*arguments)
    assert done.returncode == 2
    assert phrase in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_a_bug_exits_with_1_and_keeps_its_traceback():
    write("m.py", "from slotrec.models import Model\nclass Mine(Model):\n  def forward(self, inputs): return 1 / 0\n")
    done = command("run", click_job(model="m.py"))
    assert done.returncode == 1
    assert 'm.py", line 3' in done.stderr


def test_check_shows_rows_and_coverage_and_trains_nothing():
    job = click_job()
    write("train.txt", "click:1 user:18446744073709551615 item:2 tag:3:0.5 tag:4 price:2\nclick:0 user:5 item:6\n")
    done = invoke("check", job)
    assert done.returncode == 0
    assert "dataset train: 2 rows in 1 file" in done.stdout
    assert "click=1 user=18446744073709551615 item=2 tag=3:0.5,4 price=2" in done.stdout
    assert re.search(r"user +sparse +100.0%.*\n.*\n +tag +sparse +50.0%", done.stdout)
    assert not Path("ck").exists()


def test_models_lists_each_with_its_options():
    listed = invoke("models").stdout
    assert re.findall(r"^  (\S+):", listed, re.MULTILINE) == [
        *ESTIMATOR_NAMES,
        *RECOMMENDER_NAMES,
        *BUILT_IN_NAMES,
        *DEMO_NAMES,
    ]
    assert "dropout_rate=0.0" in invoke("models", "DeepFM").stdout and "reg=500.0" in invoke("models", "EASE").stdout
    both_meanings = re.findall(r"^  (\S+):", invoke("models", "content").stdout, re.MULTILINE)
    assert both_meanings == ["content", "tagspace", "textcnn", "textcnn_pretrain"]


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["run", "job.yaml"], ["check", "job.yaml"]])
def test_help_and_a_configs_structure_need_neither_torch_nor_numba(arguments):
    click_job(epochs=0)
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], *arguments], capture_output=True, text=True
    )
    imported = set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))
    assert "typer" in imported
    assert not imported & {"torch", "numba"}


@pytest.mark.slow
def test_the_demo_learns_shows_a_bar_and_leaves_a_config_that_runs():
    screen, terminal = pty.openpty()
    options = {"stdout": subprocess.PIPE, "stderr": terminal, "text": True, "env": os.environ | {"TERM": "xterm"}}
    with subprocess.Popen([*COMMAND, "demo"], **options) as process:
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # which is how Linux ends a terminal's output
            while piece := os.read(screen, 1 << 16):
                shown += piece
        printed = process.stdout.read()
    os.close(screen)
    assert process.returncode == 0
    assert b" rows  loss 0." in shown
    reached, best = map(float, re.search(r"Test AUC (\S+); the best reachable .* is (\S+)\.", printed).groups())
    assert 0.78 < reached < best < reached + 0.03
    (again,) = slotrec.run(
        "slotrec-demo/config.yaml", ["mode=test", "runner.test.init_model_path=slotrec-demo/model/best"]
    )
    assert again.metrics["auc"] == pytest.approx(reached, abs=1e-4)
