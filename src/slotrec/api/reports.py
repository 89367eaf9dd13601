"""Finding a run's checkpoint and the rows to report on."""

import glob
import logging
import os
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from slotrec import api
from slotrec.api.jobs import open_feeds
from slotrec.api.models import model_chooser, stored_model
from slotrec.api.predictor import chosen_checkpoint
from slotrec.checkpoint import Checkpoint
from slotrec.config import Job, Runner, load_job, native_tree
from slotrec.core import CheckpointError, ConfigError, DataError
from slotrec.core.remote import as_path, is_url
from slotrec.core.wording import printable
from slotrec.data import Holdout, Source
from slotrec.data.sheet import BLOCK_ROWS
from slotrec.report import gather, page_of
from slotrec.training.datasets import open_source
from slotrec.training.feeds import Feeds
from slotrec.training.prediction import Scorer
from slotrec.training.task import open_checkpoints

log = logging.getLogger("slotrec")

_FEW_VALUES, _MOST_SEGMENT_COLUMNS = 12, 3


def report_of(run: Path, data: str | None, most_rows: int, model: Path | None) -> str:
    if run.is_file():
        runner = _trainer(job := api.load(run))
        phases, folder = job.phases_of(runner), as_path(runner.save_checkpoint_path or "")
        checkpoint = chosen_checkpoint(str(folder / phases[-1].name if phases[1:] else folder))
        choice = stored_model(checkpoint, model) if model else model_chooser(job)(phases[-1])
    else:
        checkpoint = chosen_checkpoint(run)
        job, choice = _stored_job(checkpoint), stored_model(checkpoint, model)
    scorer, (name, holdout) = Scorer(checkpoint, choice), _judged_on(job, data)
    if data:
        own = job.config.dataset[name].model_copy(update={"data_path": (data,)})
        job = replace(
            job, config=job.config.model_copy(update={"dataset": {**job.config.dataset, name: own}, "mode": ()})
        )
    if not run.is_file() and (job.config.dataset[name].data_converter or job.config.dataset[name].pipe_command):
        raise ConfigError(
            f"{checkpoint} reads its data through code, which a checkpoint never runs. Name the job's config."
        )
    with open_feeds(job) as feeds:
        source = _opened(job, feeds, name, scorer, holdout, data)
        facts = None
        if not source.layout.scoring.segments and (columns := _with_few_values(source)):
            with suppress(DataError):  # they have many after all
                facts = gather(scorer, _by(source, columns), most_rows)
        facts = facts or gather(scorer, source, most_rows)
    return page_of(facts, choice.name, str(checkpoint.path), checkpoint.epoch, _history(checkpoint))


def _trainer(job: Job) -> Runner:
    if not (savers := [runner for runner in job.runners if runner.trains and runner.save_checkpoint_path]):
        raise ConfigError(f"{job.places.source}: no runner saves a model. Name the folder of a checkpoint instead.")
    return savers[-1]


def _stored_job(checkpoint: Checkpoint) -> Job:
    """Its relative paths go from where the run's did, which the manifest has as paths from the checkpoint."""
    tree = native_tree(checkpoint.manifest["config"])
    folders = [os.path.normpath(f"{checkpoint.path}/{folder}") for folder in checkpoint.manifest.get("folders", ())]
    for dataset in tree["dataset"]:
        written = [paths] if isinstance(paths := dataset["data_path"], str) else paths
        moved = ([os.path.join(folder, path) for folder in folders if not is_url(path)] for path in written)  # noqa: PTH118
        dataset["data_path"] = [next(filter(_matches, own), path) for path, own in zip(written, moved, strict=True)]
    job = load_job({**tree, "workspace": "."})
    return replace(job, places=replace(job.places, source=f"the config of {printable(str(checkpoint.path))}"))


def _matches(pattern: str) -> bool:
    return os.path.exists(pattern) or bool(glob.glob(pattern, recursive=True))  # noqa: PTH110, PTH207


def _judged_on(job: Job, data: str | None) -> tuple[str, Holdout | None]:
    """The last dataset that is scored, else the validation rows, else those of training."""
    if scored := [phase.dataset_name for runner in job.runners if not runner.trains for phase in job.phases_of(runner)]:
        return scored[-1], None
    runner = _trainer(job)
    name, rules = job.phases_of(runner)[-1].dataset_name, runner.validation
    if not (rules or data):
        log.warning("the job has no test or validation rows, so the report is on those that it trained on. See --data.")
    return (rules and rules.dataset_name) or name, Holdout(
        rules.holdout, True
    ) if rules and rules.holdout and not data else None


def _opened(job: Job, feeds: Feeds, name: str, scorer: Scorer, holdout: Holdout | None, data: str | None) -> Source:
    try:
        source = open_source(job, feeds[name], scorer.blueprint, scorer.network.model, holdout)
    except DataError as error:
        raise DataError(
            f"{error}{'' if data else chr(10) + 'To report on other labelled rows, name them with --data.'}"
        ) from None
    source.name, source.batch_size = data or source.name, BLOCK_ROWS // 2
    return source


def _with_few_values(source: Source) -> list[str]:
    layout = source.layout
    with closing(iter(_by(source, []).read())) as batches:
        first = next(batches)[0]
    names = {slot: slot for slot in layout.schema.sparse if (first.slot(slot).lengths == 1).all()}
    if layout.table:
        recipe = layout.table.transform.recipe
        names = {name: recipe.columns[name] for name in recipe.of_type("categorical")}
    shares = {name: np.unique(first.slot(name).values, return_counts=True)[1] / len(first) for name in names}
    few = sorted(
        (name for name, own in shares.items() if 2 <= own.size <= _FEW_VALUES), key=lambda name: shares[name].max()
    )
    return [names[name] for name in few[:_MOST_SEGMENT_COLUMNS]]


def _by(source: Source, columns: list[str]) -> Source:
    layout = replace(source.layout, scoring=replace(source.layout.scoring, segments=tuple(columns)))
    return Source(
        source.name, source.files, layout, batch_size=source.batch_size, max_bad_rows=source.max_bad_rows,
        converter=source.converter, quiet=not columns,
    )  # fmt: skip


def _history(checkpoint: Checkpoint) -> list[dict[str, object]]:
    """The run may have gone on after its best epoch."""
    beside = [checkpoint]
    with suppress(CheckpointError):
        beside += open_checkpoints(checkpoint.path.parent)
    own = (each.manifest for each in beside if each.manifest.get("started") == checkpoint.manifest.get("started"))
    return max((manifest.get("history", []) for manifest in own), key=len)
