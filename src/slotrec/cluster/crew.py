"""The processes of one runner in their roles, and the driver's connections to them."""

import logging
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import ray

from slotrec.cluster.fleet import Fleet, Member, MemberLostError, Ref
from slotrec.cluster.host import Served
from slotrec.cluster.master import Master
from slotrec.cluster.messages import Loaders, Setup, worker_name
from slotrec.cluster.rays import SERVER_NODE, WORKER_NODE
from slotrec.cluster.server import TableServer
from slotrec.cluster.shipping import Parcel
from slotrec.cluster.wire import DRIVER, Address, Link, new_token
from slotrec.cluster.worker import Worker
from slotrec.config import Job, Runner
from slotrec.core.cores import usable_cores
from slotrec.core.errors import LostError

log = logging.getLogger("slotrec")

_MASTER = "master"
_LEAST_PATIENCE = 120.0  # seconds for a call of the driver's, which may be to shrink a whole shard


class Crew:
    """In a collective the `server_members` are the workers."""

    def __init__(self, fleet: Fleet, job: Job, runner: Runner, parcel: Parcel, loaders: Loaders) -> None:
        self.fleet, self.runner, self._links = fleet, runner, ExitStack()
        self._workers = [worker_name(rank) for rank in range(runner.worker_num)]
        collective = runner.strategy == "collective"
        own_servers = [] if collective else [f"server.{number}" for number in range(runner.server_num)]
        threads, worker, server = _placement(job, runner)
        wanted = dict.fromkeys(self._workers, worker) | dict.fromkeys(own_servers, server) | {_MASTER: {"num_cpus": 0}}
        fleet.timeout, fleet.start_timeout = runner.task_timeout, runner.start_timeout
        fleet.arrange(wanted, Path(runner.log_dir).absolute() if runner.cluster == "local" else None)
        self._setup = Setup(job, runner, new_token(), parcel, loaders, threads)
        for member in self.workers:
            self._start_worker(member)
        for name in (*own_servers, _MASTER):
            fleet.members[name].start(Served, self._setup.token, Master if name == _MASTER else TableServer)
        fleet.wait_for_starts()
        self.server_members = self.workers if collective else [fleet.members[name] for name in own_servers]
        self.addresses: list[Address] = [m.about.server if collective else m.about for m in self.server_members]
        self.master_address: Address = fleet.members[_MASTER].about
        self.servers = [self._link(m.name, at) for m, at in zip(self.server_members, self.addresses, strict=True)]
        self.master = self._link("the master", self.master_address)
        if collective and runner.trains:
            fleet.gather({member: member.call("join_group", self.workers[0].about.group) for member in self.workers})

    @property
    def workers(self) -> list[Member]:
        return [self.fleet.members[name] for name in self._workers]

    def traffic(self) -> tuple[int, float]:
        """The bytes and processor seconds of all servers so far."""
        calls: dict[Member, Ref] = {member: member.call("traffic") for member in self.server_members}
        while True:
            try:
                sizes, seconds = zip(*self.fleet.gather(calls), strict=True)
                return sum(sizes), sum(seconds)
            except MemberLostError as error:
                self.replace(error)

    def replace(self, error: MemberLostError) -> list[int]:
        """Start another for a worker that the rest can do without, or raise. Returns the lots that it held."""
        member = error.member
        if member.name not in self._workers or member.starting or self.runner.lock_step:
            raise error
        self._start_worker(self.fleet.replace(member))
        for worker in self.workers:
            worker.spare = not all(each.starting for each in self.workers)
        self.servers[0].call("leave", member.name)
        log.warning("%s. Its tasks go to the other workers, and another takes its place.", error)
        return self.master.call("drop", member.name, str(error))

    def close(self) -> None:
        self._links.close()

    def _start_worker(self, member: Member) -> None:
        member.start(Worker, self._setup, self._workers.index(member.name))

    def _link(self, name: str, address: Address) -> Link:
        try:
            link = Link(name, address, self._setup.token, DRIVER, max(self.runner.task_timeout, _LEAST_PATIENCE))
        except LostError:
            self.close()
            raise
        return self._links.enter_context(closing(link))


def _placement(job: Job, runner: Runner) -> tuple[int | None, dict[str, Any], dict[str, Any]]:
    """A worker's threads, and the Ray options of a worker and of a server."""
    if runner.cluster == "local":
        return max(usable_cores() // runner.worker_num, 1), {"num_cpus": 0}, {"num_cpus": 0}
    offered, threads = ray.cluster_resources(), max(phase.thread_num or 1 for phase in job.phases_of(runner))
    worker, server = (
        {"num_cpus": 0, "resources": {node: 1}}
        if node in offered
        else {"num_cpus": cpus, "scheduling_strategy": "SPREAD"}
        for node, cpus in ((WORKER_NODE, threads), (SERVER_NODE, 1))
    )
    return None if WORKER_NODE in offered else threads, {**worker, "num_gpus": int(runner.device == "gpu")}, server
