"""Runs or checks a job. This is where its models, readers, hooks and engine are chosen and passed down."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain
from pathlib import Path

from slotrec.api.daily.rollback import finish_rollbacks
from slotrec.api.data_summary import first_rows, first_samples, summarize_rows, summarize_samples
from slotrec.api.models import model_resolver
from slotrec.cluster.launch.ray_runtime import require_ray
from slotrec.config import DatasetConfig, Job
from slotrec.core import ConfigError, Pass, SlotrecError
from slotrec.core.messages import printable, quote
from slotrec.core.passes import record_pass
from slotrec.data import FileSource
from slotrec.inference.bundle_files import is_recommender
from slotrec.io.paths import require_writable
from slotrec.paddlerec.hooks import Hooks
from slotrec.paddlerec.log_lines import is_paddlerec_job
from slotrec.paddlerec.readers.converters import make_converter
from slotrec.paddlerec.weights import find_paddle_weights
from slotrec.training import Callback, Task, Trainer, plan_job
from slotrec.training.callbacks import default_callbacks
from slotrec.training.callbacks.tensorboard import require_tensorboard
from slotrec.training.setup.prepared import PreparedData
from slotrec.training.stages import run_tasks

log = logging.getLogger("slotrec")

_DEBUG_SAMPLES = 10


def prepare_data() -> closing[PreparedData]:
    """Return a context for prepared data, which any number of `run_job` calls can share."""
    return closing(PreparedData(make_converter))


class _PassRecorder(Callback):
    """Collects a job's passes, and calls `on_pass` with each as it ends."""

    def __init__(self, on_pass: Callable[[Pass], None] | None) -> None:
        self._on_pass = on_pass
        self.passes: list[Pass] = []

    def on_pass_end(self, trainer: Trainer, result: Pass) -> None:
        record_pass(self.passes, result)
        if self._on_pass:
            self._on_pass(result)


def run_job(
    job: Job, resume: bool = False, on_pass: Callable[[Pass], None] | None = None, data: PreparedData | None = None,
    callbacks: Sequence[Callback] = (),
) -> list[Pass]:  # fmt: skip
    """Run the job's runners and return their passes. Runs can share `data`, and `callbacks` join every trainer."""
    require_tensorboard(job)
    _check_output_folders(job)
    finish_rollbacks(job)
    with ExitStack() as stack:
        data = data or stack.enter_context(prepare_data())
        if debugged := [dataset for dataset in job.datasets if dataset.reader_debug_mode]:
            for dataset in debugged:
                print("\n".join(map(printable, _first_rows(job, data, dataset))), flush=True)
            log.info("reader_debug_mode is set, so nothing is trained.")
            return []
        if clustered := any(runner.cluster for runner in job.runners):
            require_ray()
        (planned, exports), recorder = _plan(job, resume, data), _PassRecorder(on_pass)
        if job.config.mlflow:
            from slotrec.api.tracking import MlflowTracking

            callbacks = [*callbacks, tracker := MlflowTracking(job)]
            stack.enter_context(tracker.tracking())
        run = partial(run_tasks, job, planned, default_callbacks([*callbacks, recorder]) + exports, Hooks(job).drive)
        if clustered:
            from slotrec.cluster.engine import choose_engine
            from slotrec.cluster.worker_group import WorkerGroup

            with closing(WorkerGroup(job, model_resolver, make_converter)) as group:
                run(partial(choose_engine, group))
        else:
            run()
    return recorder.passes


def _check_output_folders(job: Job) -> None:
    """Refuse now a folder that would first be written to after an epoch."""
    for runner in job.runners:
        if runner.trains and (saved := runner.save_checkpoint_path) and is_recommender(Path(saved)):
            problem = f"{printable(saved)} holds a recommender, which would hide this model. Name another folder."
            raise job.locations.error(("runner", runner.name, "save_checkpoint_path"), problem)
        dump = runner.runner_result_dump_path and Path(runner.runner_result_dump_path).parent
        folders = {key: getattr(runner, key) for key in ("tensorboard_path", "table_path")}
        for key, folder in (folders | {"runner_result_dump_path": dump}).items():
            try:
                if folder is not None:
                    require_writable(Path(folder))
            except ConfigError as error:
                raise job.locations.error(("runner", runner.name, key), f"{key}: {error}") from None


def _plan(job: Job, resume: bool, data: PreparedData) -> tuple[list[list[Task]], list[Callback]]:
    """Return each runner's tasks, and a callback for each task that exports."""
    planned, exports = plan_job(job, model_resolver(job), resume, data, find_paddle_weights), list[Callback]()
    for task in chain(*planned):
        if task.runner.trains and task.runner.save_inference_path:
            from slotrec.export.periodic import PeriodicExport

            try:
                exports.append(PeriodicExport(job, task))
            except ConfigError as error:
                if not is_paddlerec_job(job):  # most of PaddleRec's configs set the key, so there it only warns
                    raise
                log.warning("%s Until then, nothing is exported.", error)
    return planned, exports


def check_job(job: Job) -> Iterator[str]:
    """Check all that `run_job` checks, read every row, and yield the lines of a report."""
    with prepare_data() as data:
        tasks = list(chain(*_plan(job, False, data)[0]))
        Hooks(job)
        seen: list[FileSource] = []
        for source in (source for task in tasks for source in (task.source, task.validation) if source):
            if source.files and not any((source.name, source.layout) == (other.name, other.layout) for other in seen):
                seen.append(source)
                yield from (*summarize_rows(source), "")
        covered = {task.source.name for task in tasks} | {source.name for source in seen}
        for dataset in (dataset for name, dataset in job.config.dataset.items() if name not in covered):
            try:
                yield from (*_summarize_without_model(job, data, dataset), "")
            except SlotrecError as error:
                if dataset in job.datasets:
                    raise
                log.warning("dataset %s, which no runner of mode uses, cannot be read: %s", quote(dataset.name), error)
        for task in tasks:
            runner, verb = task.runner, "trains" if task.runner.trains else "evaluates"
            line = f"runner {runner.name} {verb} {task.model_spec.definition.name} on dataset {task.source.name}"
            yield f"{line} again, with its validation rows" if task.is_refit else line
        yield "The config and its data can be read."


def _summarize_without_model(job: Job, data: PreparedData, config: DatasetConfig) -> list[str]:
    dataset = data.dataset(job, config.name)
    if converter := dataset.converter:
        return summarize_samples(config.name, len(dataset.files), dataset.samples(), converter.yields_batches)
    return summarize_rows(data.open_as_declared(job, config.name))


def _first_rows(job: Job, data: PreparedData, config: DatasetConfig) -> list[str]:
    dataset = data.dataset(job, config.name)
    if dataset.converter is None:
        return [f"dataset {config.name}:", *first_rows(data.open_as_declared(job, config.name), _DEBUG_SAMPLES)]
    with closing(dataset.samples(preview=True)) as stream:
        return [f"dataset {config.name}:", *first_samples(stream, _DEBUG_SAMPLES)]
