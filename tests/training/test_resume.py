"""Resuming from a checkpoint, and telling one run's checkpoints from another's."""

import shutil
from pathlib import Path

import pytest
from support import click_job, click_lines, fault, refused, same_weights, write

import slotrec
from slotrec.core.prefetch import ProducerThread

WITH_DROPOUT = ["hyper_parameters.dropout_rate=0.2", "dataset.train.batch_size=256"]


def keep_only(checkpoint):
    """Leave "ck" as if the run had been killed just after this checkpoint."""
    shutil.rmtree("ck", ignore_errors=True)
    shutil.copytree(f"unbroken/{checkpoint}", f"ck/{checkpoint}")


def outline(passes):
    return [(result.dataset, result.epoch, result.rows, result.metrics) for result in passes]


@pytest.mark.slow
@fault(19)
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("deepfm", WITH_DROPOUT),
        ("dnn", [*WITH_DROPOUT, "hyper_parameters.use_batchnorm=true"]),
        ("fm", WITH_DROPOUT[1:]),
    ],
)
def test_every_checkpoint_resumes_to_the_same_weights_and_metrics(model, options):
    validation = {"dataset_name": "test", "min_delta": 1, "decay_factor": 0.5}
    job = click_job(700, model, epochs=3, save_step_interval=1, validation=validation)
    options = [*options, "mode=train"]
    expected = outline(slotrec.run(job, options))
    Path("ck").rename("unbroken")
    checkpoints = [path.parent.relative_to("unbroken") for path in Path("unbroken").rglob("manifest.json")]
    assert len(checkpoints) == 9 + 3 + 1
    for checkpoint in checkpoints:
        keep_only(checkpoint)
        found = outline(slotrec.run(job, options, resume=True))
        assert found == expected[len(expected) - len(found) :]
        assert same_weights("ck/2", "unbroken/2")


def test_a_finished_run_goes_on_for_more_epochs_with_the_threads_it_had():
    job = click_job(1000, epochs=3)
    slotrec.run(job, [*WITH_DROPOUT, "runner.train.save_checkpoint_path=unbroken"])
    slotrec.run(job, [*WITH_DROPOUT, "runner.train.epochs=1"], resume=True)
    passes = slotrec.run(job, [*WITH_DROPOUT, "phase.train.thread_num=1"], resume=True)
    assert [result.epoch for result in passes if result.training] == [1, 2]
    assert same_weights("ck/2", "unbroken/2")


@pytest.mark.parametrize("more", [{}, {"validation": "test"}])
def test_a_run_from_a_large_machine_resumes_to_the_same_weights_with_few_reading_threads(monkeypatch, more):
    job, started, start = click_job(1000, epochs=2, **more), [], ProducerThread.start
    keys = [] if more else WITH_DROPOUT  # without dropout, validation scores whole batches side by side
    monkeypatch.setattr("slotrec.training.step.compute.usable_cores", lambda: 64)
    slotrec.run(job, [*keys, "runner.train.save_checkpoint_path=unbroken"])
    keep_only(0)
    monkeypatch.setattr("slotrec.training.step.compute.usable_cores", lambda: 2)
    monkeypatch.setattr(ProducerThread, "start", lambda thread: started.append(thread) or start(thread))
    slotrec.run(job, keys, resume=True)
    assert same_weights("ck/1", "unbroken/1") and 0 < len(started) < 16


@fault(43)
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[::-1])])
def test_a_damaged_checkpoint_is_named_and_passed_over(damage, caplog):
    job = click_job(epochs=2)
    slotrec.run(job)
    shutil.copytree("ck", "unbroken")
    damage(Path("ck/1/dense.safetensors"))
    assert slotrec.run(job, resume=True)[0].epoch == 1
    assert "ck/1: not a complete slotrec checkpoint" in caplog.text
    assert "Resuming from ck/0" in caplog.text
    assert same_weights("ck/1", "unbroken/1")
    for epoch in (0, 1):
        damage(Path(f"ck/{epoch}/manifest.json"))
    with refused(slotrec.CheckpointError, "no complete checkpoint"):
        slotrec.run(job, resume=True)


def test_other_settings_or_files_are_not_resumed():
    job = click_job(save_step_interval=4)
    slotrec.run(job, ["runner.train.save_checkpoint_path=unbroken"])
    keep_only("steps/epoch_0_batch_4")
    with refused(slotrec.CheckpointError, 'batch_size was "64" and is now "8"'):
        slotrec.run(job, ["dataset.train.batch_size=8"], resume=True)
    write("train.txt", click_lines(601))
    with refused(slotrec.CheckpointError, 'the files of dataset "train" have changed'):
        slotrec.run(job, resume=True)


@fault(19)
def test_a_new_run_moves_the_earlier_one_aside_once_it_has_something_to_save(caplog):
    job = click_job(epochs=3, save_step_interval=100)
    slotrec.run(job)
    shutil.copytree("ck", "first")
    with refused(slotrec.DataError, "no label"):
        slotrec.run(job, ["dataset.train.sparse_slots=clik user"])
    assert slotrec.run(job, resume=True)[0].checkpoint == "ck/2"
    passes = slotrec.run(job, ["runner.train.epochs=1", "seed=1", "runner.test.init_model_path=ck"])
    assert [result.checkpoint for result in passes] == [None, "ck/0"]
    assert "6 checkpoints of an earlier run" in caplog.text
    (moved,) = Path("ck/earlier").iterdir()
    assert all(same_weights(moved / name, f"first/{name}") for name in ("0", "2", "steps/epoch_2_batch_0"))


@pytest.mark.parametrize("killed_in", ["train", "tune"])
@pytest.mark.slow
def test_a_later_runner_does_not_resume_what_an_earlier_run_left(killed_in):
    job = click_job(epochs=2)
    tune = "- {name: tune, class: train, phases: train, init_model_path: ck/1, save_checkpoint_path: tuned}\n"
    write(job, job.read_text() + tune)
    slotrec.run(job)
    Path("tuned").rename("expected")
    write("other.txt", click_lines(300, seed=5))
    slotrec.run(job, ["dataset.train.data_path=other.txt"])

    def die(result):
        if result.runner == killed_in and result.epoch == int(killed_in == "train"):
            raise SystemExit

    with pytest.raises(SystemExit):
        slotrec.run(job, on_pass=die)
    slotrec.run(job, resume=True)
    assert same_weights("tuned/0", "expected/0")
    assert not any(result.training for result in slotrec.run(job, resume=True))


def test_two_runs_cannot_save_to_one_folder_at_once():
    job = click_job()
    with refused(slotrec.CheckpointError, "another run is saving"):
        slotrec.run(job, on_pass=lambda _: slotrec.run(job))
