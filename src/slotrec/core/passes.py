"""The result of one pass over a dataset."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Pass:
    """seconds: from the first byte read to the last update, without start-up or saving.
    time: the part of those seconds spent waiting for "read", in "tables" and in "dense" layers.
    checkpoint: the one that an infer runner scored, whose epoch `epoch` then is.
    period: its name, for a runner that has periods; `epoch` is then its number.
    """

    runner: str
    phase: str
    dataset: str
    epoch: int
    training: bool
    rows: int
    skipped_rows: int
    seconds: float
    metrics: dict[str, float | None]
    time: dict[str, float]
    checkpoint: str | None = None
    period: str | None = None
