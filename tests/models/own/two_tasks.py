"""Two labels, each with its own head and metrics."""

from torch import nn

from slotrec.metrics import ClickMetrics
from slotrec.models import MLP, Model, TableSpec

TASKS = ("click", "buy")


class TwoTasks(Model):
    def __init__(self, config, schema):
        super().__init__(config, schema)
        self.tables = {"all": TableSpec(dim=4)}
        self.heads = MLP(4 * len(schema.sparse), [16], out=len(TASKS))

    def forward(self, inputs):
        return dict(zip(TASKS, self.heads(inputs.fields("all").flatten(1)).T, strict=True))

    def loss(self, outputs, inputs):
        return sum(nn.functional.binary_cross_entropy_with_logits(outputs[task], inputs.label(task)) for task in TASKS)

    def metrics(self):
        return [ClickMetrics(task, task, prefix=f"{task}_") for task in TASKS]
