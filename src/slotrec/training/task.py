"""One phase of one runner, checked and ready to run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from slotrec.checkpoint import BEST, Checkpoint, Shelf, find_checkpoints, open_checkpoints
from slotrec.config import Phase, Runner
from slotrec.core import CheckpointError
from slotrec.core.remote import AnyPath
from slotrec.core.wording import listing, pass_title
from slotrec.data import Source
from slotrec.training.blueprint import Blueprint
from slotrec.training.weights import Foreign, Tuning


class Exports(Protocol):
    """Where a task's bundles go, each by its name."""

    def has(self, name: str, epoch: int) -> bool: ...

    def export(self, checkpoint: Checkpoint, name: str) -> None: ...


@dataclass(frozen=True)
class Task:
    """One phase of one runner.

    origin: the folder that it loads, the earlier task whose result it takes, or another program's weights.
    resumes: whether it goes on from its shelf.
    started: when its run began, in nanoseconds since 1970. No task of a run starts before the one ahead of it.
    """

    runner: Runner
    phase: Phase
    blueprint: Blueprint
    source: Source
    validation: Source | None
    shelf: Shelf
    origin: "AnyPath | Task | list[Foreign] | None"
    resumes: bool
    started: int
    tuning: Tuning
    exports: Exports | None = None

    def title(self, dataset: str) -> str:
        return pass_title(self.runner.name, self.phase.name, dataset)

    def dump_path(self, epoch: str, checkpoint: str | None) -> Path | None:
        """Each pass has a file of its own. A runner's only pass has the name as it is written."""
        if not (path := self.runner.runner_result_dump_path):
            return None
        if len(self.runner.phases) > 1:
            path += f"_{self.phase.name}"
        if checkpoint is None:
            return Path(f"{path}_epoch_{epoch}")
        return Path(f"{path}_epoch_{Path(checkpoint).name}" if len(self.checkpoints()) > 1 else path)

    def saves_epoch(self, epoch: int) -> bool:
        return (epoch + 1) % (self.runner.save_checkpoint_interval or 1) == 0 or epoch + 1 == self.runner.epochs

    def will_create(self, path: AnyPath) -> bool:
        """Whether `path` is the folder of this task's checkpoints, or one of them that it is set to save."""
        epochs, steps = (folder and folder.resolve() for folder in (self.shelf.epochs, self.shelf.steps))
        path = path.resolve()
        if path.parent == epochs and path.name.isdecimal():
            return bool(self.runner.periods) or (
                int(path.name) < self.runner.epochs and self.saves_epoch(int(path.name))
            )
        if path.parent == epochs and path.name == BEST:
            return self.validation is not None
        return path == epochs or (self.runner.save_step_interval is not None and steps in (path, path.parent))

    def checkpoints(self) -> Sequence[Checkpoint | Foreign]:
        """Those to start from or to score, once the earlier tasks have run."""
        if isinstance(self.origin, Task):
            assert self.origin.shelf.epochs is not None
            saved = find_checkpoints(self.origin.shelf.epochs)
            return [Checkpoint.open([path for path in saved if path.name.isdecimal() or path.name == BEST][-1])]
        found: Sequence[Checkpoint | Foreign] = (
            open_checkpoints(self.origin) if isinstance(self.origin, AnyPath) else self.origin or []
        )
        start, end = self.runner.start_epoch, math.inf if self.runner.end_epoch is None else self.runner.end_epoch
        chosen = [each for each in found if not each.path.name.isdecimal() or start <= int(each.path.name) < end]
        if found and not chosen:
            raise CheckpointError(f"none of {listing(found)} lies from start_epoch to before end_epoch. Correct those.")
        return chosen
