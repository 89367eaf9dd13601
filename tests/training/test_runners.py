"""Train and infer runners, from the config to the passes."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import click_job, click_lines, fault, refused, same_weights, stored_arrays, write

import slotrec
from slotrec.api.models import model_resolver
from slotrec.checkpoint import Checkpoint
from slotrec.config import load_job
from slotrec.training import plan_job
from slotrec.training.callbacks import default_callbacks
from slotrec.training.stages import run_tasks


def infer(job, path, *overrides):
    return slotrec.run(job, ["mode=test", f"runner.test.init_model_path={path}", *overrides])


@fault(5, 6, 7)
@pytest.mark.parametrize(("batch_size", "threads"), [(5, 3), (300, 3), (10_000, 1)])
def test_every_row_is_trained_on_and_scored(batch_size, threads, monkeypatch):
    monkeypatch.setattr("slotrec.training.step.cpu._THREAD_COST", 1)
    overrides = {f"dataset.{name}.batch_size": batch_size for name in ("train", "test")}
    train, test = slotrec.run(click_job(608), {**overrides, "phase.train.thread_num": threads})
    assert (train.rows, train.training, test.rows, test.training) == (608, True, 300, False)
    assert train.metrics["actual_ctr"] == Path("train.txt").read_text().count("click:1") / 608
    assert Checkpoint.open(Path("ck/0")).manifest.progress.step == -(-608 // batch_size)


@fault(6)
def test_no_rows_is_an_error_and_saves_nothing():
    with refused(slotrec.DataError, 'dataset "train" has no rows'):
        slotrec.run(click_job(0))
    assert not Path("ck/0").exists()


@fault(1, 24)
def test_metrics_start_afresh_in_every_pass():
    job = click_job(epochs=2)
    write("test.txt", "click:0 user:1 item:1\nclick:0 user:2 item:1\n")
    first, second, test = slotrec.run(job)
    assert (first.rows, second.rows, test.rows) == (600, 600, 2)
    assert (test.metrics["auc"], test.metrics["actual_ctr"]) == (None, 0)


@fault(4)
def test_a_misspelt_label_is_an_error():
    with refused(slotrec.DataError, "train.txt:1:", 'no label "clik"', 'It has "click"'):
        slotrec.run(click_job(), ["dataset.train.sparse_slots=clik user"])


@fault(12)
@pytest.mark.parametrize("model", ["fm", "dnn"])
@pytest.mark.parametrize("rows", [600, 10])
def test_weights_that_are_not_finite_are_never_saved(model, rows):
    job = click_job(rows, model)
    write("train.txt", click_lines(rows).replace("price:0.", "price:99999999999999"))
    with refused(slotrec.TrainingError, "Lower the learning rate"):
        slotrec.run(job, ["hyper_parameters.optimizer={class: sgd, learning_rate: 1e30}"])
    assert not list(Path("ck").glob("[!.]*"))


@fault(29)
@pytest.mark.parametrize("options", [[], ["hyper_parameters.use_batchnorm=true"]])
@pytest.mark.slow
def test_the_same_seed_gives_the_same_weights_even_side_by_side_in_one_process(options):
    job, state, threads = click_job(3000, epochs=2), torch.get_rng_state(), torch.get_num_threads()

    def train(folder, seed=0):
        common = ["dataset.train.batch_size=512", "hyper_parameters.dropout_rate=0.2", *options]
        slotrec.run(job, [*common, f"seed={seed}", f"runner.train.save_checkpoint_path={folder}"])

    train("alone")
    train("other", seed=1)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == threads
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train, ["left", "right"]))
    assert [same_weights("alone/1", f"{folder}/1") for folder in ("left", "right", "other")] == [True, True, False]


@pytest.mark.parametrize("kind", ["SGD", "Adagrad", "Adam", "FTRL"])
@pytest.mark.slow
def test_each_optimiser_trains(kind):
    rate = {"SGD": 2, "Adam": 0.02}.get(kind, 0.1)
    overrides = {"hyper_parameters.optimizer": {"class": kind, "learning_rate": rate}}
    assert slotrec.run(click_job(4000, "fm", epochs=6), overrides)[-1].metrics["auc"] > 0.78


@pytest.mark.slow
def test_bf16_trains_about_as_well_and_inference_stays_fp32():
    job = click_job(4000, "dnn", epochs=4, precision="bf16")
    scored = slotrec.run(job)[-1]
    assert scored.metrics["auc"] > 0.78
    assert {array.dtype.name for name, array in stored_arrays("ck/3").items() if "dense:" in name} == {"float32"}
    for precision in ("bf16", "fp32"):
        assert infer(job, "ck/3", f"runner.test.precision={precision}")[0].metrics == scored.metrics
    slotrec.run(job, ["runner.train.precision=fp32", "runner.train.save_checkpoint_path=fp32"])
    assert not same_weights("ck/3", "fp32/3")


@fault(20)
@pytest.mark.slow
def test_a_folder_of_checkpoints_is_scored_in_numeric_order():
    job = click_job(100, "fm", epochs=12)
    passes = slotrec.run(job, ["runner.test.init_model_path=ck"])[12:]
    assert [(result.epoch, result.checkpoint) for result in passes] == [(n, f"ck/{n}") for n in range(12)]
    assert passes[3].metrics == infer(job, "ck/3")[0].metrics != passes[4].metrics


def test_checkpoints_are_saved_at_their_intervals_and_after_the_last_epoch():
    slotrec.run(click_job(epochs=5, save_checkpoint_interval=2, save_step_interval=4, keep_step_checkpoints=2))
    assert {path.name for path in Path("ck").glob("[!.]*")} == {"1", "3", "4", "steps"}
    assert {path.name for path in Path("ck/steps").iterdir()} == {"epoch_4_batch_4", "epoch_4_batch_8"}


@fault(21)
def test_two_phases_keep_their_weights_in_folders_of_their_own():
    overrides = ["runner.train.phases=[train, test]", "runner.test.phases=[train, test]", "phase.test.model=fm"]
    passes = slotrec.run(click_job(), [*overrides, "runner.test.init_model_path=ck/0"])
    assert [result.checkpoint for result in passes] == [None, None, "ck/train/0", "ck/test/0"]
    assert Checkpoint.open(Path("ck/test/0")).manifest.network.model == "fm"


@fault(42)
@pytest.mark.parametrize(
    ("override", "phrase"),
    [
        ("runner.train.init_model_path=nowhere", "does not exist"),
        ("runner.test.init_model_path=nowhere", "does not exist"),
        ("runner.test.init_model_path=empty", "holds no checkpoint"),
        ("runner.test.init_model_path=ck/1", "will not save"),
        ("runner.test.init_model_path=ck/best", "needs validation"),
        ("runner.train.save_checkpoint_path=", 'no "deepfm" model to evaluate'),
        ("dataset.test.data_path=nowhere", "nothing exists"),
        ("dataset.test.sparse_slots=click user", '"item", "tag"'),
        ("runner.train.validation={dataset_name: test, metric: acu}", 'Did you mean "auc"?'),
    ],
)
def test_what_a_later_runner_needs_is_checked_before_any_work(override, phrase):
    Path("empty").mkdir()
    with refused(slotrec.SlotrecError, phrase):
        slotrec.run(click_job(), [override])
    assert not Path("ck").exists()


@fault(19)
def test_a_warm_start_takes_the_weights_and_counts_epochs_from_zero():
    job = click_job(epochs=2)
    scored = slotrec.run(job)[-1]
    warm = ["runner.train.init_model_path=ck/1", "runner.train.save_checkpoint_path=next"]
    passes = slotrec.run(job, [*warm, "hyper_parameters.optimizer.learning_rate=0"])
    assert [result.epoch for result in passes] == [0, 1, 1]
    assert passes[-1].metrics == scored.metrics
    with refused(slotrec.CheckpointError, "ck/1", "do not fit", "dim"):
        slotrec.run(job, [*warm, "hyper_parameters.sparse_feature_dim=3"])


def test_a_checkpoint_brings_its_own_options_and_order_of_slots(caplog):
    job = click_job()
    scored = slotrec.run(job)[-1]
    shutil.move("ck/0", "moved")
    others = ["dataset.train.sparse_slots=click tag item user", "hyper_parameters.fc_sizes=[3]"]
    assert infer(job, "moved", *others)[0].metrics == scored.metrics
    assert "evaluated with the options that it was trained with" in caplog.text


def test_each_pass_says_where_its_time_went(caplog):
    for result in slotrec.run(click_job(print_interval=4)):
        assert list(result.time) == ["read", "tables", "dense"]
        assert 0 < sum(result.time.values()) <= result.seconds
    assert caplog.text.count(" s, embeddings ") == 2
    assert [line.split("batch ")[1][0] for line in caplog.messages if ", batch " in line] == ["4", "8"]


def test_the_last_stage_frees_the_weights_and_the_folder_after_an_error():
    def drive(stages):
        seen.append(stages)
        stages.run()

    job, seen = load_job(click_job()), []
    write("test.txt", "click:x\n")
    with refused(slotrec.DataError, "test.txt:1"):
        run_tasks(job, plan_job(job, model_resolver(job)), default_callbacks([]), drive)
    assert [stages.trainers for stages in seen] == [{}, {}]
    with seen[0].tasks[0].checkpoint_manager.locked():
        assert Path("ck/0").exists()
