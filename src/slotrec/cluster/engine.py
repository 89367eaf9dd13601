"""The engine of a runner that runs on a cluster, and the Ray that a job's runners share."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from slotrec.cluster.crew import Crew
from slotrec.cluster.fleet import Fleet
from slotrec.cluster.messages import Loaders
from slotrec.cluster.rays import joined_ray, own_ray
from slotrec.cluster.sharded import open_sharded
from slotrec.cluster.shipping import Parcel, code_files
from slotrec.cluster.supervision import Supervision
from slotrec.config import Job, Runner
from slotrec.core import Pass, TrainingError
from slotrec.core.errors import LostError
from slotrec.core.wording import count
from slotrec.training.compute import Compute
from slotrec.training.engine import Engine
from slotrec.training.network import Network, settings_of
from slotrec.training.passes import PassPlan, PassState
from slotrec.training.task import Task

log = logging.getLogger("slotrec")


class Cluster:
    """Ray is started or joined for the first runner that needs it, and left when one does not."""

    def __init__(self, job: Job, loaders: Loaders) -> None:
        self.job, self._loaders, self._fleet, self._resources = job, loaders, Fleet(), ExitStack()
        joins = any(runner.cluster == "joined" for runner in job.runners)
        self._parcel = Parcel.of(code_files(job) if joins else [])
        self._place: tuple[str | None, str | None] | None = None
        self._crew: Crew | None = None

    def engine_of(self, runner: Runner) -> Engine:
        if not runner.cluster:
            self.close()
        return ClusterEngine(self, runner) if runner.cluster else Engine()

    def hire(self, runner: Runner) -> Crew:
        local = runner.cluster == "local"
        if self._place != (place := (runner.cluster, None if local else runner.ray_address)):
            self.close()
            self._resources.enter_context(own_ray() if local else joined_ray(runner.ray_address))
            self._resources.callback(self.dismiss)
            self._place = place
        if self._crew:
            self._crew.close()
        self._crew = Crew(self._fleet, self.job, runner, Parcel.of([]) if local else self._parcel, self._loaders)
        return self._crew

    def dismiss(self) -> None:
        self._fleet.disband()
        if self._crew:
            self._crew.close()

    def close(self) -> None:
        self._place = None
        self._resources.close()


class ClusterEngine(Engine):
    """The driver keeps the model and its dense optimiser between passes, and no table."""

    def __init__(self, cluster: Cluster, runner: Runner) -> None:
        self._cluster, self._runner, self.workers = cluster, runner, runner.worker_num
        self._restarts = self._in_vain = 0
        self._saved: object = None
        self._crew: Crew

    @property
    def layout(self) -> dict[str, Any]:
        return {"strategy": self._runner.strategy, "workers": self.workers}

    def start(self, tasks: Sequence[Task]) -> dict[str, Compute]:
        self._crew = self._cluster.hire(self._runner)
        return self._crew.workers[0].about.computes

    def describe(self, compute: Compute) -> str:
        runner = self._runner
        servers = "" if runner.strategy == "collective" else f" and {count(runner.server_num, 'server')}"
        pslib = " with pslib's tables" if runner.fleet_mode == "pslib" else ""
        return f"{count(self.workers, 'worker')} ({super().describe(compute)}){servers}, {runner.strategy}{pslib}"

    def network(self, job: Job, task: Task, compute: Compute) -> Network:
        rules, limits = settings_of(job, task.runner)
        opener = partial(open_sharded, self._crew.servers, task.phase.name)
        return Network(task.blueprint, rules, job.config.seed, "cpu", limits, opener)

    def run_pass(self, plan: PassPlan, state: PassState) -> Pass:
        return Supervision(self._crew, plan, state).run(self._restarts)

    def recover(self, tasks: Sequence[Task], error: LostError) -> Sequence[Task]:
        """`max_restarts` counts those with no new checkpoint between them, so that a long job outlives many."""
        self._cluster.dismiss()
        saved = [task.shelf.contents() for task in tasks]
        self._in_vain, self._saved = self._in_vain + 1 if saved == self._saved else 1, saved
        if self._in_vain > self._runner.max_restarts:
            raise TrainingError(
                f"{error}, after {count(self._in_vain - 1, 'restart')} from the same point.\n"
                "If a process was killed for memory, add servers or lower batch_size. Then run again with --resume."
            ) from None
        self._restarts += 1
        tasks = [replace(task, resumes=task.resumes or task.shelf.started() == task.started) for task in tasks]
        origin = "the last checkpoint" if any(task.resumes for task in tasks) else "the beginning"
        log.warning("%s. All processes start again, from %s.", error, origin)
        return tasks
