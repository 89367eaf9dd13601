"""A full softmax over a closed vocabulary, from the last item of a history."""

from dataclasses import dataclass

import torch
from torch import nn

from slotrec.metrics import Mean
from slotrec.models import Model, TableSpec


class NextItem(Model):
    @dataclass(frozen=True, kw_only=True)
    class Config:
        items: int = 10

    labels = "none"
    row_wise = True

    def __init__(self, config, schema):
        super().__init__(config, schema)
        self.tables = {
            "seen": TableSpec(dim=8, slots=(), sequences=("history",)),
            "items": TableSpec(dim=8, slots=("next",), size=config.items, whole=True),
        }

    def forward(self, inputs):
        vectors, mask = inputs.sequence("seen", "history")
        last = vectors[torch.arange(len(inputs)), mask.sum(1) - 1]
        scores = last @ inputs.whole("items").T
        return {"scores": scores, "accuracy": (scores.argmax(1) == inputs.ids("next")[:, 0]).float()}

    def loss(self, outputs, inputs):
        return nn.functional.cross_entropy(outputs["scores"], inputs.ids("next")[:, 0])

    def metrics(self):
        return [Mean("accuracy")]
