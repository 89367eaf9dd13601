from dataclasses import dataclass

from torch import Tensor

from slotrec.core import Schema
from slotrec.models.base import Model
from slotrec.models.fields import DeepOptions, FieldOptions, Fields, Size
from slotrec.models.inputs import Inputs


class DNN(Model):
    """An MLP on the fields' embeddings and the dense values."""

    @dataclass(frozen=True, kw_only=True)
    class Config(FieldOptions, DeepOptions):
        sparse_feature_dim: Size = 10

    row_wise = True

    def __init__(self, config: Config, schema: Schema) -> None:
        super().__init__(config, schema)
        self.fields = Fields(config, schema)
        self.tables = {"embedding": self.fields.table(config.sparse_feature_dim)}
        self.deep = config.mlp(self.fields.flat_width(config.sparse_feature_dim))

    def forward(self, inputs: Inputs) -> Tensor:
        return self.deep(self.fields.flat(inputs.fields("embedding"), inputs)).squeeze(1)
