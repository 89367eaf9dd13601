"""Checking a whole job before any work, and laying it out as tasks."""

import dataclasses
import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from slotrec.checkpoint import BEST, Checkpoint, Shelf, find_checkpoints
from slotrec.config import Job, Phase, Runner, model_options, report_unread_hyper_parameters
from slotrec.core import CheckpointError, ConfigError
from slotrec.core.wording import listing, pass_title, printable, quote, suggest
from slotrec.data import Source
from slotrec.models import Model
from slotrec.tables import group_tables
from slotrec.training.blueprint import Blueprint, ModelChoice, differences
from slotrec.training.compute import check_device
from slotrec.training.datasets import declared_schema, open_source
from slotrec.training.plateau import usual_goal
from slotrec.training.scores import Scores

log = logging.getLogger("slotrec")


@dataclass(frozen=True)
class Task:
    """One phase of one runner.

    origin: the folder that it loads, or the earlier task whose result it takes.
    resumes: whether it goes on from its shelf.
    started: when its run began, in nanoseconds since 1970. No task of a run starts before the one ahead of it.
    """

    runner: Runner
    phase: Phase
    blueprint: Blueprint
    source: Source
    validation: Source | None
    shelf: Shelf
    origin: "Path | Task | None"
    resumes: bool
    started: int

    def title(self, dataset: str) -> str:
        return pass_title(self.runner.name, self.phase.name, dataset)

    def saves_epoch(self, epoch: int) -> bool:
        return (epoch + 1) % (self.runner.save_checkpoint_interval or 1) == 0 or epoch + 1 == self.runner.epochs

    def will_create(self, path: Path) -> bool:
        """Whether `path` is the folder of this task's checkpoints, or one of them that it is set to save."""
        epochs, steps = (folder and folder.resolve() for folder in (self.shelf.epochs, self.shelf.steps))
        path = path.resolve()
        if path.parent == epochs and path.name.isdecimal():
            return int(path.name) < self.runner.epochs and self.saves_epoch(int(path.name))
        if path.parent == epochs and path.name == BEST:
            return self.validation is not None
        return path == epochs or (self.runner.save_step_interval is not None and steps in (path, path.parent))

    def checkpoints(self) -> list[Checkpoint]:
        """Those to start from or to score, once the earlier tasks have run."""
        if isinstance(self.origin, Task):
            assert self.origin.shelf.epochs is not None
            found = find_checkpoints(self.origin.shelf.epochs)
            return [Checkpoint.open([path for path in found if path.name.isdecimal() or path.name == BEST][-1])]
        return [] if self.origin is None else _open_all(self.origin)


def plan_job(job: Job, choose: Callable[[Phase], ModelChoice], resume: bool = False) -> list[list[Task]]:
    """The tasks of each runner that `mode` names."""
    planned: list[list[Task]] = []
    for runner in job.runners:
        check_device(job, runner)
        planned.append([])
        for phase in job.phases_of(runner):
            earlier = [task for tasks in planned for task in tasks if task.runner.trains]
            planned[-1].append(_plan(job, runner, phase, choose(phase), earlier, resume))
    options = (dataclasses.fields(task.blueprint.options) for tasks in planned for task in tasks)
    report_unread_hyper_parameters(job, {field.name for fields in options for field in fields})
    return planned


def _plan(job: Job, runner: Runner, phase: Phase, choice: ModelChoice, earlier: list[Task], resume: bool) -> Task:
    dataset = job.config.dataset[phase.dataset_name]
    shelf = _shelf(job, runner, phase, earlier, resume)
    resumes, started = _start(runner, shelf, earlier, resume)
    origin, trained = None, None
    if not resumes:  # a run that resumes has no more use for its warm start
        others = [task for task in earlier if task.runner is not runner]
        origin, trained = _origin(job, runner, phase, choice, others)
    if runner.trains or trained is None:
        options = model_options(job, choice.model.Config, choice.defaults)
        schema = declared_schema(job, dataset, choice.model)
        blueprint = Blueprint(choice, options, schema, dataset.padding, dataset.hash_ids)
    else:
        blueprint = trained
        _report_overruled_options(job, choice, trained)
    try:
        model = blueprint.build(job.config.seed)
        group_tables(model.tables, blueprint.schema)
    except ConfigError as error:
        raise job.places.error(("phase", phase.name, "model"), f"model {quote(choice.name)}: {error}") from None
    validation = None
    if runner.trains and runner.validation:
        _check_watched_metric(job, runner, model)
        validation = open_source(job, job.config.dataset[runner.validation.dataset_name], blueprint, model)
    source = open_source(job, dataset, blueprint, model)
    return Task(runner, phase, blueprint, source, validation, shelf, origin, resumes, started)


def _start(runner: Runner, shelf: Shelf, earlier: list[Task], resume: bool) -> tuple[bool, int]:
    """Checkpoints that are older than the run of the task ahead are an earlier run's, and are not resumed."""
    ahead = max((task.started for task in earlier), default=0)
    if resume and runner.trains:
        started = shelf.started()
        if started is not None and not 0 < started < ahead:
            return True, started
        log.info("This run has saved nothing in %s yet, so it starts there afresh.", printable(str(shelf.folder)))
    return False, max(time.time_ns(), ahead + 1)


