"""A pass cut into lots, the pieces of work that a cluster hands out."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from slotrec.core.wording import count
from slotrec.data.order import Order, Position
from slotrec.data.records import ChunkRun
from slotrec.data.source import Source
from slotrec.data.splits import SPLIT_BYTES, Split

_LEAST_SPLITS, _ROWS_A_SPLIT, _LOTS_A_WORKER = 8, 4096, 4
_SPLITS_NAMED = 4


@dataclass(frozen=True, slots=True)
class Lot:
    """The splits from place `first` to before `stop` in a pass's order; of their batches, each `parts`th from `part`.

    `batches`, of all parts, have been cut up to `position`. The default is a whole pass.
    """

    number: int = 0
    first: int = 0
    stop: int | None = None
    part: int = 0
    parts: int = 1
    batches: int = 0
    position: Position = field(default_factory=Position)

    @property
    def whole(self) -> bool:
        return self.stop is None and self.parts == 1

    @property
    def turns(self) -> slice | None:
        return None if self.whole else slice(self.first, self.stop)

    def among(self, workers: int, splits: int) -> list[Self]:
        """Each reads all of it, and takes its own batches."""
        return [replace(self, number=part, stop=splits, part=part, parts=workers) for part in range(workers)]

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "position" or self.batches}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(**{**stored, "position": Position.from_json(stored["position"])} if "position" in stored else stored)

    def describe(self, source: Source, order: Order) -> str:
        batches = f"batches {self.part}, {self.part + self.parts} and so on of " if self.parts > 1 else ""
        places = []
        for number in sorted(source.split_order(order)[self.first : self.stop].tolist()):
            if isinstance(split := source.splits[number], ChunkRun):
                places.append(f"{split.file} chunks {split.chunks[0].number} to {split.chunks[-1].number}")
            elif isinstance(split, Split):
                whole = (split.start, split.stop) == (0, split.file.size)
                places.append(str(split.file) if whole else f"{split.file} bytes {split.start:,} to {split.stop:,}")
            else:
                places.append(str(split))
        rest = len(places) - _SPLITS_NAMED
        return batches + ", ".join(places[:_SPLITS_NAMED]) + (f" and {count(rest, 'more split')}" if rest > 0 else "")


def cut_lots(source: Source, order: Order, workers: int) -> list[Lot]:
    """Equally many a worker, each about a shuffle window. Data that is small or cannot be cut goes by batches."""
    splits = len(source.splits)
    if source.whole or splits < workers or sum(file.size for file in source.files) <= workers * SPLIT_BYTES:
        return Lot().among(workers, splits)
    most = 1 if source.packed else max(_LEAST_SPLITS, order.shuffle_buffer // _ROWS_A_SPLIT)
    lots = min(workers * max(-(-splits // (most * workers)), _LOTS_A_WORKER), splits)
    return [Lot(number, splits * number // lots, splits * (number + 1) // lots) for number in range(lots)]
