"""A click model from the public sequence layers: self-attention over a history, then the item attends to it."""

import torch

from slotrec.models import MLP, ActivationUnit, Model, SelfAttention, TableSpec, Unpooled, packed_apply


class HistoryModel(Model):
    row_wise = True

    def __init__(self, config, schema):
        super().__init__(config, schema)
        sequences = "history", Unpooled("item", 1)
        self.tables = {"item": TableSpec(dim=8, slots=(), sequences=sequences, share_ids=True, init_std=0.5)}
        self.encoder = SelfAttention(8, heads=2, key=4, value=4, dropout=0.1, causal=False)
        self.attention, self.head = ActivationUnit(8, 16), MLP(16, [16])

    def forward(self, inputs):
        (history, mask), (item, _) = inputs.sequence("item", "history"), inputs.sequence("item", "item")
        history = packed_apply(lambda x, mask: x + self.encoder(x, mask), history, mask)
        interest = self.attention(history, mask, item)
        return self.head(torch.cat([interest * item, item], dim=2).squeeze(1)).squeeze(1)
