"""What a run prints: one line an epoch, a small closing table, and the rest only with --verbose."""

import re
from pathlib import Path

import pytest
from support import click_job, click_lines, invoke, write
from support.plugins import example_installed

EPOCH_LINE = (
    r"train/train epoch \d: auc=0\.\d{4} logloss=0\.\d{4} \| val: auc=0\.\d{4} logloss=0\.\d{4} \[600 rows in .*\]"
)


def run(job, *overrides, flags=()):
    """Return the lines of standard output, and those of standard error apart from blanks and remarks on the data."""
    done = invoke("run", job, *(f"-o{override}" for override in overrides), *flags)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines(), [line for line in done.stderr.splitlines() if line and "padded" not in line]


def test_each_epoch_has_one_line_and_the_table_has_the_best_epoch():
    job = click_job(model="fm", epochs=3, save_step_interval=4, validation={"dataset_name": "test", "min_delta": 1})
    results, log = run(job)
    assert [bool(re.fullmatch(EPOCH_LINE, line)) for line in results] == [True, True, True, False]
    assert results[-1].startswith("test/test epoch 0 (ck/best): auc=0.")
    assert log[0].startswith('Training "fm" on cpu') and log[-1].startswith("Next: slotrec predict ck NEW_DATA")
    assert [line.split()[:4] for line in log[1:-1]] == [
        ["rows", "auc", "logloss"],
        ["train/train", "epoch", "0", "600"],
        ["train/test", "epoch", "0", "(best)"],
        ["test/test", "epoch", "0", "300"],
    ]


def test_segments_stay_out_of_the_lines_and_verbose_shows_them_all_with_saves_and_timings():
    job, segments = click_job(model="fm", validation="test"), "dataset.train.segments=[user, item]"
    results, log = run(job, segments, "dataset.test.segments=[user, item]")
    assert len(results) == 2 and max(map(len, results + log)) < 140
    assert sum(line.startswith(("  user=", "  item=")) for line in log) == 10
    assert "  and 30 smaller segments, which --verbose and --summary include" in log
    results, log = run(job, segments, "dataset.test.segments=[user, item]", flags=["--verbose"])
    assert len(results) == 2
    assert sum(line.startswith(("  user=", "  item=")) for line in log) == 40
    assert all(any(part in line for line in log) for part in ("Saved ck/0 in ", " s, embeddings "))


def test_each_period_has_one_line_also_when_table_rows_are_evicted():
    for day in range(20260101, 20260105):
        write(f"log/{day}/part", click_lines(100, day))
    job = click_job(model="fm", periods={"start_day": 20260101})
    results, log = run(job, "mode=train", "dataset.train.data_path=log", "hyper_parameters.table_limits.max_rows=30")
    assert [line.split(":")[0] for line in results] == [f"train/train period {20260101 + n}" for n in range(4)]
    assert all(" | before: auc=" in line for line in results)
    assert [line.split("  ")[0] for line in log if "period" in line] == [
        "train/train period 20260104 before training",
        "train/train period 20260104",
    ]
    assert len(log) <= 6


@pytest.mark.slow
def test_a_cluster_prints_no_more_than_one_process():
    job = click_job(model="fm", epochs=2, validation="test", worker_num=2, **{"class": "local_cluster_train"})
    results, log = run(job, "mode=train")
    assert [bool(re.fullmatch(EPOCH_LINE, line)) for line in results] == [True, True]
    assert log[0].startswith('Training "fm" on 2 workers') and len(log) == 5


def test_paddlerecs_lines_come_with_its_command_line_and_not_with_slotrecs():
    job = click_job(model="fm", print_interval=8)
    done = invoke("-m", job)
    assert re.search(r"^epoch 0 done, use time: [\d.e-]+, global metrics: AUC=\[0\.\d{8}\]", done.stdout, re.M)
    assert re.search(r"^Infer test of epoch 0 done, use time: ", done.stdout, re.M)
    assert re.search(r"^\[Train\], epoch: 0, batch: 8, time_each_interval: ", done.stderr, re.M)
    results, log = run(job)
    assert not [line for line in results + log if "use time" in line or "[Train]" in line]
    assert any(line.startswith("train/train epoch 0, batch 8: loss 0.") for line in log)


def test_predict_does_not_call_the_label_an_undeclared_slot():
    run(click_job(200, "fm"))
    assert (
        'ignored 300 tokens of slots that are not inputs of the model: "click"'
        in invoke("predict", "ck", "test.txt").stderr
    )


def test_the_suggested_commands_work_for_an_installed_model_without_naming_it():
    with example_installed("site"):
        _, log = run(click_job(200, "gated_mlp"))
        assert log[-1] == "Next: slotrec predict ck NEW_DATA, or slotrec report job.yaml"
        assert len(invoke("predict", "ck", "test.txt").stdout.splitlines()) == 1 + 300
        assert invoke("report", "ck", "--out", "report.html").returncode == 0
    assert "gated_mlp" in Path("report.html").read_text()
