from dataclasses import dataclass

from torch import Tensor

from slotrec.core import Schema
from slotrec.models.fields import DeepOptions
from slotrec.models.inputs import Inputs
from slotrec.models.rank.fm import FM


class DeepFM(FM):
    """FM and an MLP on the same factors (arXiv:1703.04247)."""

    @dataclass(frozen=True, kw_only=True)
    class Config(FM.Config, DeepOptions):
        pass

    def __init__(self, config: Config, schema: Schema) -> None:
        super().__init__(config, schema)
        self.deep = config.mlp(self.fields.flat_width(config.sparse_feature_dim))

    def forward(self, inputs: Inputs) -> Tensor:
        return super().forward(inputs) + self.deep(self.fields.flat(inputs.fields("factors"), inputs)).squeeze(1)
