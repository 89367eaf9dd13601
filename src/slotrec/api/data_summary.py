"""Text summaries of a dataset, for `slotrec check` and `reader_debug_mode`."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import islice

import numpy as np

from slotrec.core import Batch
from slotrec.core.cpu_count import usable_cores
from slotrec.core.ids import unsigned_id
from slotrec.core.messages import plural
from slotrec.data import FileSource
from slotrec.data.formats.samples import Samples, column_names
from slotrec.data.id_names import find_id_names

_ROWS_SHOWN, _VALUES_SHOWN, _ROWS_SEARCHED = 3, 40, 2000


def summarize_rows(source: FileSource) -> list[str]:
    """Read all rows. Return lines with the counts, the first rows, and each slot's coverage and values."""
    schema, batches = source.layout.schema, 0
    first: list[str] = []
    ids, labels = np.zeros(len(schema.sparse)), np.zeros(len(schema.labels))
    low, high = np.full(schema.dense_width, np.inf), np.full(schema.dense_width, -np.inf)
    with closing(source.batches(threads=usable_cores())) as iterator:
        for batch in iterator:
            first += _show_rows(batch, _ROWS_SHOWN - len(first), source)
            ids += batch.ids.lengths.reshape(len(batch), len(ids)).sum(0)
            labels += batch.labels.sum(0, dtype=np.float64)
            low, high = np.minimum(low, batch.dense.min(0)), np.maximum(high, batch.dense.max(0))
            batches += 1
    stats, rows = iterator.stats, iterator.stats.used_rows
    slots = [(name, "label", f"mean {n / rows:.4g}") for name, n in zip(schema.labels, labels, strict=True)]
    slots += [
        (name, "sparse", f"{n / rows:.3g} id{'s' * int(n != rows)} a row")
        for name, n in zip(schema.sparse, ids, strict=True)
    ]
    slots += [(name, "dense", f"{low[at].min():g} to {high[at].max():g}") for name, at in schema.dense_columns.items()]
    width = max(len("slot"), *(len(name) for name, _, _ in slots))
    headline = _headline(source.name, rows, len(source.files), stats.skipped, batches * source.keeps_batches)
    lines = [headline, *first, f"  {'slot':<{width}}  kind    coverage"]
    for name, kind, detail in slots:
        coverage = _share(stats.rows - stats.padded.get(name, 0), stats.rows)
        lines.append(f"  {name:<{width}}  {kind:<6}  {coverage:>8}  {detail}")
    if source.layout.table and schema.dense:
        lines.append("  Dense values are shown as the model gets them, after any logarithm and standardising.")
    return lines


def summarize_samples(name: str, files: int, stream: Iterable[Samples], batched: bool) -> list[str]:
    """Like `summarize_rows`, for the raw samples of a converter that no model reads."""
    first: list[str] = []
    rows = skipped = batches = 0
    outputs: dict[str, tuple[bool, int, int]] = {}
    for samples in stream:
        first += islice(_show_samples(samples), _ROWS_SHOWN - len(first))
        rows += len(samples)
        skipped += len(samples.errors)
        batches += bool(len(samples))
        for title, column in zip(column_names(samples.columns), samples.columns, strict=True):
            real, least, most = outputs.get(title, (False, 2**63, 0))
            outputs[title] = real or column.is_float, min(least, column.lengths.min()), max(most, column.lengths.max())
    width = max(len("output"), *map(len, outputs))
    headline = _headline(name, rows, files, skipped, batches * batched)
    lines = [headline, *first, f"  {'output':<{width}}  kind     values a row"]
    for title, (real, least, most) in outputs.items():
        lengths = f"{least} to {most}" if most > least else least
        lines.append(f"  {title:<{width}}  {'float' if real else 'integer':<7}  {lengths}")
    return lines


def first_rows(source: FileSource, number: int) -> list[str]:
    with closing(source.batches()) as batches:
        return list(islice((row for batch in batches for row in _show_rows(batch, number, source)), number))


def first_samples(stream: Iterable[Samples], number: int) -> list[str]:
    return list(islice((row for samples in stream for row in _show_samples(samples)), number))


def _headline(name: str, rows: int, files: int, skipped: int, batches: int) -> str:
    notes = f", {plural(skipped, 'bad row')} skipped" if skipped else ""
    notes += f", and {batches:,} of its reader's own batches" if batches else ""
    return f"dataset {name}: {plural(rows, 'row')} in {plural(files, 'file')}{notes}"


def _share(part: int, whole: int) -> str:
    """Format a percentage that is rounded to 0% or 100% only if it is exactly that."""
    share = part / whole
    return f"{min(max(share, 0.001), 0.999) if 0 < share < 1 else share:.1%}"


def _show_rows(batch: Batch, rows: int, source: FileSource) -> Iterator[str]:
    """Show a batch's first rows. An id that was hashed from text is shown as that text."""
    if not rows:
        return
    batch, schema = batch.take(np.arange(min(rows, len(batch)))), batch.schema
    hashed = [slot for slot in schema.sparse if (batch.slot(slot).values.view(np.uint64) >> 32).any()]
    names = find_id_names(source, {slot: batch.slot(slot).values for slot in hashed}, _ROWS_SEARCHED)
    for row in range(len(batch)):
        shown = {name: [f"{value:g}"] for name, value in zip(schema.labels, batch.labels[row], strict=True)}
        for number, name in enumerate(schema.sparse):
            bag = batch.ids.take(np.array([row * len(schema.sparse) + number]))
            texts = (
                names.get(name, {}).get(each, unsigned_id(each)) for each in bag.values[: _VALUES_SHOWN + 1].tolist()
            )
            pairs = zip(texts, bag.weights_or_ones, strict=False)
            shown[name] = [f"{value}" if weight == 1 else f"{value}:{weight:g}" for value, weight in pairs]
        for name, columns in schema.dense_columns.items():
            shown[name] = [f"{value:g}" for value in batch.dense[row, columns]]
        yield _line(shown)


def _show_samples(samples: Samples) -> Iterator[str]:
    for row in range(len(samples)):
        shown = {}
        for title, column in zip(column_names(samples.columns), samples.columns, strict=True):
            values = column.values[column.lengths[:row].sum() :][: min(column.lengths[row], _VALUES_SHOWN + 1)]
            shown[title] = [f"{value:g}" if column.is_float else str(value) for value in values]
        yield _line(shown)


def _line(shown: dict[str, list[str]]) -> str:
    cells = (f"{n}={','.join(v[:_VALUES_SHOWN])}{',...' * (len(v) > _VALUES_SHOWN)}" for n, v in shown.items())
    return "  " + " ".join(cells)
