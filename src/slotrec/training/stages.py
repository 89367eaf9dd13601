"""A runner's five stages. Each is a small class, and `Stages` says which classes to use."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from slotrec.checkpoint import Checkpoint
from slotrec.config import Job
from slotrec.core import CheckpointError, Interrupted, Pass
from slotrec.core.kernels import load_kernels
from slotrec.core.wording import count, listing, quote
from slotrec.data import Order
from slotrec.training.blueprint import Blueprint
from slotrec.training.compute import Compute
from slotrec.training.fit import Fit
from slotrec.training.loop import PassState, run_pass
from slotrec.training.network import Network, limits_of, rules_of
from slotrec.training.periods import PeriodFit
from slotrec.training.scores import Scores
from slotrec.training.step import Stepper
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
            if source.converter:
                source.converter.interrupt()

    def stop_if_asked(self) -> None:
        if self.stop.signal:
            raise Interrupted(f"stopped by {self.stop.signal}.")


class InstanceStage:
    """Claims the machine: threads, device, kernels, and the folders to save in."""

    def instance(self, context: Context) -> None:
        for task in context.tasks:
            context.resources.enter_context(task.shelf.held())
            context.computes[task.phase.name] = Compute.choose(task.runner, task.phase)
        load_kernels()


class NetworkStage:
    """Builds each phase's model, tables and optimisers."""

    def build_network(self, context: Context) -> None:
        for task in context.tasks:
            rules, limits = (rules_of(context.job), limits_of(context.job)) if task.runner.trains else (None, None)
            device = context.computes[task.phase.name].device
            context.networks[task.phase.name] = Network(task.blueprint, rules, context.job.config.seed, device, limits)


class StartupStage:
    """Puts each phase that trains where it starts: afresh, on another run's weights, or where it left off."""

    def startup(self, context: Context) -> None:
        for task in context.tasks:
            if task.runner.trains:
                network, compute = context.networks[task.phase.name], context.computes[task.phase.name]
                kind = PeriodFit if task.runner.periods else Fit
                fit = context.fits[task.phase.name] = kind(context.job, task, network, compute)
                if task.resumes:
                    self._resume(task, fit)
                else:
                    self._warm_start(task, network)
                    task.shelf.start_afresh()
                for ledger in network.bounded:
                    ledger.adopt()
        context.resources.enter_context(
            context.stop.listening(context.stop_readers)
        )  # from here on there is something to save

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
                model, threads = task.blueprint.choice.name, count(compute.threads, "thread")
                log.info("Training %s on %s, %s, %s.", quote(model), compute.device, threads, compute.precision)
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
            result = run_pass(
                task, task.source, Stepper(network, compute, False), Order(seed=context.job.config.seed),
                PassState(Scores(network.model)), epoch=checkpoint.epoch, after_step=context.stop_if_asked,
                checkpoint=str(checkpoint.path),
            )  # fmt: skip
            context.report(result)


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
) -> None:  # fmt: skip
    for tasks in planned:
        with ExitStack() as resources:
            context = Context(job, tasks, report, resources)
            resources.callback(stages.terminal().terminal, context)
            drive(context, stages)
            if tasks is not planned[-1]:
                context.stop_if_asked()
