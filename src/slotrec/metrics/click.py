"""Metrics of one prediction task: `ClickMetrics` for a binary label, and `RealMetrics` for regression."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slotrec.core import Batch, Schema
from slotrec.kernels.jit import F64, F64x2, kernel
from slotrec.metrics.auc import AUC
from slotrec.metrics.base import Arrays, Floats, Results, SumMetric, ratio

Floats32 = NDArray[np.float32]

_BUCKETS, _MAX_SPAN, _ERROR_BOUND = 4096, 0.01, 0.05  # the constants of Paddle's bucket error


class TaskMetrics(SumMetric):
    """The base of metrics that compare one output with one label, weighting rows by their weights.

    `label` is a name or an index, by default 0. An output with a column for each label is read at that label's column.
    """

    def __init__(self, output: str, label: str | int | None, prefix: str, sums: int) -> None:
        super().__init__(sums)
        self.output, self.label, self.prefix = output, label, prefix

    def select_scores(self, outputs: Arrays, rows: int, label: int) -> Floats32:
        scores = outputs[self.output].reshape(rows, -1)
        return scores[:, label] if scores.shape[1] > 1 else scores[:, 0]

    def label_index(self, labels: Sequence[str]) -> int:
        return labels.index(self.label) if isinstance(self.label, str) else self.label or 0

    def update(self, outputs: Arrays, batch: Batch) -> None:
        column = self.label_index(batch.schema.labels)
        scores, rows = self.select_scores(outputs, len(batch), column), batch.known_rows(column)
        self.add(scores[rows], batch.labels[rows, column], None if batch.weights is None else batch.weights[rows])

    @abstractmethod
    def add(self, scores: Floats32, labels: Floats32, weights: Floats32 | None) -> None: ...

    @abstractmethod
    def predictions(self, scores: Floats32) -> Floats32:
        """Convert the model's raw scores to the predictions that a user is given."""

    def scores(self, predictions: Floats32) -> Floats32:
        """Invert `predictions`."""
        raise NotImplementedError


class ClickMetrics(TaskMetrics):
    """AUC, log loss and the predicted and actual click rates, from logits. `more` adds any of `OPTIONAL_NAMES`."""

    DEFAULT_NAMES = ("auc", "logloss", "predicted_ctr", "actual_ctr")
    OPTIONAL_NAMES = (
        "pr_auc", "normalized_entropy", "mae", "rmse", "copc", "bucket_error", "accuracy", "precision", "recall", "f1",
    )  # fmt: skip

    def __init__(
        self, output: str = "logit", label: str | int | None = None, prefix: str = "", more: Sequence[str] = ()
    ) -> None:
        super().__init__(output, label, prefix, sums=4)  # rows, loss, probability, clicks
        self.more = [name for name in more if name in self.OPTIONAL_NAMES]
        self.auc = AUC()
        self._errors = np.zeros(4)  # absolute error, squared error, predicted positives, true positives
        self._buckets = np.zeros((2, _BUCKETS))  # rows and clicks, by predicted probability

    def add(self, scores: Floats32, labels: Floats32, weights: Floats32 | None) -> None:
        self.auc.add(scores, labels, weights)
        counts, probabilities = np.ones(len(labels)) if weights is None else weights, np.empty(len(labels))
        _add_log_losses(np.array([scores, labels, counts], float), probabilities, self._sums)
        if self.more:
            errors, positive = probabilities - labels, scores >= 0
            self._errors += _totals([np.abs(errors), np.square(errors), positive, positive * labels], weights)
            buckets = np.minimum(probabilities * _BUCKETS, _BUCKETS - 1).astype(np.intp)
            self._buckets += [np.bincount(buckets, each, _BUCKETS) for each in (counts, counts * labels)]

    def predictions(self, scores: Floats32) -> Floats32:
        return np.exp(-np.logaddexp(0, -scores.astype(np.float64))).astype(np.float32)

    def scores(self, predictions: Floats32) -> Floats32:
        chances = predictions.astype(np.float64).clip(1e-38, 1 - 2e-8)
        return (np.log(chances) - np.log1p(-chances)).astype(np.float32)

    def result(self) -> Results:
        rows, loss, expected, clicks = self._sums
        values = {"auc": self.auc.value(), "logloss": ratio(loss, rows)}
        values |= {"predicted_ctr": ratio(expected, rows), "actual_ctr": ratio(clicks, rows)}
        if self.more:
            absolute, squared, predicted_positives, true_positives = self._errors
            entropy = -sum(part * np.log(part / rows) for part in (clicks, rows - clicks) if 0 < part < rows)
            values |= {
                "pr_auc": _average_precision(*self.auc.counts()),
                "normalized_entropy": ratio(loss, entropy),
                "mae": ratio(absolute, rows),
                "rmse": ratio(np.sqrt(squared), np.sqrt(rows)),
                "copc": ratio(clicks, expected),
                "bucket_error": _bucket_error(*self._buckets),
                "accuracy": ratio(rows - predicted_positives - clicks + 2 * true_positives, rows),
                "precision": ratio(true_positives, predicted_positives),
                "recall": ratio(true_positives, clicks),
                "f1": ratio(2 * true_positives, predicted_positives + clicks),
            }
        return {self.prefix + name: values[name] for name in (*self.DEFAULT_NAMES, *self.more)}

    def state(self) -> Arrays:
        more = {"errors": self._errors.copy(), "buckets": self._buckets.copy()} if self.more else {}
        return {**self.auc.state(), **super().state(), **more}

    def merge(self, state: Arrays) -> None:
        super().merge(state)
        self.auc.merge(state)
        self._errors += state.get("errors", 0)
        self._buckets += state.get("buckets", 0)


