from dataclasses import dataclass

from slotrec.core import Schema
from slotrec.models.factorization import Factorization, LinearOptions


class LogisticRegression(Factorization):
    """A weight for each id and each dense value."""

    @dataclass(frozen=True, kw_only=True)
    class Config(LinearOptions):
        pass

    def __init__(self, config: Config, schema: Schema) -> None:
        super().__init__(config, schema, dim=0)
