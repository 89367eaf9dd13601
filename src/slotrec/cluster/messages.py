"""What a driver and its workers tell each other."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from slotrec.cluster.gradients import Floats
from slotrec.cluster.server import Terms
from slotrec.cluster.shipping import Parcel
from slotrec.cluster.wire import Address
from slotrec.config import Dataset, Job, Phase, Runner
from slotrec.core import Vocabulary
from slotrec.data import DataFile, Layout, Order, Tally
from slotrec.data.lots import Lot
from slotrec.data.samples import Converter
from slotrec.metrics.base import Arrays
from slotrec.training import ModelChoice
from slotrec.training.compute import Compute
from slotrec.training.passes import no_time


def worker_name(rank: int) -> str:
    return f"worker.{rank}"


@dataclass(frozen=True)
class Loaders:
    """How a worker gets at a job's own code. Both are functions of a module, since they are pickled."""

    models: Callable[[Job], Callable[[Phase], ModelChoice]]
    converters: Callable[[Job, Dataset], Converter | None]


@dataclass(frozen=True)
class Setup:
    """A runner's work, for each of its workers. `threads` is None for all of a node's cores."""

    job: Job
    runner: Runner
    token: str
    parcel: Parcel
    loaders: Loaders
    threads: int | None


@dataclass(frozen=True)
class About:
    """A worker that has started: its choice for each phase, and in a collective its server and meeting place."""

    computes: dict[str, Compute]
    server: Address | None
    group: Address | None


@dataclass(frozen=True)
class Data:
    name: str
    files: tuple[DataFile, ...]
    layout: Layout
    cache: bool
    converted: bool
    batch_size: int
    max_bad_rows: int


@dataclass(frozen=True, kw_only=True)
class Stretch:
    """A pass, from where it stands to its end or its next pause.

    lots: by the master's task numbers. state: the model's `state_dict`. dense: `DenseOptimizer.values`.
    """

    terms: Terms
    blueprint: dict[str, Any]
    vocabulary: Vocabulary | None
    data: Data
    order: Order
    lots: dict[int, Lot]
    compute: Compute
    rate_scale: float
    state: dict[str, NDArray[Any]]
    dense: Floats
    frozen: dict[str, NDArray[Any] | None]
    master: Address
    servers: Sequence[Address]
    title: str
    dumps: bool


@dataclass
class Result:
    """Of the steps that a worker took in lot `number`. `lot` is what is left, or None if it has ended.

    lines: of the dump, with each batch's place in the lot.
    """

    number: int
    lot: Lot | None
    batches: int = 0
    scores: Arrays = field(default_factory=dict)
    tally: Tally = field(default_factory=Tally)
    lines: list[tuple[int, bytes]] = field(default_factory=list)

    def sealed(self) -> bytes:
        """The master only passes it on. To open it, it would have to import torch."""
        return pickle.dumps(self, 5)


@dataclass
class Outcome:
    """Of one worker's stretch. `dense` comes from the first worker of a collective."""

    batches: int = 0
    rows: int = 0
    loss: float = 0.0
    time: dict[str, float] = field(default_factory=no_time)
    paused: bool = False
    buffers: dict[str, NDArray[Any]] = field(default_factory=dict)
    dense: Floats | None = None
    reduced_bytes: int = 0
