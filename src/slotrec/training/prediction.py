"""A checkpoint's predictions for rows that need no labels, in their order."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotrec.checkpoint import Checkpoint
from slotrec.config import Phase, Runner
from slotrec.core import Batch, ConfigError, DataError
from slotrec.core.ahead import ordered_map
from slotrec.core.wording import count, listing, quote, suggest
from slotrec.data import DataFile, Layout, Source, Table
from slotrec.data.sheet import BLOCK_ROWS, Dialect
from slotrec.metrics.base import Arrays
from slotrec.metrics.click import ClickMetrics, TaskMetrics
from slotrec.training.blueprint import Blueprint, ModelChoice
from slotrec.training.compute import Compute
from slotrec.training.datasets import id_rules
from slotrec.training.network import Network
from slotrec.training.step import Stepper

log = logging.getLogger("slotrec")

_TELLING_ROWS, _MANY_UNSEEN = 20, 0.5


@dataclass(frozen=True)
class Predicted:
    """values: [rows, tasks]. kept: Arrow arrays, by the names that were asked for."""

    values: NDArray[np.float32]
    kept: dict[str, Any]


class Scorer:
    """`names` has one for each task."""

    def __init__(self, checkpoint: Checkpoint, choice: ModelChoice) -> None:
        self.checkpoint, self.blueprint = checkpoint, Blueprint.from_checkpoint(checkpoint, choice)
        self._seed = checkpoint.manifest["config"].get("seed", 0)
        self.network = Network(self.blueprint, None, self._seed, "cpu")
        self.network.load(checkpoint)
        runner = Runner.model_validate({"name": "", "class": "infer", "phases": ""})
        self.compute = Compute.choose(runner, Phase(name="", model="", dataset_name=""))
        self.tasks = [metric for metric in self.network.model.metrics() if isinstance(metric, TaskMetrics)]
        labels = self.blueprint.schema.labels
        self.names = (
            [f"prediction_{labels[task.column(labels)]}" for task in self.tasks] if self.tasks[1:] else ["prediction"]
        )
        self.names = (
            self.names if len(set(self.names)) == len(self.names) else [f"prediction_{t.output}" for t in self.tasks]
        )

        if places := self.network.model.places:
            self.names = [f"prediction_{place}" for place in range(1, places + 1)]

    @contextmanager
    def running(self) -> Iterator[Callable[[Batch], Arrays]]:
        """Gives the function from a batch to the model's outputs."""
        with (stepper := Stepper(self.network, self.compute, False, judged=False)).running():
            yield lambda batch: stepper.step(stepper.prepare(batch, (self._seed, 0, 0)))[1]

    def values(self, outputs: Arrays, rows: int) -> NDArray[np.float32]:
        """A model that has no metrics for a task gives its `logit`, or else its first output, as it is."""
        labels = self.blueprint.schema.labels
        found = [task.predictions(task.scores(outputs, rows, task.column(labels))) for task in self.tasks]
        if not found and (plain := outputs.get("logit", next(iter(outputs.values())))).size != rows * len(self.names):
            problem = f"model {quote(self.blueprint.choice.name)} returns {listing(outputs)}, and not one number a row."
            raise ConfigError(f"{problem}\nTo get all its outputs, use an infer runner's runner_result_dump_path.")
        values = (np.column_stack(found) if found else plain.reshape(rows, -1)).astype(np.float32)
        if self.network.model.places:
            values = ClickMetrics().predictions(values) * outputs["present"]
        if not np.isfinite(values).all():
            raise DataError("a prediction is not a finite number. Check for values far larger than those of training.")
        return values

    def unseen(self, batch: Batch, slot: str) -> float | None:
        """The share of a sparse slot's ids that have no row of their own."""
        table = next((table for table in self.network.tables if slot in table.group.slots), None)
        if table is None or not (ids := batch.slot(slot).values).size:
            return None
        lacking = table.find(ids, np.full(ids.size, table.group.space(slot), np.int32), create=False) < 0
        transform = self.blueprint.transform
        return float((lacking | (ids == transform.rare_id) if transform else lacking).mean())

    def layout(self, dialect: Dialect, without: Collection[str] = ()) -> Layout:
        """For a model that was trained on a log or a text, that of a table with a column for each slot."""
        blueprint, transform = self.blueprint, self.blueprint.transform
        schema = blueprint.schema.only([name for name in blueprint.schema.inputs if name not in without])
        layout = Layout(
            schema=replace(schema, labels=(), real=()),
            format="libfm" if blueprint.schema.sparse == ("features",) and self._took_libfm() else "slot",
            padding=blueprint.padding,
            hash_ids=blueprint.hash_ids,
            rules=id_rules(self.network.model, schema),
        )
        if blueprint.log:
            from slotrec.data.logs.columns import transform_of

            transform = transform_of(blueprint.log, schema)
        if transform is None:
            return layout
        if without:
            features = {name: own for name, own in transform.recipe.features.items() if name not in without}
            transform = replace(transform, recipe=replace(transform.recipe, features=features))
        dialect = replace(dialect, header=transform.recipe.header if dialect.header is None else dialect.header)
        schema = replace(transform.schema, labels=(), real=())
        return replace(layout, schema=schema, format="table", table=Table(transform=transform, dialect=dialect))

    def predict_files(
        self, files: Sequence[DataFile], dialect: Dialect, keep: Sequence[str] = ()
    ) -> Iterator[Predicted]:
        if not (layout := self.layout(dialect, self.network.model.optional)).table:
            return self._predict(_slot_rows(files, layout, keep))
        from slotrec.data.sheets import SheetSplits, looked_at
        from slotrec.data.sheets.blocks import columns_of
        from slotrec.data.sheets.splits import places_of

        splits, wanted = SheetSplits(looked_at(files, layout, keep)), [*columns_of(layout), *keep]
        every = (splits[number] for number in range(len(splits)))
        return self.predict_chunks(
            ((s.file, load) for s in every for load in splits.loaders(s, places_of(s.file, wanted))), layout, keep
        )

    def predict_chunks(
        self, loaders: Iterator[tuple[DataFile, Any]], layout: Layout, keep: Sequence[str] = ()
    ) -> Iterator[Predicted]:
        from slotrec.data.sheets.blocks import block_of

        def read(task: tuple[DataFile, Any]) -> tuple[Batch, dict[str, Any]]:
            chunk = task[1]()
            if (block := block_of(chunk, task[0], layout)).bad_lines:
                raise DataError(block.bad_lines[0].describe(layout))
            if chunk.blank:
                log.warning("%s: no prediction for %s with nothing but separators.", task[0], count(chunk.blank, "row"))
            return block.rows, {name: chunk.columns[name] for name in keep}

        workers = self.compute.threads // 2
        return self._predict(ordered_map(read, loaders, workers=workers, depth=2 * workers + 2))

    def _predict(self, rows: Any) -> Iterator[Predicted]:
        with closing(rows), self.running() as run:
            for number, (batch, kept) in enumerate(rows):
                if not number:
                    self._warn_of_new_ids(batch)
                if len(batch):
                    yield Predicted(self.values(run(batch), len(batch)), kept)

    def _warn_of_new_ids(self, batch: Batch) -> None:
        shares = {slot: self.unseen(batch, slot) or 0 for slot in batch.schema.sparse if len(batch) >= _TELLING_ROWS}
        if new := [f"{quote(slot)} {share:.0%}" for slot, share in shares.items() if share >= _MANY_UNSEEN]:
            advice = "If that is not expected, check how they are spelt; letter case counts."
            log.warning(
                "many of the first rows' ids are new to the model, or were rare: %s. %s", ", ".join(new[:8]), advice
            )

    def _took_libfm(self) -> bool:
        datasets = self.checkpoint.manifest["config"]["dataset"].values()
        return not any(dataset.get("sparse_slots") or dataset.get("outputs") for dataset in datasets)


def _slot_rows(
    files: Sequence[DataFile], layout: Layout, keep: Sequence[str]
) -> Iterator[tuple[Batch, dict[str, Any]]]:
    import pyarrow as pa

    if wrong := [name for name in keep if name not in layout.schema.sparse]:
        raise ConfigError(
            f"--keep: the model has no sparse slot {quote(wrong[0])}.\n{suggest(wrong[0], layout.schema.sparse)}"
        )
    with closing(iter(Source("to predict", files, layout, batch_size=BLOCK_ROWS).read(threads=2))) as batches:
        for batch, _ in batches:
            bags = {name: batch.slot(name) for name in keep}
            yield (
                batch,
                {n: pa.LargeListArray.from_arrays(b.offsets, b.values.view(np.uint64)) for n, b in bags.items()},
            )
