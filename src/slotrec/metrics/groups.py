"""Metrics that split the rows by their metadata: within each group (such as GAUC by user), and for each segment."""

import copy
import json
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from slotrec.core import Batch, DataError
from slotrec.core.batch import GROUP, SEGMENT
from slotrec.core.messages import quote
from slotrec.metrics.auc import score_keys
from slotrec.metrics.base import Arrays, Floats, Ints, Metric, Results, RowsMetric, collect_results, substate
from slotrec.metrics.click import ClickMetrics
from slotrec.metrics.ranking import ranking_metric

MAX_SEGMENTS = 200


class GroupMetrics(RowsMetric):
    """GAUC, and the ranking metrics among `names`, computed within each group of rows and then averaged.

    A group's rows may be anywhere in the pass, so this keeps 20 bytes for each row.
    """

    def __init__(self, task: ClickMetrics, names: Sequence[str] = ()) -> None:
        super().__init__(groups=np.empty(0, np.int64), keys=np.empty(0, np.int64), weights=np.empty(0, np.float32))
        self._task = ClickMetrics(task.output, task.label, task.prefix)
        self._names = [name for name in names if name not in (*task.DEFAULT_NAMES, *task.OPTIONAL_NAMES, "gauc")]

    def update(self, outputs: Arrays, batch: Batch) -> None:
        column = self._task.label_index(batch.schema.labels)
        keys = score_keys(self._task.select_scores(outputs, len(batch), column), batch.labels[:, column])
        rows = batch.known_rows(column)
        self.merge({"groups": batch.metadata[GROUP][rows], "keys": keys[rows], "weights": batch.weights_or_ones[rows]})

    def result(self) -> Results:
        groups, keys, weights = self.state().values()
        values = _pairwise_metrics(groups, keys, weights) if keys.size else {}
        values |= _ranking_means([name for name in self._names if name != "pos_neg_ratio"], groups, keys)
        return {self._task.prefix + name: values.get(name) for name in ("gauc", *self._names)}


def _ranking_means(names: Sequence[str], groups: Ints, keys: Ints) -> dict[str, float]:
    """Average each ranking metric over the groups that have a positive. A positive loses a tie with a negative."""
    if not names or not (keys & 1).any():
        return {}
    order = np.lexsort((-(keys ^ 1), groups))
    groups, positives = groups[order], np.flatnonzero(keys[order] & 1)
    ranks = positives - groups.searchsorted(groups[positives])
    queries = np.unique(groups[positives], return_inverse=True)[1]
    means = {}
    for name in names:
        kind, _, cutoff = name.partition("@")
        means[name] = float(ranking_metric(kind, int(cutoff or 0), queries, ranks, np.bincount(queries)).mean())
    return means


def _pairwise_metrics(groups: Ints, keys: Ints, weights: NDArray[np.float32]) -> dict[str, float]:
    """Compute `pos_neg_ratio`, and `gauc`: the row-weighted mean AUC of the groups that have both classes."""
    _, aucs, sizes, right, wrong = group_aucs(groups, keys, weights)
    if not aucs.size:
        return {}
    ratio = {"pos_neg_ratio": right / wrong} if wrong > 1e-9 * right else {}
    return {"gauc": float(np.average(aucs, weights=sizes))} | ratio


def group_aucs(groups: Ints, keys: Ints, weights: NDArray[np.floating]) -> tuple[Ints, Floats, Floats, float, float]:
    """Return the groups that have both classes, their AUCs and weights, and the pairs in right and in wrong order."""
    order = np.lexsort((keys, groups))
    groups, keys, wide = groups[order], keys[order], weights[order].astype(np.float64)
    ties = np.union1d(_run_starts(groups), _run_starts(keys >> 1))  # the start of each run of one group and score
    positives, negatives = (np.add.reduceat(wide * mask, ties) for mask in (keys & 1, 1 - (keys & 1)))
    starts = _run_starts(groups[ties])
    below = np.cumsum(negatives) - negatives
    below -= np.repeat(below[starts], np.diff(starts, append=ties.size))  # the group's negatives with lower scores
    wins = np.add.reduceat(positives * (below + negatives / 2), starts)
    clicks, others = np.add.reduceat(positives, starts), np.add.reduceat(negatives, starts)
    both, right = clicks * others > 0, float(positives @ below)
    wrong = float(clicks @ others - right - positives @ negatives)
    return groups[ties][starts][both], wins[both] / (clicks * others)[both], (clicks + others)[both], right, wrong


def _run_starts(values: Ints) -> Ints:
    """Return the index at which each run of equal values starts."""
    return np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]]))


class SegmentMetrics(Metric):
    """Runs a copy of `metrics`, which must be unused, for each value of a column. Results are NAME[COLUMN=VALUE]."""

    def __init__(self, column: str, metrics: Sequence[Metric]) -> None:
        self.column, self._templates = column, copy.deepcopy(metrics)
        self._segments: dict[str, tuple[Ints, Sequence[Metric]]] = {}

    def update(self, outputs: Arrays, batch: Batch) -> None:
        values, inverse = np.unique(batch.metadata[SEGMENT + self.column], return_inverse=True)
        for number, value in enumerate(values):
            rows = np.flatnonzero(inverse == number)
            row_count, metrics = self._segment(value)
            row_count += rows.size
            selected = {name: array[rows] if len(array) == len(batch) else array for name, array in outputs.items()}
            segment = batch.take(rows)
            for metric in metrics:
                metric.update(selected, segment)

    def results(self) -> Iterator[tuple[str, Results]]:
        for value, (rows, metrics) in sorted(self._segments.items(), key=lambda pair: pair[0]):
            yield value, {"rows": int(rows[0])} | collect_results(metrics)

    def result(self) -> Results:
        return {f"{name}[{self.column}={value}]": v for value, results in self.results() for name, v in results.items()}

    def state(self) -> Arrays:
        state = {"values": np.frombuffer(json.dumps(list(self._segments)).encode(), np.uint8)}
        for number, (rows, metrics) in enumerate(self._segments.values()):
            state[f"{number}/rows"] = rows.copy()  # type: ignore[assignment]
            for index, metric in enumerate(metrics):
                state |= {f"{number}/{index}/{name}": array for name, array in metric.state().items()}
        return state

    def merge(self, state: Arrays) -> None:
        for number, value in enumerate(json.loads(state["values"].tobytes())):
            rows, metrics = self._segment(value)
            rows += state[f"{number}/rows"]
            for index, metric in enumerate(metrics):
                metric.merge(substate(substate(state, number), index))

    def _segment(self, value: str) -> tuple[Ints, Sequence[Metric]]:
        if value not in self._segments:
            if len(self._segments) == MAX_SEGMENTS:
                problem = f"the segment column {quote(self.column)} has more values than the limit of {MAX_SEGMENTS}."
                raise DataError(f"{problem}\nName a coarser one in segments.")
            self._segments[value] = np.zeros(1, np.int64), copy.deepcopy(self._templates)
        return self._segments[value]
