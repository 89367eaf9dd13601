"""A dataset that is a table: its layout, and fitting its transform on the training rows."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace

from slotrec.config import Dataset, Job
from slotrec.core import Batch
from slotrec.core.cores import usable_cores
from slotrec.core.wording import count, listing, quote
from slotrec.data import DataFile, Holdout, Layout, Order, Source, Table
from slotrec.data.sheet import dialect_of
from slotrec.features import Recipe, Transform, fit_transform
from slotrec.features.spellings import LIKELY_COMMA
from slotrec.models.base import Labels
from slotrec.training.feeds import Feed, periods_of

log = logging.getLogger("slotrec")


def recipe_of(job: Job, dataset: Dataset, labels: Labels) -> Recipe:
    key = ("dataset", dataset.name)
    if labels != "none" and not dataset.label:
        raise job.places.error(key, f"dataset {quote(dataset.name)} has no label. Add label: COLUMN.")
    recipe = Recipe.of(dataset, labels == "real")
    if recipe.least_counts and periods_of(job, dataset):
        problem = "min_count is counted once, so the ids of later periods would never get rows."
        raise job.places.error((*key, "min_count"), f"{problem} Use table_limits with admit_count instead.")
    return recipe


def table_of(job: Job, dataset: Dataset, transform: Transform) -> Table:
    """A dataset may have its labels in other columns than training had."""
    trained = transform.recipe.labels
    names = list(trained) if set(dataset.label or trained) == set(trained) else dataset.label or ()
    labels = {name: dataset.label_rules.get(name, rule) for name, rule in zip(names, trained.values(), strict=False)}
    ours, theirs = ([rule.real for rule in rules.values()] for rules in (labels, trained))
    if len(names) != len(trained) or ours != theirs:
        problem = f"the model was trained for the labels {listing(trained)}."
        raise job.places.error(("dataset", dataset.name, "label"), f"{problem} Declare as many, of the same kinds.")
    header = dataset.header if "header" in dataset.model_fields_set else transform.recipe.header
    dialect = replace(dialect_of(dataset), header=header)
    return Table(transform=transform, dialect=dialect, labels=labels, weight=dataset.weight)


def fitted(job: Job, feed: Feed, recipe: Recipe, holdout: float | None, earlier: Transform | None) -> Transform:
    dataset, started, rows = feed.dataset, time.perf_counter(), 0

    def source(transform: Transform, files: Sequence[DataFile]) -> Source:
        layout = Layout(
            schema=transform.schema, format="table", table=table_of(job, dataset, transform), places=feed.places(job),
            holdout=Holdout(holdout, False) if holdout else None,
        )  # fmt: skip
        return Source(dataset.name, files, layout, batch_size=1 << 14, max_bad_rows=dataset.max_bad_rows, quiet=True)

    def read(transform: Transform) -> Iterator[Batch]:
        nonlocal rows
        rows, order = 0, Order(shuffle_buffer=int(dataset.fit_rows is not None))
        with closing(iter(source(transform, feed.files(job)).read(order, threads=2 * usable_cores()))) as batches:
            for batch, _ in batches:
                yield batch
                rows += len(batch)
                if dataset.fit_rows and rows >= dataset.fit_rows:
                    return

    if not (files := feed.keep(source(Transform(recipe), feed.files(job)).files)):
        problem = f"no period has data yet, on which to fit the features of dataset {quote(dataset.name)}."
        raise job.places.error(("dataset", dataset.name), f"{problem} Start once the first is there.")
    widths = (len(file.sheet.names) for file in files if file.sheet and file.sheet.names and not recipe.header)
    marks = [file.sheet.decimal for file in files if file.sheet and file.sheet.names]
    comma = min(marks) if marks and set(marks) <= {",", LIKELY_COMMA} else None
    blank = Transform(recipe, width=next(widths, None), decimal=comma)
    if blank.width:  # now every file can be held to it
        feed.keep(source(blank, [replace(file, sheet=None) for file in files]).files if len(files) > 1 else files)
    transform = fit_transform(blank, read, earlier)
    if rows:
        log.info("Fitted the features on %s in %.1f s.", count(rows, "row"), time.perf_counter() - started)
    return transform
