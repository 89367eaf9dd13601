"""The group and the segments of rows that have slots, not columns: the first id of a sparse slot."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotrec.core import Batch
from slotrec.core.batch import GROUP, SEGMENT
from slotrec.data.layout import Scoring


def with_notes(batch: Batch, scoring: Scoring) -> Batch:
    notes: dict[str, NDArray[Any]] = {GROUP: batch.slot(scoring.group).firsts()} if scoring.group else {}
    for slot in scoring.segments:
        distinct, places = np.unique(batch.slot(slot).firsts().view(np.uint64), return_inverse=True)
        notes[SEGMENT + slot] = distinct.astype(str).astype(object)[places]
    return replace(batch, notes=notes)
