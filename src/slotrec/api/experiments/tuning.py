"""`slotrec tune`: an Optuna search on validation rows, whose trials are kept in a file beside the best config."""

import hashlib
import json
import logging
import os
import sqlite3
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import yaml

from slotrec.api.experiments.search_space import Dimension, search_space
from slotrec.api.experiments.trials import Curve, TrialResult, TrialRunner, run_here, run_on_ray, run_recommenders
from slotrec.api.experiments.variants import Changes, Experiment, QuietRuns, saving_to
from slotrec.api.jobs import prepare_data
from slotrec.api.models import model_resolver
from slotrec.api.writing import write_atomically
from slotrec.checkpoint.manager import try_lock
from slotrec.cluster.launch.ray_runtime import require_ray
from slotrec.config import Job, to_native_config
from slotrec.config.document import parse_yaml, read_config_text
from slotrec.config.keys import index_entries_by_name
from slotrec.config.overrides import apply_override
from slotrec.core import ConfigError, Interrupted, TrainingError
from slotrec.core.errors import explain_os_errors
from slotrec.core.extras import require_extra
from slotrec.core.messages import plural, printable, quote
from slotrec.core.version import __version__
from slotrec.metrics.base import default_goal
from slotrec.recommenders.windows import METRICS
from slotrec.training import plan_job
from slotrec.training.pass_metrics import PassMetrics

log = logging.getLogger("slotrec")

_RANDOM_TRIALS, _UNPRUNED_TRIALS, _UNPRUNED_EPOCHS, _MAX_EARLY_FAILURES = 6, 3, 2, 10


def tune(experiment: Experiment, minutes: float, max_trials: int | None, workers: int, out: Path) -> str:
    """Search until the time is up or there are `max_trials`, write the best config to `out`, and describe it."""
    optuna, deadline = require_extra("optuna", "tune"), time.monotonic() + 60 * minutes
    if (of_lists := experiment.job.trains_recommenders) and workers > 1:
        raise ConfigError("a recommender's trials run one after another, each on all cores. Leave out --workers.")
    if on_ray := not of_lists and (workers > 1 or experiment.runner.cluster == "joined"):
        require_ray()
    space = search_space(experiment.job, experiment.phase, None if of_lists else experiment.model_of(experiment.job))
    metric, fingerprint = (METRICS[0], [experiment.lists.fingerprint]) if of_lists else _check(experiment, space)
    described = __version__, {**experiment.job.tree, "tune": None}, repr(space), fingerprint
    name = hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:16]
    with ExitStack() as stack:
        study = _open_study(optuna, out.with_suffix(".db"), name, experiment, metric, stack)
        search = _Search(optuna, study, experiment, space, metric, deadline, max_trials, out)
        try:
            if of_lists:
                log.info("%s\n", experiment.lists.baselines())
                run_recommenders(search, experiment.lists.score)
            elif on_ray:
                run_on_ray(search, experiment.job, experiment.runner, metric, workers)
            else:
                run_here(search, stack.enter_context(closing(TrialRunner("", metric))))
        except Interrupted:
            raise Interrupted("stopped. The finished trials are kept: run the same command to go on.") from None
        return search.summary()


def _check(experiment: Experiment, space: dict[str, Dimension]) -> tuple[str, list[str]]:
    """Plan the job, also with a value for each key of `tune`. Return the metric, and the data's fingerprints."""
    ends = {key: each.values[0] if isinstance(each.values, list) else each.values.low for key, each in space.items()}
    jobs = [experiment.variant({key: ends[key] for key in ends if not space[key].start}), experiment.variant({})]
    with prepare_data() as data, QuietRuns().active():
        task = [plan_job(saving_to(job, Path(os.devnull)), model_resolver(job), data=data) for job in jobs][-1][0][0]
        assert task.validation is not None
        metrics = PassMetrics(task.model_spec.build(0), task.validation.layout.metric_spec).result()
        sources = task.source, task.validation
        return experiment.validation.metric or next(iter(metrics)), [
            each.fingerprint + each.checksum for each in sources
        ]


