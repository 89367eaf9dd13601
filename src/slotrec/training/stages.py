"""The five stages that each runner goes through. PaddleRec's hooks replace or extend them."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, cast

import torch

from slotrec.config import Job, RunnerConfig
from slotrec.core.errors import ProcessLostError, TrainingError
from slotrec.core.messages import plural, quote
from slotrec.kernels.jit import load_kernels
from slotrec.training.daily.trainer import IncrementalTrainer
from slotrec.training.engine import Engine
from slotrec.training.finetune.weights import warm_start
from slotrec.training.in_memory import EstimatorTrainer
from slotrec.training.resume import resume
from slotrec.training.setup.task import Task
from slotrec.training.step.compute import ComputeConfig
from slotrec.training.stopping import StopRequest
from slotrec.training.trainer import Callback, Trainer

log = logging.getLogger("slotrec")


@dataclass
class RunnerStages:
    """One runner's run, with a method for each stage. The dicts are keyed by phase; `resources` closes at the end."""

    job: Job
    tasks: Sequence[Task]
    callbacks: Sequence[Callback]
    engine: Engine
    stop: StopRequest
    resources: ExitStack = field(default_factory=ExitStack)
    computes: dict[str, ComputeConfig] = field(default_factory=dict)
    trainers: dict[str, Trainer] = field(default_factory=dict)

    def run(self) -> None:
        """Run the first four stages in order, as a runner without hooks does."""
        self.instance()
        self.network()
        self.startup()
        self.runner()

    def instance(self) -> None:
        """Lock the checkpoint folders, load the kernels and start the engine."""
        for task in self.tasks:
            self.resources.enter_context(task.checkpoint_manager.locked())
        for callback in self.callbacks:
            self.resources.callback(callback.on_runner_end)
        load_kernels(only_cached=True)
        self.computes = self.engine.start(self.tasks)

    def network(self) -> None:
        """Build each phase's trainer, with its model, embedding tables and optimisers."""
        for task in self.tasks:
            kind: type[Trainer] = IncrementalTrainer if task.runner.trains and task.runner.periods else Trainer
            if task.runner.trains and task.model_spec.definition.is_estimator:
                kind = EstimatorTrainer
            phase = task.phase.name
            self.trainers[phase] = kind(self.job, task, self.engine, self.computes[phase], self.stop, self.callbacks)

    def startup(self) -> None:
        """Resume each phase that trains, or load the weights that it starts from."""
        for task in (task for task in self.tasks if task.runner.trains):
            trainer = self.trainers[task.phase.name]
            if task.resumes:
                resume(trainer)
            else:
                warm_start(trainer.train_state, cast(Any, task.input_checkpoints()), task.tuning)
                task.checkpoint_manager.start_new_run()
            for tracker in trainer.train_state.active_trackers:
                tracker.adopt()
        # Until here a signal ends the process at once, as there is nothing to save.
        self.resources.enter_context(self.stop.handling_signals(self._close_sources))

    def runner(self) -> None:
        """Train each phase, or score its checkpoints."""
        for trainer in self.trainers.values():
            if trainer.task.runner.trains:
                if not (trainer.task.resumes and trainer.finished):
                    self._announce(trainer)
                trainer.fit()
            else:
                trainer.evaluate()

    def terminal(self) -> None:
        """Free the weights. This stage runs after an error too."""
        self.trainers.clear()

    def _announce(self, trainer: Trainer) -> None:
        definition, compute = trainer.task.model_spec.definition, trainer.compute
        where = plural(compute.threads, "thread") if definition.is_estimator else self.engine.describe(compute)
        log.info("%s %s on %s.", "Refitting" if trainer.task.is_refit else "Training", quote(definition.name), where)

    def _close_sources(self) -> None:
        for task in self.tasks:
            for source in filter(None, (task.source, task.validation)):
                source.close()


@contextmanager
def _explaining_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not (isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)):
            raise
        place = "the GPU" if isinstance(error, torch.OutOfMemoryError) else "this machine"
        advice = "Lower batch_size, the layers' sizes or the length of sequences."
        raise TrainingError(f"{place} is out of memory.\n{advice}") from None


def run_tasks(
    job: Job, planned: Sequence[Sequence[Task]], callbacks: Sequence[Callback], drive: Callable[[RunnerStages], None],
    engine_for: Callable[[RunnerConfig], Engine] = lambda runner: Engine(),
) -> None:  # fmt: skip
    """Have `drive` take each runner through its stages, and start over when the engine recovers from a lost process."""
    stop = StopRequest()
    for tasks in planned:
        stop.check()
        engine = engine_for(tasks[0].runner)
        while True:
            stages = RunnerStages(job, tasks, callbacks, engine, stop)
            try:
                with stages.resources, _explaining_lack_of_memory():
                    stages.resources.callback(stages.terminal)
                    drive(stages)
                break
            except ProcessLostError as error:
                stop.check()
                tasks = engine.recover(tasks, error)
