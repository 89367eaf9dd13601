from dataclasses import dataclass

from torch import Tensor, nn

from slotrec.core import Schema
from slotrec.models.history import HistoryOptions, Stepwise
from slotrec.models.options import Few, Share, Size, Strength
from slotrec.models.sequences import Block, Positions, SelfAttention, where_present


class SASRec(Stepwise):
    """Causal self-attention over a history predicts each next item (arXiv:1808.09781)."""

    @dataclass(frozen=True, kw_only=True)
    class Config(HistoryOptions):
        init_std: Strength = 0.02
        dropout_rate: Share = 0.2
        maxlen: Size = 50
        num_blocks: Few = 2
        n_head: Few = 1

    def __init__(self, config: Config, schema: Schema) -> None:
        super().__init__(config, schema)
        dim, head, rate = self.dim, max(self.dim // config.n_head, 1), config.dropout_rate
        self.positions, self.norm = Positions(config.maxlen, dim, config.init_std), nn.LayerNorm(dim)
        self.blocks = nn.ModuleList(
            Block(SelfAttention(dim, config.n_head, head, head, rate, causal=True), dim, "relu", rate, norm_first=True)
            for _ in range(config.num_blocks)
        )

    def steps(self, vectors: Tensor, mask: Tensor) -> Tensor:
        x = where_present(self.dropout, mask, vectors * self.dim**0.5 + self.positions(mask))
        for block in self.blocks:
            x = block(x, mask)
        return self.norm(x)
