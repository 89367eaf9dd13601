"""Where a runner's weights live and its passes run. This engine is the calling process; a cluster is another."""

from collections.abc import Sequence
from typing import Any

from slotrec.config import Job
from slotrec.core import Batch, ConfigError, DataError, Pass
from slotrec.core.errors import LostError
from slotrec.core.wording import count
from slotrec.metrics.base import Arrays
from slotrec.training.compute import Compute
from slotrec.training.dump import dump_line, dumping
from slotrec.training.loop import Place, step_through, stepper_for
from slotrec.training.network import Network, settings_of
from slotrec.training.passes import PassPlan, PassState
from slotrec.training.progress import metered
from slotrec.training.task import Task


class Engine:
    workers = 1

    @property
    def layout(self) -> dict[str, Any] | None:
        """How the work is spread, which with `Compute` decides a result's last bits."""
        return None

    def start(self, tasks: Sequence[Task]) -> dict[str, Compute]:
        """What each phase computes with."""
        return {task.phase.name: Compute.choose(task.runner, task.phase) for task in tasks}

    def describe(self, compute: Compute) -> str:
        return f"{compute.device}, {count(compute.threads, 'thread')}, {compute.precision}"

    def network(self, job: Job, task: Task, compute: Compute) -> Network:
        rules, limits = settings_of(job, task.runner)
        return Network(task.blueprint, rules, job.config.seed, compute.device, limits)

    def recover(self, tasks: Sequence[Task], error: LostError) -> Sequence[Task]:
        """The tasks with which a runner that has lost a process starts again."""
        raise error

    def run_pass(self, plan: PassPlan, state: PassState) -> Pass:
        """Go on from `state` to the end of the data."""
        stepper = stepper_for(plan.compute)(
            plan.network, plan.compute, plan.training, plan.summed_loss, judged=plan.source.layout.scoring.judged
        )
        undivided, reading = state.undivided, list[float]()

        def stepped(place: Place, batch: Batch, loss: float, outputs: Arrays) -> None:
            state.scores.update(loss, outputs, batch)
            state.mark()
            if dump:
                dump(dump_line(loss, outputs, batch))
            meter.advance(state.batches, len(batch), loss, state.scores.rows, place.expected_rows)
            state.batches, state.lots[place.lot.number] = state.batches + 1, place.lot

        def ended(place: Place) -> None:
            state.end(place.lot, place.tally)
            reading.append(place.seconds)

        def after_step(seconds: float) -> None:
            state.seconds += seconds
            plan.after_step()

        try:
            with (
                metered(plan.title, plan.task.runner.print_interval, (plan.training, plan.epoch)) as meter,
                dumping(plan.dump_path, state.batches) as dump,
            ):
                step_through(
                    list(state.lots.values()), plan.source, stepper, plan.order, state.time,
                    rate_scale=plan.rate_scale, stepped=stepped, ended=ended, after_step=after_step,
                )  # fmt: skip
                if not undivided:
                    plan.source.conclude(state.tally, plan.order)
        except (ConfigError, DataError):
            plan.stop_if_asked()  # a signal ends a reader that the loop waits for, and that is no fault of the data
            raise
        ahead = f"; reading ahead took {sum(reading):.2f} s of processor time"
        return plan.conclude(state, ahead if plan.compute.threads > 1 else "")
