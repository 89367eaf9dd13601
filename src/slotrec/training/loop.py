"""The step loop, which serves training and scoring, in a single process and in each worker of a cluster."""

import json
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from slotrec.core import Batch
from slotrec.core.prefetch import closing_iter, ordered_map, prefetch
from slotrec.data import ReadOrder, ReadStats, Source
from slotrec.data.work_units import WorkUnit
from slotrec.metrics.base import Arrays
from slotrec.training.step.base import BaseStepper
from slotrec.training.step.compute import ComputeConfig
from slotrec.training.step.cpu import CpuStepper
from slotrec.training.step.gpu.stepper import GpuStepper
from slotrec.training.step.parameter_store import PreparedBatch

_PREFETCH_ROWS, _MIN_PREFETCH_BATCHES, _MAX_PREFETCH_BATCHES = 32_768, 4, 32
THREADS_PER_PLANNER = 4  # one thread deduplicates ids about as fast as this many take the steps of a small model


class StepResult(NamedTuple):
    """A batch that the model has run on. `unit` is its work unit, advanced past the batch."""

    unit: WorkUnit
    expected_rows: int | None
    batch: Batch
    loss: float
    outputs: Arrays
    started: float  # `perf_counter` when the loop began to wait for the batch

    def dump_line(self) -> bytes:
        """Return the loss, outputs and labels as a line of JSON, for `runner_result_dump_path`."""
        values = {"loss": self.loss, **{name: array.tolist() for name, array in self.outputs.items()}}
        if "logit" in self.outputs:
            sigmoid = np.exp(-np.logaddexp(0, -self.outputs["logit"].astype(np.float64)))
            values.setdefault("prediction", sigmoid.tolist())
        for name, column in zip(self.batch.schema.labels, self.batch.labels.T, strict=True):
            values[f"label:{name}" if name in values else name] = column.tolist()
        return json.dumps(values).encode() + b"\n"


class UnitEnd(NamedTuple):
    """Marks that the last step of a work unit has been taken. The figures cover all that was read for the unit."""

    unit: WorkUnit
    stats: ReadStats
    read_seconds: float


class _ReadBatch(NamedTuple):
    batch: Batch
    random_key: tuple[int, int, int]
    unit: WorkUnit  # advanced past the batch
    expected_rows: int | None


class _TakenStep(NamedTuple):
    loss: float
    outputs: Arrays
    seconds: float


def stepper_class(compute: ComputeConfig) -> type[BaseStepper]:
    return CpuStepper if compute.device == "cpu" else GpuStepper


def _planning_threads(stepper: BaseStepper, reading_threads: int) -> int:
    """Return how many threads prepare batches, or 0 if the one that cuts them does, as a model's `sample` needs."""
    threads = reading_threads // THREADS_PER_PLANNER
    return threads if threads > 1 and not stepper.samples else 0


def run_steps(
    units: Iterable[WorkUnit], source: Source, stepper: BaseStepper, order: ReadOrder, rate_scale: float,
    timings: dict[str, float],
) -> Generator[StepResult | UnitEnd]:  # fmt: skip
    """Run the model on each batch of the work units, and add the seconds spent to `timings`."""
    threads, store = stepper.compute.reading_threads, stepper.store
    depth = min(max(_PREFETCH_ROWS // source.batch_size, _MIN_PREFETCH_BATCHES), _MAX_PREFETCH_BATCHES)
    overlaps = stepper.concurrent_steps > 1  # then the thread that prepares a batch also scores it
    concurrent = min(stepper.concurrent_steps, threads)
    workers = concurrent if overlaps else _planning_threads(stepper, threads)

    def read_batches() -> Iterator[_ReadBatch | UnitEnd]:
        with closing_iter(units) as waiting:
            for unit in waiting:
                with closing(source.batches(order, threads, unit.split_range)) as batches:
                    if unit.position:
                        batches.set_state(unit.position)
                    for number, batch in enumerate(batches, unit.batches):
                        if number % unit.parts == unit.part:
                            advanced = replace(unit, batches=number + 1, position=batches.get_state())
                            random_key = order.seed, order.epoch, unit.first << 32 | number
                            yield _ReadBatch(batch, random_key, advanced, batches.expected_rows)
                yield UnitEnd(unit, batches.stats, batches.seconds)

    def take_step(prepared: PreparedBatch) -> _TakenStep:
        started = time.perf_counter()
        loss, outputs = stepper.step(prepared, rate_scale, single_thread=overlaps)
        return _TakenStep(loss, outputs, time.perf_counter() - started)

    def prepare(item: _ReadBatch | UnitEnd) -> tuple[PreparedBatch | None, Any]:
        if isinstance(item, UnitEnd):
            return None, item
        prepared = stepper.prepare(item.batch, item.random_key)
        return prepared, (item.unit, item.expected_rows, take_step(prepared) if overlaps else None)

    ahead = ordered_map(prepare, read_batches(), workers=workers, depth=4 * workers)
    if not overlaps and (threads > 1 or store.is_remote):
        ahead = prefetch(ahead, depth, refill=depth * 3 // 4)  # waking for each batch would delay a thread of each step
    with stepper.running(), closing(ahead), closing(source):
        started, tables_before = time.perf_counter(), store.seconds
        for prepared, details in stepper.look_ahead(ahead):
            if prepared is None:
                yield details
                continue
            unit, expected_rows, step = details
            step = step or take_step(prepared)
            elapsed = time.perf_counter() - started
            computing = min(step.seconds / concurrent, elapsed)
            in_tables = min((store.seconds - tables_before) / concurrent, computing)
            timings["read"] += elapsed - computing
            timings["tables"] += in_tables
            timings["dense"] += computing - in_tables
            yield StepResult(unit, expected_rows, prepared.batch, step.loss, step.outputs, started)
            started, tables_before = time.perf_counter(), store.seconds
