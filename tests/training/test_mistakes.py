"""Slips that would otherwise end in a wrong figure or a traceback."""

import json
from pathlib import Path

import pytest
import yaml
from support import click_job, click_lines, command, refused, same_weights, write

import slotrec

MODEL = """
import torch
from slotrec.metrics import Mean
from slotrec.models import Model, TableSpec

class Own(Model):
    def __init__(self, config, schema):
        super().__init__(config, schema)
        self.tables = {"t": TableSpec(dim=1)}
        self.norm = torch.nn.BatchNorm1d(1)

    def forward(self, inputs):
        return inputs.fields("t").sum((1, 2))
"""


def test_two_files_with_one_class_name_are_two_models():
    write("a.py", MODEL)
    write("b.py", MODEL.replace("return inputs", "return -inputs"))
    phases = [{"name": f"{n}_{m}", "model": f"{m}.py", "dataset_name": n} for n in ("train", "test") for m in "ab"]
    job = click_job()
    config = {**yaml.safe_load(job.read_text()), "phase": phases}
    overrides = {f"runner.{n}.phases": [f"{n}_a", f"{n}_b"] for n in ("train", "test")}
    assert [result.checkpoint for result in slotrec.run(config, overrides)[2:]] == ["ck/train_a/0", "ck/train_b/0"]
    with refused(slotrec.ConfigError, 'will hold model "b.py", not "a.py"'):
        slotrec.run(config, overrides | {"runner.test.init_model_path": "ck/train_b/0"})


def test_a_changed_model_file_is_pointed_out(caplog):
    job = click_job(model=str(write("a.py", MODEL)))
    slotrec.run(job)
    write("a.py", MODEL.replace("\n", "\r\n"))
    slotrec.run(job, resume=True)
    assert "another version of the file" not in caplog.text
    write("a.py", MODEL.replace("return inputs", "return -inputs"))
    slotrec.run(job, resume=True)
    assert 'ck/0 was trained with another version of the file of model "Own"' in caplog.text


def test_scoring_the_rows_that_were_trained_on_is_pointed_out(caplog):
    slotrec.run(job := click_job())
    assert "those same rows" not in caplog.text
    slotrec.run(job, ["runner.train.phases="])
    assert 'scores dataset "test" with a model that phase "test" trains on those same rows' in caplog.text


def test_more_patience_takes_up_a_run_that_stopped_early():
    def run(folder, patience, **options):
        rules = {"dataset_name": "test", "patience": patience, "min_delta": 1, "decay_factor": 0.5}
        slotrec.run(job, {"runner.train.validation": rules, "runner.train.save_checkpoint_path": folder}, **options)

    job = click_job(epochs=9)
    run("unbroken", 3)
    run("ck", 1)
    assert not Path("ck/2").exists()
    run("ck", 3, resume=True)
    assert same_weights("ck/3", "unbroken/3")


def test_resuming_tells_of_other_validation_files_and_fewer_epochs(caplog):
    slotrec.run(job := click_job(epochs=2, validation="test"))
    write("test.txt", click_lines(100))
    slotrec.run(job, ["runner.train.epochs=1"], resume=True)
    assert 'the files of dataset "test" have changed' in caplog.text
    assert "epochs is 1, but the run has already trained 2" in caplog.text


@pytest.mark.parametrize(
    ("old", "new", "overrides", "phrase"),
    [
        ("    def forward", "    def metrics(self): return [Mean('x')]\n    def forward", [], 'reads the output "x"'),
        (
            "    def forward",
            "    def metrics(self): return [Mean('logit')]\n    def forward",
            ["runner.train.validation=test"],
            'whether more "logit" is better',
        ),
        ('inputs.fields("t").sum((1, 2))', 'self.norm(inputs.fields("t").sum(1))', [], "drop_last"),
        ("", "", ["hyper_parameters.optimizer.lr=0.1"], 'Did you mean "learning_rate"?'),
    ],
)
def test_a_slip_around_ones_own_model_gets_a_sentence(old, new, overrides, phrase):
    with refused(slotrec.ConfigError, phrase):
        slotrec.run(click_job(65, str(write("a.py", MODEL.replace(old, new)))), overrides)


def test_a_summary_is_never_an_earlier_runs_nor_written_over_data():
    job, _ = click_job(), write("s.json", '{"passes": [1]}')
    assert command("run", job, "--summary", "s.json", "-o", "mode=none").returncode == 2
    assert json.loads(Path("s.json").read_text()) == {"passes": []}
    assert "is not a summary" in command("run", job, "--summary", "train.txt").stderr
    assert Path("train.txt").read_text() == click_lines(600)
