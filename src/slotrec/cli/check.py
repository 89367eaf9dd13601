"""`slotrec check`: all that `run` checks, then a look at every row."""

import numpy as np

from slotrec.api.models import model_chooser
from slotrec.config import Job
from slotrec.core import Batch
from slotrec.core.wording import count, printable
from slotrec.data import Source
from slotrec.training import plan_job
from slotrec.training.compute import usable_cores

_ROWS_SHOWN = 3


def check_job(job: Job) -> None:
    tasks = [task for tasks in plan_job(job, model_chooser(job)) for task in tasks]
    seen: list[Source] = []
    for source in (source for task in tasks for source in (task.source, task.validation) if source):
        if not any((source.name, source.layout) == (other.name, other.layout) for other in seen):
            seen.append(source)
            print("\n".join(map(printable, _survey(source))), end="\n\n", flush=True)
    for task in tasks:
        runner, verb = task.runner, "trains" if task.runner.trains else "evaluates"
        print(printable(f"runner {runner.name} {verb} {task.blueprint.choice.name} on dataset {task.source.name}"))
    print("The config and its data can be read.")


def _survey(source: Source) -> list[str]:
    schema, reading = source.layout.schema, source.read(threads=usable_cores())
    first: list[str] = []
    ids, labels = np.zeros(len(schema.sparse)), np.zeros(len(schema.labels))
    low, high = np.full(schema.dense_width, np.inf), np.full(schema.dense_width, -np.inf)
    for batch, _ in reading:
        first += [_show_row(batch, row) for row in range(min(_ROWS_SHOWN - len(first), len(batch)))]
        ids += batch.ids.lengths.reshape(len(batch), len(ids)).sum(0)
        labels += batch.labels.sum(0, dtype=np.float64)
        low, high = np.minimum(low, batch.dense.min(0)), np.maximum(high, batch.dense.max(0))
    tally = reading.tally
    slots = [
        (name, "label", f"mean {total / tally.rows:.4g}") for name, total in zip(schema.labels, labels, strict=True)
    ]
    slots += [(name, "sparse", f"{n / tally.rows:.3g} ids a row") for name, n in zip(schema.sparse, ids, strict=True)]
    slots += [(name, "dense", f"{low[at].min():g} to {high[at].max():g}") for name, at in schema.dense_columns.items()]
    width = max(len("slot"), *(len(name) for name, _, _ in slots))
    skipped = f", {count(tally.skipped, 'bad row')} skipped" if tally.skipped else ""
    return [
        f"dataset {source.name}: {count(tally.rows, 'row')} in {count(len(source.files), 'file')}{skipped}",
        *first,
        f"  {'slot':<{width}}  kind    coverage",
        *(
            f"  {name:<{width}}  {kind:<6}  {_share(tally.rows - tally.padded.get(name, 0), tally.rows):>8}  {detail}"
            for name, kind, detail in slots
        ),
    ]


def _share(part: int, whole: int) -> str:
    """Rounds to 0% or 100% only if it is."""
    return f"{min(max(part / whole, 0.001), 0.999) if 0 < part < whole else part / whole:.1%}"


def _show_row(batch: Batch, row: int) -> str:
    schema = batch.schema
    shown = {name: [f"{value:g}"] for name, value in zip(schema.labels, batch.labels[row], strict=True)}
    for number, name in enumerate(schema.sparse):
        bag = batch.ids.take(np.array([row * len(schema.sparse) + number]))
        weights = np.ones(bag.values.size) if bag.weights is None else bag.weights
        pairs = zip(bag.values.view(np.uint64), weights, strict=True)
        shown[name] = [f"{value}" if weight == 1 else f"{value}:{weight:g}" for value, weight in pairs]
    shown |= {name: [f"{value:g}" for value in batch.dense[row, at]] for name, at in schema.dense_columns.items()}
    cells = (f"{name}={','.join(values[:40])}{',...' if len(values) > 40 else ''}" for name, values in shown.items())
    return "  " + " ".join(cells)
