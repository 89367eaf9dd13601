"""Area under the ROC curve, in bounded memory."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotrec.metrics.base import Arrays, Floats, Ints, ratio

MAX_BUCKETS = 1 << 19


class AUC:
    """Streaming ROC AUC, from the counts of positives and negatives at each distinct float32 score.

    The result is exact up to MAX_BUCKETS distinct scores. Beyond that, scores lose as few low
    mantissa bits as will fit. Buckets thus follow the scores, however narrow their range, and
    the state depends on neither the order of rows nor how they were spread over workers.
    """

    def __init__(self) -> None:
        self._dropped_bits = 0
        self._buckets = np.empty(0, np.int32)  # the distinct scores in ascending order, as `score_keys` has them
        self._negatives: NDArray[Any] = np.empty(0)  # in each bucket
        self._positives: NDArray[Any] = np.empty(0)
        self._pending: list[tuple[Ints, NDArray[Any] | None]] = []  # each batch's keys and weights
        self._pending_rows = 0

    def add(self, scores: NDArray[np.float32], labels: NDArray[Any], weights: NDArray[Any] | None = None) -> None:
        self._pending.append((score_keys(scores, labels), weights))
        self._pending_rows += len(scores)
        if self._pending_rows >= MAX_BUCKETS:
            self._flush()

    def value(self) -> float | None:
        """Return the AUC, with a tie counting half. None unless both classes were seen."""
        positives, negatives = self.counts()
        wins = (positives * (np.cumsum(negatives) - negatives / 2)).sum()
        return ratio(wins, positives.sum() * negatives.sum())

    def counts(self) -> tuple[Floats, Floats]:
        """Return the counts of positives and of negatives at each distinct score, in ascending order of score."""
        self._flush()
        return self._positives, self._negatives

    def scores(self) -> Floats:
        """Return the distinct scores that `counts` is for."""
        self._flush()
        return (self._buckets ^ ((self._buckets >> 31) & 0x7FFFFFFF)).view(np.float32).astype(np.float64)

    def state(self) -> Arrays:
        self._flush()
        keys = self._buckets.astype(np.int64)[:, None] << 1 | [0, 1]
        counts = np.column_stack([self._negatives, self._positives])
        kept = counts != 0
        kept[:, 0] |= ~kept[:, 1]  # rows of weight 0 still make a bucket
        return {"keys": keys[kept], "counts": counts[kept], "dropped_bits": np.array([self._dropped_bits])}

    def merge(self, state: Arrays) -> None:
        self._dropped_bits = max(self._dropped_bits, int(state["dropped_bits"][0]))
        self._add_counts(state["keys"], state["counts"])

    def _flush(self) -> None:
        keys = np.concatenate([np.empty(0, np.int64), *(keys for keys, _ in self._pending)])
        if any(weights is not None for _, weights in self._pending):
            row_weights = [np.ones(own.size) if weights is None else weights for own, weights in self._pending]
            self._add_counts(keys, np.concatenate(row_weights, dtype=np.float64))
        else:
            self._add_counts(np.sort(keys), 1.0)
        self._pending, self._pending_rows = [], 0

    def _add_counts(self, keys: Ints, counts: NDArray[Any] | float) -> None:
        if not keys.size:
            return
        scores = np.concatenate([self._buckets, (keys >> 1).astype(np.int32)])
        order = np.argsort(scores, kind="stable")  # the input is mostly sorted runs, which this sort merges
        scores = scores[order]
        differences = scores[1:] ^ scores[:-1]
        while np.count_nonzero(is_first := differences >> self._dropped_bits != 0) >= MAX_BUCKETS:
            self._dropped_bits += 1
        is_first = np.append(True, is_first)
        buckets, positives = np.cumsum(is_first) - 1, counts * (keys & 1)
        self._buckets = scores[is_first] >> self._dropped_bits << self._dropped_bits
        self._negatives = np.bincount(buckets, np.concatenate([self._negatives, counts - positives])[order])
        self._positives = np.bincount(buckets, np.concatenate([self._positives, positives])[order])


def score_keys(scores: NDArray[np.float32], labels: NDArray[Any]) -> Ints:
    """Encode each (score, label) as one integer that sorts by score and has the label in its lowest bit."""
    bits = (scores.astype(np.float32) + np.float32(0)).view(np.int32).astype(np.int64)  # adding 0 turns -0 into 0
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)) << 1 | (labels > 0.5)
