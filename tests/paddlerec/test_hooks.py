"""The hooks of examples/hooks, and hooks that are wrong."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from support import PROJECT, click_job, fault, refused, same_weights, stored_arrays, write

import slotrec

EXAMPLES = PROJECT / "examples/hooks"


def run(job=None, resume=False, **keys):
    return slotrec.run(job or click_job(epochs=2), {f"runner.train.{k}": v for k, v in keys.items()}, resume=resume)


def hook(stage, method, *lines):
    base = f"from paddlerec.core.trainers.framework.{stage} import {stage.title()}Base as Base\n"
    body = "".join(f"        {line}\n" for line in lines)
    return f"{base}class {stage.title()}(Base):\n    def {method}(self, context):\n{body}"


def test_the_instance_hook_sees_the_fleet(capsys):
    assert len(run(instance_class_path=EXAMPLES / "instance.py")) == 3
    assert "worker 0 of 1 runs train on CPU" in capsys.readouterr().out
    assert "paddlerec.core" not in sys.modules


def test_the_network_hook_changes_the_model():
    job = click_job(network_class_path=str(EXAMPLES / "network.py"))
    slotrec.run(job, {"hyper_parameters.optimizer.learning_rate": 0, "hyper_parameters.prior_ctr": 0.1})
    assert stored_arrays("ck/0")["dense:bias"] == pytest.approx(np.log(1 / 9))


def test_the_startup_hook_changes_what_was_loaded():
    slotrec.run(job := click_job(), ["runner.train.save_checkpoint_path=first"])
    keys = {"init_model_path": "first/0", "startup_class_path": EXAMPLES / "startup.py"}
    slotrec.run(
        job, {"hyper_parameters.optimizer.learning_rate": 0} | {f"runner.train.{k}": v for k, v in keys.items()}
    )
    name = "dense:deep.out.weight"
    assert np.array_equal(stored_arrays("ck/0")[name], stored_arrays("first/0")[name] / 2)


def test_a_startup_hook_does_not_touch_a_resumed_run():
    job, keys = click_job(epochs=2), {"startup_class_path": EXAMPLES / "startup.py"}
    run(job, **keys)
    Path("ck/1").rename("unbroken")
    run(job, resume=True, **keys)
    assert same_weights("ck/1", "unbroken")


@pytest.mark.parametrize("key", ["runner_class_path", "runner_class_paht"])
def test_the_runner_hook_trains_and_resumes_as_the_built_in_does(key):
    run(job := click_job(epochs=3), save_checkpoint_path="plain")
    assert len(run(job, **{key: EXAMPLES / "runner.py"})) == 4
    for epoch in "12":
        shutil.rmtree(f"ck/{epoch}")
    assert [result.epoch for result in run(job, resume=True, **{key: EXAMPLES / "runner.py"})] == [1, 2, 2]
    assert same_weights("ck/2", "plain/2")


def test_the_runner_hook_stops_when_it_likes_and_scores_too(caplog):
    hooked = {f"runner.{name}.runner_class_path": EXAMPLES / "runner.py" for name in ("train", "test")}
    passes = slotrec.run(click_job(epochs=9), hooked | {"runner.train.stop_at_auc": 0.01})
    assert [(result.runner, result.epoch) for result in passes] == [("train", 0), ("test", 0)]
    assert "unknown key" not in caplog.text


def test_the_terminal_hook_runs_last():
    run(terminal_class_path=EXAMPLES / "terminal.py")
    assert json.loads(Path("ck/finished.json").read_text()) == {"runner": "train", "files": ["train.txt"]}


def test_a_user_trainer_adds_a_status_of_its_own(capsys):
    assert len(run(trainer_class=EXAMPLES / "trainer.py")) == 3
    assert "train has 669 dense parameters" in capsys.readouterr().out


def test_a_user_engine_takes_over_every_runner(capsys):
    assert len(slotrec.run(click_job(), {"engine.file": EXAMPLES / "engine.py"})) == 2
    assert capsys.readouterr().out.count("job.yaml took") == 2


def test_a_registered_trainer_is_the_built_in_one():
    assert len(run(trainer_class="SingleTrainer")) == 3
    with refused(slotrec.ConfigError, 'Did you mean "GeneralTrainer"?'):
        run(trainer_class="GenralTrainer")


def test_files_with_one_base_name_do_not_collide(capsys):
    for folder, stage, method, status in (("a", "instance", "instance", "network"), ("b", "terminal", "terminal", "x")):
        write(f"{folder}/helper.py", f"NAME = {folder!r}")
        lines = "import helper", "print(helper.NAME)", f"context['status'] = '{status}_pass'"
        write(f"{folder}/hook.py", hook(stage, method, *lines))
    run(instance_class_path="a/hook.py", terminal_class_path="b/hook.py")
    assert capsys.readouterr().out == "a\nb\n"


@fault(32)
@pytest.mark.parametrize("line", ["pass", "context['status'] = 'trian_pass'", "context['status'] = 'uninit'",
                                  "context['status'] = None", "context['status'] = ['train_pass']"])  # fmt: skip
def test_a_wrong_status_is_an_error_at_once(line):
    with refused(slotrec.ConfigError, 'the startup hook of runner "train" left the status at', '"train_pass"'):
        run(startup_class_path=write("hook.py", hook("startup", "startup", line)))


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (None, "does not exist"),
        ("class Other: pass", 'must define the class Terminal with a method terminal; it defines "Other"'),
        ("import paddle.fluid as fluid\nfluid.Executor", "has no paddle.fluid.Executor"),
    ],
)
def test_a_hook_that_cannot_be_loaded_is_refused_before_any_work(content, phrase):
    with refused(slotrec.ConfigError, "terminal_class_path", phrase):
        run(terminal_class_path=write("hook.py", content) if content else "hook.py")
    assert not Path("ck").exists()


def test_a_hook_that_asks_for_paddles_objects_is_told_where():
    with refused(slotrec.ConfigError, 'hook.py:4: the hook asks for "scope"'):
        run(startup_class_path=write("hook.py", hook("startup", "startup", "context['model']['train']['scope']")))


def test_what_a_hook_trained_and_did_not_save_is_not_lost(caplog):
    lines = "self._run(context, context['phases'][0])", "context['status'] = 'terminal_pass'"
    assert run(runner_class_path=write("hook.py", hook("runner", "run", *lines)))[-1].checkpoint == "ck/0"
    assert "did not save the last epoch" in caplog.text