class RealMetrics(TaskMetrics):
    """RMSE and MAE of a regression, whose prediction is `mean` plus `std` times the output."""

    def __init__(
        self, output: str = "logit", label: str | int | None = None, prefix: str = "",
        mean: float = 0.0, std: float = 1.0,
    ) -> None:  # fmt: skip
        super().__init__(output, label, prefix, sums=3)  # rows, absolute error, squared error
        self.mean, self.std = mean, std

    def add(self, scores: Floats32, labels: Floats32, weights: Floats32 | None) -> None:
        errors = self.predictions(scores).astype(np.float64) - labels
        self._sums += _totals([np.ones(len(labels)), np.abs(errors), np.square(errors)], weights)

    def predictions(self, scores: Floats32) -> Floats32:
        return (self.mean + self.std * scores.astype(np.float64)).astype(np.float32)

    def scores(self, predictions: Floats32) -> Floats32:
        return ((predictions.astype(np.float64) - self.mean) / self.std).astype(np.float32)

    def result(self) -> Results:
        rows, absolute, squared = self._sums
        rmse = ratio(np.sqrt(squared), np.sqrt(rows))
        return {self.prefix + "rmse": rmse, self.prefix + "mae": ratio(absolute, rows)}


def label_metrics(schema: Schema) -> list[TaskMetrics]:
    """Return the usual metrics of an output `logit` that has a column for each label."""
    scales = {label: scale for label, *scale in schema.real}
    tasks = [
        ("logit", task, f"{label.lower()}_" * (len(schema.labels) > 1)) for task, label in enumerate(schema.labels)
    ]
    return [
        RealMetrics(*task, *scales[label]) if label in scales else ClickMetrics(*task)
        for task, label in zip(tasks, schema.labels, strict=True)
    ]


@kernel
def _add_log_losses(columns: F64x2, probabilities: F64, sums: F64) -> None:
    """Given the logits, labels and weights, write the probabilities, and add to the four sums of `ClickMetrics`."""
    rows = loss = expected = clicks = 0.0
    for row in range(probabilities.size):
        logit, label, weight = columns[0, row], columns[1, row], columns[2, row]
        odds = math.exp(-abs(logit))  # of the less likely class
        probabilities[row] = (1 if logit >= 0 else odds) / (1 + odds)
        rows += weight
        loss += (max(logit, 0.0) + math.log1p(odds) - label * logit) * weight
        expected += probabilities[row] * weight
        clicks += label * weight
    sums[0], sums[1], sums[2], sums[3] = sums[0] + rows, sums[1] + loss, sums[2] + expected, sums[3] + clicks


def _totals(terms: Sequence[NDArray[Any]], weights: Floats32 | None) -> list[float]:
    return [(term if weights is None else term * weights.astype(np.float64)).sum(dtype=np.float64) for term in terms]


def _average_precision(positives: Floats, negatives: Floats) -> float | None:
    found, ranked = np.cumsum(positives[::-1]), np.cumsum((positives + negatives)[::-1])
    return ratio((positives[::-1] * found / np.where(ranked > 0, ranked, 1)).sum(), positives.sum())


def _bucket_error(rows: Floats, clicks: Floats) -> float | None:
    """Compute Paddle's bucket error: the mean relative error of the predicted click rate over pools of buckets.

    Neighbouring buckets are pooled until their click rate is known to 5%. A pool that grows too wide is dropped.
    """
    start, pool, errors, counted = -1.0, np.zeros(3), 0.0, 0.0
    for bucket, (shown, clicked) in enumerate(zip(rows.tolist(), clicks.tolist(), strict=True)):
        if (rate := bucket / _BUCKETS) - start > _MAX_SPAN:
            start, pool = rate, np.zeros(3)
        pool += shown, clicked, rate * shown
        size, actual, expected = pool
        if expected and (1 - expected / size) / expected < _ERROR_BOUND**2:
            errors += abs(actual / expected - 1) * size
            counted += size
            start = -1.0  # the next bucket starts a new pool
    return ratio(errors, counted)
