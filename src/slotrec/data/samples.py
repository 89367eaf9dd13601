"""What a reader or a command makes of some lines, by position, and binding that to a schema."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotrec.core import Batch, Ragged
from slotrec.core.wording import count, quote
from slotrec.data.children import Busy
from slotrec.data.files import DataFile
from slotrec.data.layout import IdRule, Layout
from slotrec.data.splits import SPLIT_BYTES, Text

Seed = tuple[int, ...]

_EXACT = {4: 2**24, 8: 2**53}  # by a float's size: the whole numbers that it cannot have rounded


@dataclass(frozen=True, slots=True)
class Column:
    """One output of every sample, end to end. Whole numbers are int64. `name` may be empty.

    integers: where floats are mixed with integers that a float rounds, (which values are integers, their 64 bits).
    """

    name: str
    values: NDArray[Any]
    lengths: NDArray[np.int64]
    integers: tuple[NDArray[np.bool_], NDArray[np.int64]] | None = None

    @property
    def real(self) -> bool:
        return self.values.dtype.kind == "f"


@dataclass(frozen=True, slots=True)
class Samples:
    """origins: where each sample's line starts in the text, if that is known.
    refused: (such a start or None, why) for each line that gave an error.
    """

    columns: list[Column]
    origins: NDArray[np.int64] | None = None
    refused: list[tuple[int | None, str]] = field(default_factory=list)

    def __len__(self) -> int:
        return self.columns[0].lengths.size if self.columns else 0


class Converter(ABC):
    """A program that makes samples of a dataset's files. Several threads may call it at once.

    name: for messages.
    whole: it takes all the files at once, through `stream`; otherwise runs of lines, through `convert`.
    batches: each `Samples` of its stream is a batch, which is never shuffled or cut.
    """

    name: str
    whole = batches = False
    split_bytes = SPLIT_BYTES

    def __init__(self) -> None:
        self._busy = Busy()

    @abstractmethod
    def convert(self, text: Text, seed: Seed, outputs: Sequence[str] | None, most_bad: int) -> Samples:
        """`outputs` are the names that its outputs will be given, if they are known yet."""

    def stream(self, files: Sequence[DataFile], seed: Seed) -> Generator[Samples]:
        raise NotImplementedError

    def begin(self) -> None:
        """A pass begins."""
        self._busy.begin()

    def interrupt(self) -> None:
        """End the calls that wait for a child with an error, and any more until `begin`."""
        self._busy.interrupt()

    def close(self) -> None:
        self.interrupt()


def bind(samples: Samples, layout: Layout) -> tuple[Batch, dict[int, str]]:
    """The samples that fit the layout, and by number what is wrong with each other one."""
    schema, rows = layout.schema, len(samples)
    columns = samples.columns or [Column("", np.empty(0, np.int64), np.empty(0, np.int64))] * len(layout.outputs)
    by_name, faults = dict(zip(layout.outputs, columns, strict=True)), _Faults()
    bags = [_ids(by_name[name], name, layout.rules.get(name, IdRule()), layout, faults) for name in schema.sparse]
    dense, labels = np.empty((rows, schema.dense_width), np.float32), np.empty((rows, len(schema.labels)), np.float32)
    for name, span in schema.dense_columns.items():
        _fill(dense[:, span], by_name[name], name, faults)
    for number, name in enumerate(schema.labels):
        _fill(found := labels[:, number : number + 1], by_name[name], name, faults)
        for row in np.flatnonzero((found != 0) & (found != 1) & layout.binary).tolist():
            fix = f"If it is not the label, set {layout.at('label')}."
            faults.setdefault(row, f"the label, output {quote(name)}, is {found[row, 0]:g} and not 0 or 1.\n{fix}")
    good = np.delete(np.arange(rows), list(faults))
    order = (good[:, None] + rows * np.arange(len(bags))).ravel()
    ids = Ragged.concat(bags).take(order) if bags else Ragged(np.empty(0, np.int64), np.zeros(1, np.int64))
    return Batch(schema, ids, dense[good], labels[good]), dict(sorted(faults.items()))


class _Faults(dict[int, str]):
    def of_values(self, column: Column, wrong: NDArray[np.bool_], name: str, problem: str) -> None:
        places = np.flatnonzero(wrong)
        rows = np.searchsorted(column.lengths.cumsum(), places, side="right")
        for row, value in zip(rows.tolist(), column.values[places].tolist(), strict=True):
            self.setdefault(row, f"output {quote(name)} holds {value}, {problem}")

    def of_lengths(self, column: Column, wanted: int, name: str) -> None:
        for row in np.flatnonzero(column.lengths != wanted).tolist():
            found = count(int(column.lengths[row]), "value")
            self.setdefault(row, f"output {quote(name)} has {found}, but takes {wanted}.\nGive each sample as many.")


def _ids(column: Column, name: str, rule: IdRule, layout: Layout, faults: _Faults) -> Ragged:
    values = column.values
    if column.real:
        written_whole, exact = column.integers or (np.zeros(values.size, bool), 0)
        wrong = ~((np.abs(values) < _EXACT[values.itemsize]) & (values == values.round()) | written_whole)
        fix = f'If it holds quantities, declare it with a width, as "NAME:3", in {layout.at("outputs")}.'
        faults.of_values(column, wrong, name, f"which is not an id written as an integer.\n{fix}")
        values = np.where(written_whole, exact, np.where(wrong | written_whole, 0, values).astype(np.int64))
    if rule.length:
        faults.of_lengths(column, rule.length, name)
    if rule.size and layout.hash_ids:
        values = (values.view(np.uint64) % np.uint64(rule.size)).view(np.int64)
    elif rule.size:
        problem = f"outside its vocabulary, 0 to {rule.size - 1}.\nEnlarge that, or set hash_ids: true on the dataset."
        faults.of_values(column, (values < 0) | (values >= rule.size), name, problem)
    return Ragged(values, np.concatenate([np.zeros(1, np.int64), column.lengths.cumsum()]))


def _fill(out: NDArray[np.float32], column: Column, name: str, faults: _Faults) -> None:
    width, fits = out.shape[1], column.lengths == out.shape[1]
    faults.of_lengths(column, width, name)
    with np.errstate(over="ignore"):
        values = column.values.astype(np.float32)
    faults.of_values(column, ~np.isfinite(values), name, "which is not a finite float32 number.\nCorrect it.")
    out[~fits], out[fits] = 0, values[np.repeat(fits, column.lengths)].reshape(-1, width)
