"""The one loop: steps through some lots of a pass, training or not, in one process or as one worker of many."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace

from slotrec.core import Batch
from slotrec.core.ahead import opened, prefetch
from slotrec.data import Order, Source, Tally
from slotrec.data.lots import Lot
from slotrec.metrics.base import Arrays
from slotrec.training.compute import Compute
from slotrec.training.device.step import DeviceStepper
from slotrec.training.exchange import Prepared
from slotrec.training.step import Stepper
from slotrec.training.stepping import Stepping

_ROWS_AHEAD, _BATCHES_AHEAD = 32_768, range(4, 33)


@dataclass(frozen=True, slots=True)
class Place:
    """`lot` is as it stands after a batch. `tally` and `seconds` cover all that its reading has parsed."""

    lot: Lot
    tally: Tally
    seconds: float
    expected_rows: int | None


def stepper_for(compute: Compute) -> type[Stepping]:
    return Stepper if compute.device == "cpu" else DeviceStepper


def step_through(
    lots: Iterable[Lot], source: Source, stepper: Stepping, order: Order, spent: dict[str, float], *,
    rate_scale: float, stepped: Callable[[Place, Batch, float, Arrays], None], ended: Callable[[Place], None],
    after_step: Callable[[float], None],
) -> None:  # fmt: skip
    """A lot has `ended` once its last step is taken, not when it has been read.

    `after_step` is given the step's seconds, and its own are not counted. `spent` is added to.
    """
    threads, exchange = stepper.compute.threads, stepper.exchange
    depth = min(max(_ROWS_AHEAD // source.batch_size, _BATCHES_AHEAD[0]), _BATCHES_AHEAD[-1])

    def prepared() -> Iterator[tuple[Prepared | None, Place]]:
        with opened(lots) as waiting:
            for lot in waiting:
                reading = source.read(order, lot.position, threads, lot.turns)
                with closing(iter(reading)) as batches:
                    for number, (batch, position) in enumerate(batches, lot.batches):
                        if number % lot.parts == lot.part:
                            after = replace(lot, batches=number + 1, position=position)
                            step = stepper.prepare(batch, (order.seed, order.epoch, lot.first << 32 | number))
                            yield step, Place(after, reading.tally, reading.seconds, reading.expected_rows)
                yield None, Place(lot, reading.tally, reading.seconds, None)

    with (
        stepper.running(),
        closing(prefetch(prepared(), depth if threads > 1 or exchange.waits else 0)) as items,
        closing(source),
    ):
        started = time.perf_counter()
        for step, place in stepper.feed(items):
            if step is None:
                ended(place)
                continue
            arrived, on_tables = time.perf_counter(), exchange.seconds
            loss, outputs = stepper.step(step, rate_scale)
            done, on_tables = time.perf_counter(), exchange.seconds - on_tables
            stepped(place, step.batch, loss, outputs)
            spent["read"] += arrived - started
            spent["tables"] += on_tables
            spent["dense"] += done - arrived - on_tables
            after_step(time.perf_counter() - started)
            started = time.perf_counter()
