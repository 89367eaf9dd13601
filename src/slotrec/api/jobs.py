"""Running and checking a job: this picks the models, readers, hooks and weights, and hands them down."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial

from slotrec.api.models import NotBuiltInError, model_chooser
from slotrec.api.survey import first_rows, first_samples, survey_rows, survey_samples
from slotrec.cluster.rays import require_ray
from slotrec.config import Dataset, Job
from slotrec.core import ConfigError, Pass, SlotrecError
from slotrec.core.wording import printable, quote
from slotrec.data import Source
from slotrec.paddlerec.hooks import Hooks
from slotrec.paddlerec.lines import is_paddlerec_job
from slotrec.paddlerec.readers import converter_of
from slotrec.paddlerec.weights import paddle_weights
from slotrec.training import Stages, Task, plan_job, run_tasks
from slotrec.training.boards import check_boards, write_to_board
from slotrec.training.datasets import open_without_model
from slotrec.training.feeds import Feeds, files_of

log = logging.getLogger("slotrec")

_DEBUG_SAMPLES = 10


def open_feeds(job: Job) -> closing[Feeds]:
    return closing(Feeds(job, partial(converter_of, job)))


def run_job(job: Job, resume: bool, on_pass: Callable[[Pass], None]) -> None:
    def report(result: Pass) -> None:
        on_pass(result)
        write_to_board(job, result)

    check_boards(job)
    with open_feeds(job) as feeds:
        if debugged := [dataset for dataset in job.datasets if dataset.reader_debug_mode]:
            for dataset in debugged:
                print("\n".join(map(printable, _first(job, feeds, dataset))), flush=True)
            log.info("reader_debug_mode is set, so nothing is trained.")
            return
        if clustered := any(runner.cluster for runner in job.runners):
            require_ray()
        planned, hooks = plan_job(job, model_chooser(job), resume, feeds, paddle_weights), Hooks(job)
        planned = [[_with_exports(job, task) for task in tasks] for tasks in planned]
        if not clustered:
            return run_tasks(job, planned, Stages(), report, hooks.drive)

        from slotrec.cluster.engine import Cluster
        from slotrec.cluster.messages import Loaders

        with closing(Cluster(job, Loaders(model_chooser, converter_of))) as cluster:
            run_tasks(job, planned, Stages(), report, hooks.drive, cluster.engine_of)


def _with_exports(job: Job, task: Task) -> Task:
    """PaddleRec's configs nearly all name the folder, mostly to no effect, so they train even if they cannot export."""
    if not (task.runner.trains and task.runner.save_inference_path):
        return task
    from slotrec.export.series import Series

    try:
        (series := Series(task)).check(job)
    except ConfigError as error:
        if not is_paddlerec_job(job):
            raise
        log.warning("%s Until then, nothing is exported.", error)
        return task
    return replace(task, exports=series)


def check_job(job: Job) -> Iterator[str]:
    """All that `run_job` checks, then a look at every row. Gives the lines of its report as they come."""
    with open_feeds(job) as feeds:
        try:
            tasks = [
                _with_exports(job, task)
                for tasks in plan_job(job, model_chooser(job), False, feeds, paddle_weights)
                for task in tasks
            ]
            Hooks(job)
            verdict = "The config and its data can be read."
        except NotBuiltInError as error:
            log.warning("%s", error)
            tasks, verdict = [], "The data can be read, but the job cannot run until its model is one of slotrec's."
        seen: list[Source] = []
        for source in (source for task in tasks for source in (task.source, task.validation) if source):
            if source.files and not any((source.name, source.layout) == (other.name, other.layout) for other in seen):
                seen.append(source)
                yield from (*survey_rows(source), "")
        covered = {task.source.name for task in tasks} | {source.name for source in seen}
        for dataset in (dataset for name, dataset in job.config.dataset.items() if name not in covered):
            try:
                yield from (*_survey_alone(job, feeds, dataset), "")
            except SlotrecError as error:
                if dataset in job.datasets:
                    raise
                log.warning("dataset %s, which no runner of mode uses, cannot be read: %s", quote(dataset.name), error)
        for task in tasks:
            runner, verb = task.runner, "trains" if task.runner.trains else "evaluates"
            yield f"runner {runner.name} {verb} {task.blueprint.choice.name} on dataset {task.source.name}"
        yield verdict


def _survey_alone(job: Job, feeds: Feeds, dataset: Dataset) -> list[str]:
    if converter := feeds.converter(dataset.name):
        return survey_samples(dataset.name, len(files_of(job, dataset)), feeds.samples(dataset.name), converter.batches)
    return survey_rows(open_without_model(job, feeds[dataset.name]))


def _first(job: Job, feeds: Feeds, dataset: Dataset) -> list[str]:
    if feeds.converter(dataset.name) is None:
        return [f"dataset {dataset.name}:", *first_rows(open_without_model(job, feeds[dataset.name]), _DEBUG_SAMPLES)]
    with closing(feeds.samples(dataset.name, few=True)) as stream:
        return [f"dataset {dataset.name}:", *first_samples(stream, _DEBUG_SAMPLES)]
