"""What a pass is to do, and how far it has come."""

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from slotrec.core import DataError, Pass
from slotrec.core.wording import count, printable
from slotrec.data import Order, Position, Source, Tally
from slotrec.data.lots import Lot
from slotrec.data.reading import UNSTEADY
from slotrec.training.compute import Compute
from slotrec.training.network import Network
from slotrec.training.scores import Scores
from slotrec.training.stopping import StopRequest
from slotrec.training.task import Task

log = logging.getLogger("slotrec")


def no_time() -> dict[str, float]:
    return dict.fromkeys(("read", "tables", "dense"), 0.0)


@dataclass
class PassState:
    """With the weights, this is all that resuming a pass takes, under any engine.

    lots: those that have not ended, by number. tally: of those that have. given_up: lots that failed for good.
    curve: the rows and their summed loss, at points that lie further apart as the pass goes on.
    """

    scores: Scores
    batches: int = 0
    lots: dict[int, Lot] = field(default_factory=lambda: {0: Lot()})
    seconds: float = 0.0
    time: dict[str, float] = field(default_factory=no_time)
    tally: Tally = field(default_factory=Tally)
    repeated_rows: int = 0
    given_up: int = 0
    curve: list[tuple[int, float]] = field(default_factory=list)
    _digests: dict[int, int] = field(default_factory=dict)

    @property
    def undivided(self) -> bool:
        return len(self.lots) == 1 and all(lot.whole for lot in self.lots.values())

    def end(self, lot: Lot, tally: Tally) -> None:
        """The parts of a lot have each read all of it, and must have read the same."""
        del self.lots[lot.number]
        self.tally += Tally() if lot.part else tally
        if lot.parts > 1 and self._digests.setdefault(lot.first, tally.digest) != tally.digest:
            raise DataError(f"the workers share one reading of the data, but {UNSTEADY}")

    def mark(self) -> None:
        if self.scores.rows > (self.curve[-1][0] * 1.04 if self.curve else 0):
            self.curve.append((self.scores.rows, self.scores.loss_sum))

    def to_json(self) -> dict[str, Any]:
        position = self.lots[0].position if self.undivided else Position()
        stored = {"batches": self.batches, "position": position.to_json(), "seconds": self.seconds, "time": self.time}
        stored["curve"] = self.curve
        if not self.undivided:
            counts = {"tally": asdict(self.tally), "repeated_rows": self.repeated_rows, "given_up": self.given_up}
            stored["queue"] = {"lots": [lot.to_json() for lot in self.lots.values()], **counts}
        return stored

    @classmethod
    def from_json(cls, stored: dict[str, Any], scores: Scores) -> Self:
        whole = Lot(batches=stored["batches"], position=Position.from_json(stored["position"]))
        state = cls(scores, stored["batches"], {0: whole}, stored["seconds"], stored["time"])
        state.curve = stored.get("curve", [])
        if queue := stored.get("queue"):
            state.lots, state.tally = {q["number"]: Lot.from_json(q) for q in queue["lots"]}, Tally(**queue["tally"])
            state.repeated_rows, state.given_up = queue["repeated_rows"], queue["given_up"]
        return state


@dataclass(frozen=True, kw_only=True)
class PassPlan:
    """name: that of the epoch, if it is not its number. checkpoint: the one that is scored.

    after_step: called at points where the weights and the pass's state agree; it may save them, or raise.
    stop_if_asked: the same, where no step has been taken since the last call.
    """

    task: Task
    source: Source
    network: Network
    compute: Compute
    order: Order
    epoch: int
    stop: StopRequest
    after_step: Callable[[], None]
    stop_if_asked: Callable[[], None]
    training: bool = False
    summed_loss: bool = False
    rate_scale: float = 1.0
    checkpoint: str | None = None
    name: str | None = None

    @property
    def title(self) -> str:
        return f"{self.task.title(self.source.name)} {f'period {self.name}' if self.name else f'epoch {self.epoch}'}"

    @property
    def dump_path(self) -> Path | None:
        if not (self.training or self.checkpoint or self.name):
            return None
        path = self.task.dump_path(self.name or str(self.epoch), self.checkpoint)
        return path.with_name(f"{path.name}_before") if path and self.name and not self.training else path

    def conclude(self, state: PassState, remark: str = "", cluster: dict[str, float] | None = None) -> Pass:
        """Tell where the time went, and what was left out."""
        title, spent = printable(self.title), (f"{part} {seconds:.2f} s" for part, seconds in state.time.items())
        log.info("%s: %s%s.", title, ", ".join(spent), remark)
        if (dropped := state.tally.used - state.scores.rows) > 0 and not state.given_up:
            log.info("%s: drop_last left out %s.", title, count(dropped, "row"))
        return Pass(
            runner=self.task.runner.name,
            phase=self.task.phase.name,
            dataset=self.source.name,
            epoch=self.epoch,
            training=self.training,
            rows=state.scores.rows,
            skipped_rows=state.tally.skipped,
            seconds=state.seconds,
            metrics=state.scores.result(),
            time=dict(state.time),
            checkpoint=self.checkpoint,
            repeated_rows=state.repeated_rows,
            cluster=cluster,
        )
