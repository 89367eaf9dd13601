from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from slotrec.core import Schema
from slotrec.models.history import HistoryOptions, Stepwise
from slotrec.models.sequences import Recurrent


class GRU4Rec(Stepwise):
    """A GRU over a session's items predicts each next one (arXiv:1511.06939)."""

    @dataclass(frozen=True, kw_only=True)
    class Config(HistoryOptions):
        ALIASES: ClassVar = {"hid_size": "sparse_feature_dim"}

    def __init__(self, config: Config, schema: Schema) -> None:
        super().__init__(config, schema)
        self.recurrent = Recurrent(self.dim, self.dim)

    def steps(self, vectors: Tensor, mask: Tensor) -> Tensor:
        return self.dropout(self.recurrent(self.dropout(vectors), mask))