def _shelf(job: Job, runner: Runner, phase: Phase, earlier: list[Task], resume: bool) -> Shelf:
    if not runner.trains:
        return Shelf(None, None)
    own = phase.name if len(job.phases_of(runner)) > 1 else ""  # each phase has its own weights
    shelf = Shelf(*(Path(path, own) if path else None for path in (runner.save_checkpoint_path, runner.save_step_path)))
    key, name = ("runner", runner.name), quote(runner.name)
    if not shelf and (resume or runner.save_step_interval):
        need = "--resume" if resume else "save_step_interval"
        raise job.places.error(
            key, f"{need} needs checkpoints, and runner {name} saves none. Set save_checkpoint_path."
        )
    if not shelf.epochs:
        log.warning("%s: runner %s has no save_checkpoint_path, so its model is not saved.", job.places.of(*key), name)
    for task in earlier:
        if shelf.folders & task.shelf.folders:
            raise job.places.error(
                (*key, "save_checkpoint_path"),
                f"runners {quote(task.runner.name)} and {name} save to one folder. Give each a folder of its own.",
            )
    return shelf


def _origin(
    job: Job, runner: Runner, phase: Phase, choice: ModelChoice, earlier: list[Task]
) -> tuple[Path | Task | None, Blueprint | None]:
    """Where a task's weights come from, and the network that they belong to."""
    key = ("runner", runner.name, "init_model_path")
    if not runner.init_model_path:
        if runner.trains:
            return None, None
        makers = [task for task in earlier if task.shelf.epochs and task.blueprint.choice.is_same_model(choice)]
        if not makers:
            raise job.places.error(
                key,
                f"runner {quote(runner.name)} has no {quote(choice.name)} model to evaluate.\n"
                "Set its init_model_path, or the save_checkpoint_path of a train runner before it.",
            )
        maker = next((task for task in reversed(makers) if task.phase.name == phase.name), makers[-1])
        if maker.phase.dataset_name == phase.dataset_name:
            log.warning(
                "%s: runner %s scores dataset %s with a model that phase %s trains on those same rows. "
                "If that is not meant, give runner %s its phases.",
                job.places.of("runner", runner.name), quote(runner.name), quote(phase.dataset_name),
                quote(maker.phase.name), quote(maker.runner.name),
            )  # fmt: skip
        return maker, maker.blueprint

    written = Path(runner.init_model_path)
    options = (written / phase.name, written.parent / phase.name / written.name, written)
    for path in options:
        for maker in reversed(earlier):
            if maker.will_create(path):
                if not maker.blueprint.choice.is_same_model(choice):
                    problem = f"this will hold model {quote(maker.phase.model)}, not {quote(phase.model)}."
                    raise job.places.error(key, f"{problem} Correct the model of phase {quote(phase.name)}.")
                return path, maker.blueprint
    for maker in earlier:
        if written.resolve().parent in maker.shelf.folders:
            problem = f"runner {quote(maker.runner.name)} will not save {quote(written)}."
            advice = f"Epochs count from 0, and it has {maker.runner.epochs}; {quote(BEST)} needs validation."
            raise job.places.error(key, f"{problem}\n{advice}")
    try:
        path = next((path for path in (written, *options) if find_checkpoints(path)), written)
        found = _open_all(path)
        if runner.trains and len(found) > 1:
            raise CheckpointError(f"training starts from one checkpoint. Name one of {listing(found)}.")
        return path, Blueprint.from_checkpoint(found[-1], choice)
    except CheckpointError as error:
        raise CheckpointError(f"{job.places.of(*key)}: init_model_path: {error}") from None


def _open_all(path: Path) -> list[Checkpoint]:
    if found := find_checkpoints(path):
        return [Checkpoint.open(path) for path in found]
    place = printable(str(path.absolute()))
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises for a name that is too long)
        beside = find_checkpoints(path.parent)
        raise CheckpointError(
            f"{place} does not exist.\n" + (f"Beside it are {listing(beside)}." if beside else "Train a model first.")
        )
    inside = [child for child in sorted(path.iterdir()) if find_checkpoints(child)] if path.is_dir() else []
    advice = f"Name one of {listing(inside)}." if inside else "Name a folder that slotrec saved; Paddle's do not load."
    raise CheckpointError(f"{place} holds no checkpoint.\n{advice}")


def _report_overruled_options(job: Job, choice: ModelChoice, trained: Blueprint) -> None:
    options = model_options(job, choice.model.Config, trained.to_json()["options"])
    asked = dataclasses.replace(trained, options=options)
    if changed := differences(trained.to_json()["options"], asked.to_json()["options"]):
        place = job.places.of("hyper_parameters")
        log.warning(
            "%s: a model is evaluated with the options that it was trained with: %s.", place, "; ".join(changed)
        )


def _check_watched_metric(job: Job, runner: Runner, model: Model) -> None:
    assert runner.validation is not None
    names = list(Scores(model).result())
    if runner.validation.metric not in (None, *names):
        name = str(runner.validation.metric)
        raise job.places.error(
            ("runner", runner.name, "validation", "metric"),
            f"there is no metric {quote(name)}.\n{suggest(name, names)}",
        )
    if not (runner.validation.goal or usual_goal(watched := runner.validation.metric or names[0])):
        raise job.places.error(
            ("runner", runner.name, "validation"),
            f"it is not known whether more {quote(watched)} is better. Add goal: max, or goal: min.",
        )
