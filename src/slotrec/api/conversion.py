"""Converting a job's datasets to RecordIO."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from slotrec.api.jobs import open_feeds
from slotrec.api.models import NotBuiltInError, model_chooser
from slotrec.config import Dataset, Job
from slotrec.core import ConfigError, DataError
from slotrec.core.cores import usable_cores
from slotrec.core.wording import listing, printable, quote, suggest
from slotrec.data import DataFile, Source, list_files
from slotrec.data.record_writer import rows_per_record, write_records
from slotrec.models.base import Labels
from slotrec.recordio import Compressor
from slotrec.training.datasets import open_without_model
from slotrec.training.feeds import Feed, period_root, periods_of


@dataclass(frozen=True)
class Converted:
    """`path` is a file, or for a dataset with periods a folder."""

    dataset: str
    path: Path
    rows: int
    skipped: int


def convert_job(
    job: Job, names: Sequence[str], out: Path, compressor: Compressor, overwrite: bool
) -> Iterator[Converted]:
    """Into the folder `out`, or into the file if it is named *.recordio. `names` default to the datasets in use."""
    for name in names:
        if name not in job.config.dataset:
            raise ConfigError(f"--dataset: there is no dataset {quote(name)}.\n{suggest(name, job.config.dataset)}")
    datasets = [job.config.dataset[name] for name in dict.fromkeys(names)] or job.datasets
    one_file = out.suffix.lower() == ".recordio"
    if one_file and (len(datasets) > 1 or periods_of(job, datasets[0])):
        raise ConfigError(
            f"{printable(str(out))} is one file, for one dataset without periods, and there are "
            f"{listing(dataset.name for dataset in datasets)}.\nName a folder, or choose one with --dataset."
        )
    with open_feeds(job) as feeds:
        plans = []
        for dataset in datasets:
            if dataset.weight or any(feature.shares for feature in dataset.features.values()):
                problem = "records have no place for a table's weights or shared ids. Train on the table itself."
                raise job.places.error(("dataset", dataset.name), problem)
            feed = feeds[dataset.name]
            source = open_without_model(job, feed, _labels(job, feed))
            source.batch_size = rows_per_record(source.layout.schema)
            name = "".join(c if c.isalnum() or c in "-_" else f"%{ord(c):02x}" for c in dataset.name)
            path = out if one_file else out / (name if periods_of(job, dataset) else f"{name}.recordio")
            targets = _targets(job, dataset, source, path)
            for target in targets:
                _check_target(job, target, overwrite)
            plans.append((feed, source, path, targets))
        for feed, source, path, targets in plans:
            order = [name for name in _declared_order(feed) if name in source.layout.names]
            if source.layout.table:
                order = list(dict.fromkeys((*source.layout.schema.labels, *source.layout.names)))
            rows = skipped = 0
            for target, files in targets.items():
                part = source.over(files)
                try:
                    target.parent.mkdir(parents=True, exist_ok=True)
                    if target.suffix.lower() != ".recordio":
                        target.write_bytes(files[0].path.read_bytes())
                        continue
                except OSError as error:
                    raise DataError(f"{printable(str(target))}: cannot be written: {error.strerror}.") from None
                skipped += write_records(part, order, target, compressor, usable_cores())
                rows += part.rows or 0
            yield Converted(source.name, path, rows, skipped)


def _declared_order(feed: Feed) -> tuple[str, ...]:
    """Sparse slots keep their order, so that the first of them is still the default label."""
    dataset = feed.dataset
    return (*dataset.sparse_slots, *(slot.name for slot in dataset.dense_slots)) or ("label", "features")


def _labels(job: Job, feed: Feed) -> Labels:
    """Text has to be read with its labels known, as a missing one would else be padded."""
    if feed.converter or feed.dataset.format == "recordio":
        return "none"
    for phase in job.config.phase.values():
        if phase.dataset_name == feed.dataset.name:
            with suppress(NotBuiltInError):
                return model_chooser(job)(phase).model.labels
    return "binary"


def _targets(job: Job, dataset: Dataset, source: Source, path: Path) -> dict[Path, Sequence[DataFile]]:
    """With periods, a file for each dated folder, and then a copy of each done_file."""
    if not (periods := periods_of(job, dataset)):
        return {path: source.files}
    root: Any = period_root(job, dataset)
    files = list_files([str(day) for day in sorted(root.glob("[0-9]" * 8), key=str)], dataset.name, may_be_empty=True)
    marks = [file for file in files if file.path.name == periods.done_file]
    data = sorted((file for file in files if file.size and file not in marks), key=lambda file: str(file.path.parent))
    targets: dict[Path, Sequence[DataFile]] = {
        path / folder.relative_to(root) / "part.recordio": list(own)
        for folder, own in groupby(data, lambda file: file.path.parent)
    }
    return targets | {path / mark.path.relative_to(root): [mark] for mark in marks}


def _check_target(job: Job, target: Path, overwrite: bool) -> None:
    shown, full = printable(str(target)), Path(os.path.realpath(target))
    for dataset in job.config.dataset.values():
        for root in (Path(folder, pattern).resolve() for pattern in dataset.data_path for folder in (".", job.folder)):
            if full.is_relative_to(root) or full.match(str(root)):
                raise ConfigError(f"{shown} lies in the data_path of dataset {quote(dataset.name)}. Write elsewhere.")
    if os.path.lexists(target) and not overwrite:
        raise ConfigError(f"{shown} exists. Write elsewhere, or add --overwrite.")
