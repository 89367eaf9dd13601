"""How well scores follow people's judgements."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotrec.core import Batch
from slotrec.metrics.base import Arrays, Metric


class Spearman(Metric):
    """The rank correlation of `logit` with a dense slot, over the rows whose output `known` is true. It keeps them."""

    in_training = False

    def __init__(self, slot: str) -> None:
        self._slot, self._parts = slot, [np.empty((0, 2), np.float32)]

    def update(self, outputs: Arrays, batch: Batch) -> None:
        if columns := batch.schema.dense_columns.get(self._slot):
            self._parts.append(np.column_stack([outputs["logit"], batch.dense[:, columns.start]])[outputs["known"]])

    def result(self) -> dict[str, float | None]:
        ours, theirs = map(_centred_ranks, self.state()["pairs"].T)
        spread = np.sqrt((ours @ ours) * (theirs @ theirs))
        return {"spearman": float(ours @ theirs / spread) if spread else None, "known_pairs": ours.size}

    def state(self) -> Arrays:
        return {"pairs": np.concatenate(self._parts)}

    def merge(self, state: Arrays) -> None:
        self._parts.append(state["pairs"])


def _centred_ranks(values: NDArray[Any]) -> NDArray[np.float64]:
    """Equal values share the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2 - values.size / 2)[places]
