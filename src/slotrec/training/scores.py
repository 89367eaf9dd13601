"""The metrics of one pass."""

import numpy as np

from slotrec.core import Batch, ConfigError
from slotrec.core.wording import listing, quote
from slotrec.metrics.base import Arrays
from slotrec.models import Model


class Scores:
    """The model's own metrics, and its mean loss over all rows unless that is their log loss."""

    def __init__(self, model: Model) -> None:
        self._metrics = model.metrics()
        self._own_loss = type(model).loss is not Model.loss
        self.rows, self.loss_sum = 0, 0.0

    def update(self, loss: float, outputs: Arrays, batch: Batch) -> None:
        self.rows += len(batch)
        self.loss_sum += loss * len(batch)
        for metric in self._metrics:
            try:
                metric.update(outputs, batch)
            except KeyError as error:
                if (name := error.args[0]) not in vars(metric).values() or name in outputs:
                    raise
                raise ConfigError(
                    f"the metric {type(metric).__name__} reads the output {quote(name)}, and the model returns "
                    f"{listing(outputs)}.\nReturn it from forward(), or give the model metrics() for what it returns."
                ) from None

    def result(self) -> dict[str, float | None]:
        values = {name: value for metric in self._metrics for name, value in metric.result().items()}
        if self._own_loss or "logloss" not in values:
            values.setdefault("loss", self.loss_sum / self.rows if self.rows else None)
        return values

    def state(self) -> Arrays:
        states = {
            f"{i}/{name}": array for i, metric in enumerate(self._metrics) for name, array in metric.state().items()
        }
        return {"rows": np.array([self.rows]), "loss": np.array([self.loss_sum]), **states}

    def merge(self, state: Arrays) -> None:
        self.rows += int(state["rows"][0])
        self.loss_sum += float(state["loss"][0])
        for i, metric in enumerate(self._metrics):
            metric.merge({name.partition("/")[2]: array for name, array in state.items() if name.startswith(f"{i}/")})