def _open_study(optuna: Any, path: Path, name: str, experiment: Experiment, metric: str, stack: ExitStack) -> Any:
    place = printable(str(path))
    with explain_os_errors(TrainingError, place, "Name another --out."):
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = stack.enter_context(path.open("ab")).fileno()
    try_lock(descriptor, ConfigError(f"{place}: another search is using it. Wait for that, or name another --out."))
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("PRAGMA schema_version")
    except sqlite3.DatabaseError:
        raise ConfigError(f"{place} holds no trials. Delete it, or name another --out.") from None
    storage = optuna.storages.RDBStorage("sqlite://", engine_kwargs={"creator": lambda: sqlite3.connect(path)})
    stack.callback(storage.engine.dispose)
    goal = (experiment.runner.validation and experiment.runner.validation.goal) or default_goal(metric)
    study = optuna.create_study(storage=storage, study_name=name, direction=f"{goal}imize", load_if_exists=True)
    seed = (experiment.job.config.seed + len(study.trials)) % 2**32  # a resumed search must not draw the same again
    study.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS)
    study.pruner = optuna.pruners.MedianPruner(n_startup_trials=_UNPRUNED_TRIALS, n_warmup_steps=_UNPRUNED_EPOCHS)
    return study


class _Search:
    """Asks a study for trials and tells it their results. The first trial is the config as it is."""

    def __init__(
        self, optuna: Any, study: Any, experiment: Experiment, space: dict[str, Dimension], metric: str,
        deadline: float, max_trials: int | None, out: Path,
    ) -> None:  # fmt: skip
        self._states, self._study, self._experiment, self._space = optuna.trial.TrialState, study, experiment, space
        self._metric, self._deadline, self._max_trials, self._out = metric, deadline, max_trials, out
        self._running: dict[int, Any] = {}
        self._reported: dict[int, int] = {}  # epochs, by trial
        self._pruned = set[int]()
        self._tried = {json.dumps(trial.user_attrs["changes"]) for trial in self._trials("COMPLETE", "PRUNED")}
        self._repeats = 0
        for trial in self._trials("RUNNING"):  # those that a kill or the last deadline cut short
            study.tell(trial.number, state=self._states.FAIL)
            if not trial.user_attrs.get("retried"):
                study.enqueue_trial(trial.params, user_attrs={**trial.user_attrs, "retried": True})
        if done := len(self._trials("COMPLETE", "PRUNED")):
            log.info("Going on from %s in %s.", plural(done, "trial"), printable(str(out.with_suffix(".db"))))
        elif not self._trials("WAITING"):
            starts = {key: self._encode(key, each.start[0]) for key, each in space.items() if each.start}
            study.enqueue_trial(starts, user_attrs={"as_configured": True})

    def next_trial(self) -> tuple[int, Job] | None:
        while not self._is_over():
            trial = self._study.ask()
            is_first = trial.user_attrs.get("as_configured")
            values = {key: self._suggest(trial, key) for key, each in self._space.items() if each.start or not is_first}
            trial.set_user_attr("changes", changes := {k: v for k, v in values.items() if (v,) != self._space[k].start})
            if (described := json.dumps(changes)) in self._tried:
                self._repeats += 1
                self._study.tell(trial, state=self._states.FAIL)
                continue
            self._tried.add(described)
            self._running[trial.number], self._reported[trial.number], self._repeats = trial, 0, 0
            try:
                with QuietRuns().active():
                    return trial.number, self._experiment.variant(changes)
            except ConfigError as error:
                self.finish(trial.number, TrialResult([], 0.0, failure=str(error).splitlines()[0]))
        return None

    def should_stop(self, number: int, curve: Curve) -> bool:
        if self._report(number, curve) and self._running[number].should_prune():
            self._pruned.add(number)
        is_late = time.monotonic() > self._deadline and not self._running[number].user_attrs.get("as_configured")
        return number in self._pruned or is_late

    def finish(self, number: int, result: TrialResult) -> None:
        self._report(number, result.curve)
        trial = self._running.pop(number)
        if result.failure:
            self._study.tell(trial, state=self._states.FAIL)
            if not self._trials("COMPLETE") and len(self._trials("FAIL")) >= _MAX_EARLY_FAILURES:
                raise TrainingError(f"every trial fails: {result.failure}\nCheck the config with slotrec run.")
            return log.warning("trial %d failed: %s", number, result.failure)
        if result.cut and number not in self._pruned:
            return None  # the time is up, and the next search takes it up again
        value = (max if self._study.direction.name == "MAXIMIZE" else min)(result.curve)
        self._study.tell(trial, **({"state": self._states.PRUNED} if result.cut else {"values": value}))
        if is_best := not result.cut and self._study.best_trial.number == number:
            self._write_best()
        end = "pruned" if result.cut else "the best so far" if is_best else "not better"
        epochs = "" if self._experiment.job.trains_recommenders else f"{plural(len(result.curve), 'epoch')} in "
        took = f"{epochs}{result.seconds:.0f} s"
        log.info(
            "Trial %d: %s=%.4f, %s [%s]. %s", number, self._metric, value, end, took, _show(trial.user_attrs["changes"])
        )

    def summary(self) -> str:
        if not (complete := self._trials("COMPLETE")):
            raise TrainingError("no trial came to its end.\nCheck the config with slotrec run, or raise --minutes.")
        self._write_best()
        best, first = self._study.best_trial, [each for each in complete if each.user_attrs.get("as_configured")]
        before = f", and {first[0].value:.4f} as configured" if first else ""
        count = plural(len(complete) + len(self._trials("PRUNED")), "trial")
        changes = _show(best.user_attrs["changes"]) if best.user_attrs["changes"] else "No trial beat the config."
        return f"The best validation {self._metric} of {count} is {best.value:.4f}{before}. {changes}"

    def _is_over(self) -> bool:
        begun = len(self._trials("COMPLETE", "PRUNED")) + len(self._running)
        is_exhausted = self._repeats > 5 * _RANDOM_TRIALS  # the space has few points, and all have been tried
        return is_exhausted or (begun > 0 and time.monotonic() > self._deadline) or begun >= (self._max_trials or 2**63)

    def _trials(self, *states: str) -> list[Any]:
        return self._study.get_trials(deepcopy=False, states=[self._states[name] for name in states])

    def _report(self, number: int, curve: Curve) -> bool:
        """Report the epochs that are new, and return whether there were any."""
        new = range(self._reported[number], len(curve))
        for epoch in new:
            self._running[number].report(curve[epoch], epoch)
        self._reported[number] += len(new)
        return bool(new)

    def _encode(self, key: str, value: Any) -> Any:
        """Optuna's choices are plain values, so each is stored as its JSON."""
        values = self._space[key].values
        return json.dumps(values[values.index(value)]) if isinstance(values, list) else value

    def _suggest(self, trial: Any, key: str) -> Any:
        if isinstance(values := self._space[key].values, list):
            return json.loads(trial.suggest_categorical(key, list(dict.fromkeys(map(json.dumps, values)))))
        if isinstance(values.low, int) and isinstance(values.high, int):
            return trial.suggest_int(key, values.low, values.high, log=values.log)
        value = trial.suggest_float(key, values.low, values.high, log=values.log)
        return value if (value,) == self._space[key].start else float(f"{value:.3g}")

    def _write_best(self) -> None:
        best = self._study.best_trial
        comment = (
            f"# Written by `slotrec tune`: trial {best.number}, with a validation {self._metric} of {best.value:.4f}.\n"
        )
        text = _changed_config(self._experiment, best.user_attrs["changes"], self._out)
        write_atomically(self._out, (comment + text).encode(errors="backslashreplace"))


def _changed_config(experiment: Experiment, changes: Changes, out: Path) -> str:
    """Return the config as it is written, with the changes. One in PaddleRec's syntax becomes a native one."""
    job = experiment.job
    assert job.file is not None
    if job.original_tree:
        from slotrec import api

        tree = api.load_config(experiment.config, {**experiment.overrides, **changes}).tree
    else:
        tree, locations = parse_yaml(read_config_text(job.file), quote(job.file))
        index_entries_by_name(tree, locations)
        for key, value in {**experiment.overrides, **changes}.items():
            apply_override(tree, locations, key, value)
    if out.resolve().parent != job.folder.resolve():
        tree["workspace"] = str(Path(job.config.workspace).resolve())
    return yaml.safe_dump(
        to_native_config(tree), sort_keys=False, width=120, default_flow_style=None, allow_unicode=True
    )


def _show(changes: Changes) -> str:
    pairs = (
        f"{key.removeprefix('hyper_parameters.')}={json.dumps(value, separators=(',', ':'))}"
        for key, value in changes.items()
    )
    return printable(" ".join(pairs)) or "The config as it is."
