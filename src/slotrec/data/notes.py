"""The group and the segments of rows that have slots, not columns: the first id of a sparse slot."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotrec.core import Batch
from slotrec.core.batch import GROUP, SEGMENT
from slotrec.data.layout import Scoring


def with_notes(batch: Batch, scoring: Scoring) -> Batch:
    notes: dict[str, NDArray[Any]] = {GROUP: _first_ids(batch, scoring.group)} if scoring.group else {}
    for slot in scoring.segments:
        distinct, places = np.unique(_first_ids(batch, slot).view(np.uint64), return_inverse=True)
        notes[SEGMENT + slot] = distinct.astype(str).astype(object)[places]
    return replace(batch, notes=notes)


def _first_ids(batch: Batch, slot: str) -> NDArray[np.int64]:
    """0 for a row that has none."""
    bags = batch.slot(slot)
    return np.where(bags.lengths > 0, np.append(bags.values, 0)[bags.offsets[:-1]], 0)
