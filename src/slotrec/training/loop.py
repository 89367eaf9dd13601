"""The one loop: a pass over a dataset, training or not."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

from slotrec.core import ConfigError, DataError, Pass
from slotrec.core.ahead import prefetch
from slotrec.core.wording import count, printable
from slotrec.data import Order, Position, Source
from slotrec.training.dump import dumping
from slotrec.training.progress import metered
from slotrec.training.scores import Scores
from slotrec.training.step import Prepared, Stepper
from slotrec.training.task import Task

log = logging.getLogger("slotrec")

_ROWS_AHEAD, _BATCHES_AHEAD = 32_768, range(4, 33)


@dataclass
class PassState:
    """How far a pass has come. With the weights, this is all that resuming it takes."""

    scores: Scores
    batches: int = 0
    position: Position = field(default_factory=Position)
    seconds: float = 0.0
    time: dict[str, float] = field(default_factory=lambda: dict.fromkeys(("read", "tables", "dense"), 0.0))


@contextmanager
def _unless_stopped(stop_if_asked: Callable[[], None]) -> Iterator[None]:
    """A signal ends a reader that the loop waits for, and that is no fault of the data."""
    try:
        yield
    except (ConfigError, DataError):
        stop_if_asked()
        raise


def run_pass(
    task: Task, source: Source, stepper: Stepper, order: Order, state: PassState, *,
    epoch: int, after_step: Callable[[], None], rate_scale: float = 1.0, checkpoint: str | None = None,
    name: str | None = None, stop_if_asked: Callable[[], None] | None = None,
) -> Pass:  # fmt: skip
    """Go on from `state` to the end of the data. The time spent in `after_step` is not counted.

    `name` is that of the epoch, if it is not its number. `stop_if_asked` defaults to `after_step`.
    """
    threads = stepper.compute.threads
    reading = source.read(order, state.position, threads)
    depth = min(max(_ROWS_AHEAD // source.batch_size, _BATCHES_AHEAD[0]), _BATCHES_AHEAD[-1])
    title = f"{task.title(source.name)} {f'period {name}' if name else f'epoch {epoch}'}"
    dump_path = task.dump_path(name or str(epoch), checkpoint) if stepper.training or checkpoint or name else None
    if dump_path and name and not stepper.training:
        dump_path = dump_path.with_name(f"{dump_path.name}_before")

    def prepared(first: int) -> Iterator[tuple[Prepared, Position]]:
        with closing(iter(reading)) as batches:
            for number, (batch, position) in enumerate(batches, first):
                yield stepper.prepare(batch, (order.seed, order.epoch, number)), position

    with (
        _unless_stopped(stop_if_asked or after_step),
        stepper.running(),
        metered(title, task.runner.print_interval, (stepper.training, epoch)) as meter,
        dumping(dump_path, state.batches) as dump,
        closing(prefetch(prepared(state.batches), depth if threads > 1 else 0)) as batches,
        closing(reading),
    ):
        started = time.perf_counter()
        for batch, position in batches:
            arrived, on_tables = time.perf_counter(), stepper.table_seconds
            loss, outputs = stepper.step(batch, rate_scale)
            stepped, on_tables = time.perf_counter(), stepper.table_seconds - on_tables
            state.scores.update(loss, outputs, batch.batch)
            dump(loss, outputs, batch.batch)
            meter.advance(state.batches, len(batch.batch), loss, state.scores.rows, reading.expected_rows)
            state.batches, state.position = state.batches + 1, position
            state.time["read"] += arrived - started
            state.time["tables"] += on_tables
            state.time["dense"] += stepped - arrived - on_tables
            state.seconds += time.perf_counter() - started
            after_step()
            started = time.perf_counter()

    spent = ", ".join(f"{part} {seconds:.2f} s" for part, seconds in state.time.items())
    ahead = f"; reading ahead took {reading.seconds:.2f} s of processor time" if threads > 1 else ""
    log.info("%s: %s%s.", printable(title), spent, ahead)
    if dropped := reading.tally.rows - state.scores.rows:
        log.info("%s: drop_last left out %s.", printable(title), count(dropped, "row"))
    return Pass(
        runner=task.runner.name,
        phase=task.phase.name,
        dataset=source.name,
        epoch=epoch,
        training=stepper.training,
        rows=state.scores.rows,
        skipped_rows=reading.tally.skipped,
        seconds=state.seconds,
        metrics=state.scores.result(),
        time=dict(state.time),
        checkpoint=checkpoint,
    )
