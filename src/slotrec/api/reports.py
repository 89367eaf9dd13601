"""A run's report."""

from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from slotrec.api.judging import is_config, job_and_scorer, judged_rows
from slotrec.checkpoint import Checkpoint, open_checkpoints
from slotrec.core import CheckpointError, DataError
from slotrec.data import Source
from slotrec.report import gather, page_of

_FEW_VALUES, _MOST_SEGMENT_COLUMNS = 12, 3


def report_of(run: Path, data: str | None, most_rows: int, model: Path | None) -> str:
    job, scorer = job_and_scorer(str(run), model)
    with judged_rows(job(), scorer, data, is_config(str(run))) as source:
        facts = None
        if not source.layout.scoring.segments and (columns := _with_few_values(source)):
            with suppress(DataError):  # they have many after all
                facts = gather(scorer, _by(source, columns), most_rows)
        facts = facts or gather(scorer, source, most_rows)
    checkpoint = scorer.checkpoint
    return page_of(facts, scorer.signature.model, str(checkpoint.path), checkpoint.epoch, _history(checkpoint))


def _with_few_values(source: Source) -> list[str]:
    layout = source.layout
    with closing(iter(_by(source, []).read())) as batches:
        first = next(batches)[0]
    names = {slot: slot for slot in layout.schema.sparse if (first.slot(slot).lengths == 1).all()}
    if layout.table:
        recipe = layout.table.transform.recipe
        names = {name: recipe.columns[name] for name in recipe.of_type("categorical")}
    shares = {name: np.unique(first.slot(name).values, return_counts=True)[1] / len(first) for name in names}
    few = sorted(
        (name for name, own in shares.items() if 2 <= own.size <= _FEW_VALUES), key=lambda name: shares[name].max()
    )
    return [names[name] for name in few[:_MOST_SEGMENT_COLUMNS]]


def _by(source: Source, columns: list[str]) -> Source:
    layout = replace(source.layout, scoring=replace(source.layout.scoring, segments=tuple(columns)))
    return Source(
        source.name, source.files, layout, batch_size=source.batch_size, max_bad_rows=source.max_bad_rows,
        converter=source.converter, quiet=not columns,
    )  # fmt: skip


def _history(checkpoint: Checkpoint) -> list[dict[str, object]]:
    """The run may have gone on after its best epoch."""
    beside = [checkpoint]
    with suppress(CheckpointError):
        beside += open_checkpoints(checkpoint.path.parent)
    own = (each.manifest for each in beside if each.manifest.get("started") == checkpoint.manifest.get("started"))
    return max((manifest.get("history", []) for manifest in own), key=len)
