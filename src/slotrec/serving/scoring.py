"""A model's predictions for rows that need no labels, in their order."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from slotrec.core import Batch, ConfigError, DataError, Ragged, Schema
from slotrec.core.ahead import ordered_map
from slotrec.core.wording import count, quote, suggest
from slotrec.data import DataFile, Layout, Source
from slotrec.data.sheet import BLOCK_ROWS, Dialect
from slotrec.serving.rows import RowError, RowReader, reader_of
from slotrec.serving.signature import Signature
from slotrec.tables import TableGroup

log = logging.getLogger("slotrec")

Values = NDArray[np.float32]
Top = tuple[NDArray[np.int64], Values]  # the best items' ids and scores, each [rows, top]

_TELLING_ROWS, _MANY_UNSEEN = 20, 0.5


class Keys(Protocol):
    group: TableGroup

    def has(self, ids: NDArray[np.int64], spaces: NDArray[np.int32]) -> NDArray[np.bool_]: ...


@dataclass(frozen=True)
class Predicted:
    """values: [rows, tasks]. kept: Arrow arrays, by the names that were asked for."""

    values: Values
    kept: dict[str, Any]


class Scorer(ABC):
    """A checkpoint's or a bundle's. `str` tells which."""

    signature: Signature
    tables: Sequence[Keys]
    threads: int

    @abstractmethod
    def scoring(self) -> AbstractContextManager[Callable[[Batch], Values]]:
        """Gives the function from a batch to its predictions, [rows, names]."""

    @abstractmethod
    def choosing(self, top: int) -> AbstractContextManager[Callable[[Batch], Top]]:
        """The same for the best items. The batch needs none of the item's slots."""

    @property
    @abstractmethod
    def item_names(self) -> Mapping[int, str]: ...

    @abstractmethod
    def files(self) -> list[Any]:
        """The paths of all that it is stored in."""

    @cached_property
    def reader(self) -> RowReader:
        return reader_of(self.signature, self.signature.optional)

    def unseen_counts(self, batch: Batch) -> NDArray[np.int64]:
        """[2, sparse slots]: the ids that a table looks up, and those of them that have no row of their own."""
        names, transform = batch.schema.sparse, self.signature.transform
        slots = np.repeat(np.arange(len(batch.ids)) % max(len(names), 1), batch.ids.lengths)
        counts = np.zeros((2, len(names)), np.int64)
        for table, is_own, spaces in self._owners(names):
            ids, own = batch.ids.values, slots
            if not is_own.all():
                ids, own = ids[is_own[slots]], slots[is_own[slots]]
            lacking = ~table.has(ids, spaces[own])
            if transform:
                lacking |= ids == transform.rare_id
            counts += np.bincount(own, minlength=len(names)), np.bincount(own[lacking], minlength=len(names))
        return counts

    def unseen(self, batch: Batch) -> dict[str, float]:
        """Their share, for each slot that has any ids."""
        counts = zip(batch.schema.sparse, *self.unseen_counts(batch).tolist(), strict=True)
        return {slot: lacking / ids for slot, ids, lacking in counts if ids}

    @cached_property
    def _known_owners(self) -> dict[tuple[str, ...], Any]:
        return {}

    def _owners(self, slots: tuple[str, ...]) -> list[tuple[Keys, NDArray[np.bool_], NDArray[np.int32]]]:
        """Each table, which of the slots it is the first to read, and their spaces in it."""
        if slots not in (known := self._known_owners):
            firsts = [next((table for table in self.tables if slot in table.group.slots), None) for slot in slots]
            known[slots] = [
                (
                    table,
                    np.array([first is table for first in firsts]),
                    np.array([*map(table.group.space, slots)], "i4"),
                )
                for table in self.tables
                if table in firsts
            ]
        return known[slots]

    def predict_files(
        self, files: Sequence[DataFile], dialect: Dialect, keep: Sequence[str] = ()
    ) -> Iterator[Predicted]:
        if not (layout := self.signature.layout(dialect, self.signature.optional)).table:
            return self._predict(_slot_rows(files, layout, keep))
        from slotrec.data.sheets import SheetSplits, looked_at
        from slotrec.data.sheets.blocks import columns_of

        splits = SheetSplits(looked_at(files, layout, keep))
        return self._predict_chunks(splits.every_loader([*columns_of(layout), *keep]), layout, keep)

    def predict_table(self, rows: Any) -> Iterator[Predicted]:
        """Of an Arrow table, for a model that takes columns."""
        from slotrec.data.sheets.memory import loaders_of

        return self._predict_chunks(loaders_of(rows, self.reader.layout), self.reader.layout)

    def _predict_chunks(
        self, loaders: Iterator[tuple[DataFile, Any]], layout: Layout, keep: Sequence[str] = ()
    ) -> Iterator[Predicted]:
        from slotrec.data.sheets.blocks import block_of

        def read(task: tuple[DataFile, Any]) -> tuple[Batch, dict[str, Any]]:
            file, load = task
            chunk = load()
            if (block := block_of(chunk, file, layout)).bad_lines:
                raise DataError(block.bad_lines[0].describe(layout))
            if chunk.blank:
                log.warning("%s: no prediction for %s with nothing but separators.", file, count(chunk.blank, "row"))
            return block.rows, {name: chunk.columns[name] for name in keep}

        workers = self.threads // 2
        return self._predict(ordered_map(read, loaders, workers=workers, depth=2 * workers + 2))

    def _predict(self, rows: Any) -> Iterator[Predicted]:
        with closing(rows), self.scoring() as score:
            for number, (batch, kept) in enumerate(rows):
                if not number:
                    self.warn_of_new_ids(batch)
                if len(batch):
                    yield Predicted(score(batch), kept)

    def warn_of_new_ids(self, batch: Batch) -> None:
        shares, least = self.unseen(batch), _MANY_UNSEEN if len(batch) >= _TELLING_ROWS else 1
        if new := [f"{quote(slot)} {share:.0%}" for slot, share in shares.items() if share >= least]:
            advice = "If that is not expected, check how they are spelt; letter case counts."
            log.warning(
                "many of the first rows' ids are new to the model, or were rare: %s. %s", ", ".join(new[:8]), advice
            )


def finite(values: Values) -> Values:
    if not (math.isfinite(values.item()) if values.size == 1 else np.isfinite(values).all()):
        problem = "its prediction is not a finite number.\nCheck for values far larger than those of training."
        raise RowError(int(np.isfinite(values).all(1).argmin()), None, problem, "a row")
    return values


def completed(batch: Batch, schema: Schema) -> Batch:
    """With the sparse slots of `schema` that it lacks, empty, and with exactly its dense ones."""
    for slot in (slot for slot in schema.sparse if slot not in batch.schema.sparse):
        batch = batch.with_slot(slot, Ragged.from_array(np.empty((len(batch), 0))))
    if batch.schema.dense == schema.dense:
        return batch
    dense, given = np.zeros((len(batch), schema.dense_width), np.float32), batch.schema.dense_columns
    for name, columns in schema.dense_columns.items():
        dense[:, columns] = batch.dense[:, given[name]] if name in given else 0
    return replace(batch, schema=replace(batch.schema, dense=schema.dense), dense=dense)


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
