"""A runner's five stages. Each is a small class, and `Stages` says which classes to use."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from slotrec.checkpoint import Checkpoint
from slotrec.config import Job, Runner
from slotrec.core import CheckpointError, Interrupted, Pass
from slotrec.core.errors import LostError
from slotrec.core.kernels import load_kernels
from slotrec.core.wording import listing, quote
from slotrec.data import Order
from slotrec.training.blueprint import Blueprint
from slotrec.training.compute import Compute
from slotrec.training.engine import Engine
from slotrec.training.fit import Fit
from slotrec.training.network import Network
from slotrec.training.passes import PassPlan, PassState
from slotrec.training.periods import PeriodFit
from slotrec.training.scores import Scores
from slotrec.training.stopping import StopRequest
from slotrec.training.task import Task
from slotrec.training.weights import Foreign, Tuning, take_weights

log = logging.getLogger("slotrec")


@dataclass
class Context:
    """What the stages of one runner share. The maps are by phase; `resources` closes when the runner ends."""

    job: Job
    tasks: Sequence[Task]
    on_pass: Callable[[Pass], None]
    resources: ExitStack
    engine: Engine = field(default_factory=Engine)
    stop: StopRequest = field(default_factory=StopRequest)
    computes: dict[str, Compute] = field(default_factory=dict)
    networks: dict[str, Network] = field(default_factory=dict)
    fits: dict[str, Fit] = field(default_factory=dict)
    passes: list[Pass] = field(default_factory=list)

    def report(self, result: Pass) -> None:
        self.passes.append(result)
        self.on_pass(result)

    def stop_readers(self) -> None:
        for source in (source for task in self.tasks for source in (task.source, task.validation) if source):
            source.close()

    def stop_if_asked(self) -> None:
        if self.stop.signal:
            raise Interrupted(f"stopped by {self.stop.signal}.")


class InstanceStage:
    """Claims the machine: threads, device, kernels, and the folders to save in."""

    def instance(self, context: Context) -> None:
        for task in context.tasks:
            context.resources.enter_context(task.shelf.held())
        load_kernels()
        context.computes.update(context.engine.start(context.tasks))


class NetworkStage:
    """Builds each phase's model, tables and optimisers."""

    def build_network(self, context: Context) -> None:
        for task in context.tasks:
            compute = context.computes[task.phase.name]
            context.networks[task.phase.name] = context.engine.network(context.job, task, compute)


class StartupStage:
    """Puts each phase that trains where it starts: afresh, on another run's weights, or where it left off."""

    def startup(self, context: Context) -> None:
        for task in context.tasks:
            if task.runner.trains:
                network, compute = context.networks[task.phase.name], context.computes[task.phase.name]
                kind = PeriodFit if task.runner.periods else Fit
                fit = context.fits[task.phase.name] = kind(context.job, task, network, compute, context.engine)
                if task.resumes:
                    self._resume(task, fit)
                else:
                    self._warm_start(task, network)
                    task.shelf.start_afresh()
                for ledger in network.bounded:
                    ledger.adopt()
        # From here on there is something to save.
        context.resources.enter_context(context.stop.listening(context.stop_readers))

    def _resume(self, task: Task, fit: Fit) -> None:
        if (latest := task.shelf.latest()) is None:
            raise CheckpointError(
                f"there is no complete checkpoint among {listing(task.shelf.contents())}.\n"
                "Restore one, or leave out --resume to start again."
            )
        fit.resume(latest)

    def _warm_start(self, task: Task, network: Network) -> None:
        found = task.checkpoints()
        if len(found) > 1:
            raise CheckpointError(
                f"training starts from one checkpoint. Set init_model_path to one of {listing(found)}."
            )
        if found and (isinstance(found[0], Foreign) or task.tuning != Tuning()):
            take_weights(network, found[0], task.tuning)
        elif found and isinstance(found[0], Checkpoint):
            states = "and optimiser state " if network.load(found[0]) else ""
            log.info("Starting from the weights %sof %s.", states, found[0])


class RunnerStage:
    """Trains each phase, or scores each checkpoint."""

    def run(self, context: Context) -> None:
        for task in context.tasks:
            compute = context.computes[task.phase.name]
            if task.runner.trains:
                log.info("Training %s on %s.", quote(task.blueprint.choice.name), context.engine.describe(compute))
                context.fits[task.phase.name].run(context.stop, context.report)
            else:
                self.score(context, task)

    def score(self, context: Context, task: Task) -> None:
        network, compute = context.networks[task.phase.name], context.computes[task.phase.name]
        for checkpoint in task.checkpoints():
            if isinstance(checkpoint, Foreign):
                take_weights(network, checkpoint, Tuning())
            elif Blueprint.from_checkpoint(checkpoint, task.blueprint.choice) == task.blueprint:
                network.load(checkpoint)
            else:
                raise CheckpointError(
                    f"{checkpoint} was trained with other slots or options than the checkpoints beside it.\n"
                    "Set init_model_path to one checkpoint."
                )
            plan = PassPlan(
                task=task, source=task.source, network=network, compute=compute, epoch=checkpoint.epoch,
                order=Order(seed=context.job.config.seed), checkpoint=str(checkpoint.path), stop=context.stop,
                after_step=context.stop_if_asked, stop_if_asked=context.stop_if_asked,
            )  # fmt: skip
            context.report(context.engine.run_pass(plan, PassState(Scores(network.model, task.source.layout.scoring))))


class TerminalStage:
    """Lets go of the weights. It runs after an error too."""

    def terminal(self, context: Context) -> None:
        context.fits.clear()
        context.networks.clear()


@dataclass(frozen=True)
class Stages:
    instance: type[InstanceStage] = InstanceStage
    network: type[NetworkStage] = NetworkStage
    startup: type[StartupStage] = StartupStage
    runner: type[RunnerStage] = RunnerStage
    terminal: type[TerminalStage] = TerminalStage

    def drive(self, context: Context) -> None:
        """The first four, in order."""
        self.instance().instance(context)
        self.network().build_network(context)
        self.startup().startup(context)
        self.runner().run(context)


def run_tasks(
    job: Job, planned: Sequence[Sequence[Task]], stages: Stages, report: Callable[[Pass], None],
    drive: Callable[[Context, Stages], None] = lambda context, stages: stages.drive(context),
    engine_of: Callable[[Runner], Engine] = lambda runner: Engine(),
) -> None:  # fmt: skip
    for number, tasks in enumerate(planned, 1):
        engine, stop = engine_of(tasks[0].runner), StopRequest()
        while True:
            context = Context(job, tasks, report, ExitStack(), engine, stop)
            try:
                with context.resources:
                    context.resources.callback(stages.terminal().terminal, context)
                    drive(context, stages)
                break
            except LostError as error:
                context.stop_if_asked()
                tasks = engine.recover(tasks, error)
        if number < len(planned):
            context.stop_if_asked()
