"""Drawing negatives from a vocabulary. All of it deals in places there, not in ids."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

Negatives = Literal["all", "uniform", "popularity", "in_batch"]
Places = NDArray[np.int64]

_REDRAWS = 4


class Sampler:
    """`chances` are each item's at one draw. For `in_batch` they are those of being a row's target."""

    def __init__(self, counts: NDArray[np.int64], kind: Negatives, power: float) -> None:
        weights = counts.astype(np.float64) ** {"popularity": power, "in_batch": 1.0}.get(kind, 0.0)
        self.kind, self.chances = kind, weights / weights.sum()
        self._ends = np.cumsum(self.chances)

    def shared(self, targets: Places, draws: int, generator: np.random.Generator) -> tuple[Places, NDArray[np.float32]]:
        """Distinct negatives for a whole batch, and the log of the number of items that each stands for."""
        if self.kind == "all":
            return np.arange(self.chances.size), np.zeros(self.chances.size, np.float32)
        drawn = targets if self.kind == "in_batch" else self._draw(targets, draws, generator)
        places = np.unique(drawn)
        return places, -np.log(-np.expm1(drawn.size * np.log1p(-self.chances[places]))).astype(np.float32)

    def each(self, own: Places, targets: Places, draws: int, generator: np.random.Generator) -> Places:
        """[rows, draws]. One that is the row's `own` item is drawn again a few times; the loss passes over the rest."""
        picks = self._draw(targets, own.size * draws, generator).reshape(own.size, draws)
        for _ in range(_REDRAWS):
            if (again := picks == own[:, None]).any():
                picks[again] = self._draw(targets, int(again.sum()), generator)
        return picks

    def _draw(self, targets: Places, size: int, generator: np.random.Generator) -> Places:
        if self.kind == "in_batch" and targets.size:
            return targets[generator.integers(targets.size, size=size)]
        if self.kind in ("all", "uniform"):
            return generator.integers(self.chances.size, size=size)
        return np.minimum(self._ends.searchsorted(generator.random(size)), self.chances.size - 1)
