"""Two encoders that train on sampled negatives, and are scored by looking up every item."""

import torch
from torch import nn

from slotrec.metrics import Mean
from slotrec.models import Ragged, RetrievalModel, TableSpec

FIRST, END = 1000, 1020


class TwoTowers(RetrievalModel):
    labels = "none"

    def __init__(self, config, schema):
        super().__init__(config, schema)
        self.tables = {
            "users": TableSpec(dim=16, slots=("user",), init_std=0.1),
            "items": TableSpec(dim=16, slots=("item",), sequences=("negatives",), init_std=0.1),
        }
        self.tower = nn.Sequential(nn.Dropout(0.1), nn.Linear(16, 16))

    def sample(self, batch, generator, training):
        return batch.with_slot("negatives", Ragged.from_array(generator.integers(FIRST, END, (len(batch), 4))))

    def encode_query(self, inputs):
        return self.tower(inputs.pooled("users", "user"))

    def encode_item(self, inputs):
        return inputs.pooled("items", "item")

    def forward(self, inputs):
        outputs = super().forward(inputs)
        best = FIRST + (outputs["query"] @ inputs.lookup("items", torch.arange(FIRST, END)).T).argmax(1)
        return {**outputs, "recall": (best == inputs.ids("item")[:, 0]).float()}

    def loss(self, outputs, inputs):
        negatives = (inputs.sequence("items", "negatives").vectors * outputs["query"][:, None]).sum(2)
        return -torch.cat([outputs["logit"][:, None], negatives], 1).log_softmax(1)[:, 0].mean()

    def metrics(self):
        return [Mean("recall")]
