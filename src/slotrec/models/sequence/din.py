from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Literal

import torch
from torch import Tensor, nn

from slotrec.core import Schema
from slotrec.models.inputs import Inputs
from slotrec.models.layers import Activation, BatchNorm, Dropout
from slotrec.models.options import AnyCase, Size
from slotrec.models.sequence.behaviour import Behaviour, BehaviourOptions
from slotrec.models.sequences import ActivationUnit


class Dice(nn.Module):
    """p x + (1 - p) alpha x, where p is the sigmoid of x as the batch standardises it."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.norm, self.alpha = BatchNorm(size, eps=1e-8, affine=False), nn.Parameter(torch.zeros(size))

    def forward(self, x: Tensor) -> Tensor:
        return x * (self.alpha + (1 - self.alpha) * self.norm(x).sigmoid())


class DIN(Behaviour):
    """The row's item decides how much each item of the history counts (arXiv:1706.06978)."""

    @dataclass(frozen=True, kw_only=True)
    class Config(BehaviourOptions):
        act: Annotated[Literal["dice", Activation], AnyCase] = "dice"  # type: ignore[assignment]
        attention_size: Size = 36

    def __init__(self, config: Config, schema: Schema) -> None:
        super().__init__(config, schema)
        self.attention, sizes = (
            ActivationUnit(self.dim, config.attention_size),
            (3 * self.dim + self.context.width, *config.fc_sizes),
        )
        if config.act == "dice":
            hidden = ((nn.Linear(*pair), Dice(pair[1]), Dropout(config.dropout_rate)) for pair in pairwise(sizes))
            self.deep: nn.Module = nn.Sequential(*(part for layer in hidden for part in layer), nn.Linear(sizes[-1], 1))
        else:
            self.deep = config.mlp(sizes[0])

    def forward(self, inputs: Inputs) -> Tensor:
        item = self.item(inputs)
        interest = self.attention(*self.history(inputs), item[:, None]).squeeze(1)
        return self.deep(torch.cat([interest, item, interest * item, *self.context.parts(inputs)], dim=1)).squeeze(1)
