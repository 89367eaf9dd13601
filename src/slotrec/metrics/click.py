"""The metrics of a click model."""

import numpy as np

from slotrec.core import Batch
from slotrec.metrics.auc import AUC
from slotrec.metrics.base import Arrays, Metric


class ClickMetrics(Metric):
    """AUC, log loss and click rates of the logits `output` against one label (default: the first)."""

    def __init__(self, output: str = "logit", label: str | None = None, prefix: str = "") -> None:
        self.output, self.label, self.prefix = output, label, prefix
        self._auc = AUC()
        self._sums = np.zeros(4)  # rows, loss, probability, clicks

    def update(self, outputs: Arrays, batch: Batch) -> None:
        labels = batch.labels[:, 0 if self.label is None else batch.schema.labels.index(self.label)]
        logits = outputs[self.output].reshape(len(labels))
        self._auc.add(logits, labels)
        wide = logits.astype(np.float64)
        softplus = np.maximum(wide, 0) + np.log1p(np.exp(-np.abs(wide)))
        self._sums += len(labels), (softplus - labels * wide).sum(), np.exp(wide - softplus).sum(), labels.sum()

    def result(self) -> dict[str, float | None]:
        rows, *sums = self._sums
        means = [float(total / rows) if rows else None for total in sums]
        names = ("auc", "logloss", "predicted_ctr", "actual_ctr")
        return {self.prefix + name: value for name, value in zip(names, [self._auc.value(), *means], strict=True)}

    def state(self) -> Arrays:
        return {**self._auc.state(), "sums": self._sums.copy()}

    def merge(self, state: Arrays) -> None:
        self._auc.merge(state)
        self._sums += state["sums"]
