"""A worker: it takes lots from the master, and runs the one loop on them against the servers."""

import copy
import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import repeat
from pathlib import Path

import torch

from slotrec.cluster.collective import Collective, Group
from slotrec.cluster.geo import Geo
from slotrec.cluster.host import Served
from slotrec.cluster.leases import Leases
from slotrec.cluster.messages import About, Data, Outcome, Result, Setup, Stretch, worker_name
from slotrec.cluster.server import TableServer, Terms
from slotrec.cluster.strategies import Async, HalfAsync, Remote, Sync
from slotrec.cluster.tasks import Lease
from slotrec.cluster.wire import Address, Link
from slotrec.config import Phase
from slotrec.core import Batch
from slotrec.core.kernels import load_kernels
from slotrec.core.wording import count, printable
from slotrec.data import Source
from slotrec.data.lots import Lot
from slotrec.metrics.base import Arrays
from slotrec.training.blueprint import Blueprint
from slotrec.training.compute import Compute
from slotrec.training.dump import dump_line
from slotrec.training.feeds import Feeds
from slotrec.training.loop import Place, step_through, stepper_for
from slotrec.training.network import Network, settings_of
from slotrec.training.progress import Meter
from slotrec.training.scores import Scores

log = logging.getLogger("slotrec")


class Worker:
    """For one runner."""

    def __init__(self, host: str, setup: Setup, rank: int) -> None:
        self._setup, self._runner, self._rank, self._resources = setup, setup.runner, rank, ExitStack()
        folder = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="slotrec-code-"))
        self._job = job = setup.parcel.unpack(setup.job, Path(folder))
        if not setup.parcel.files:
            self._resources.close()  # or a killed worker would leave the folder behind
        choose, phases = setup.loaders.models(job), job.phases_of(self._runner)
        self._choices = {phase.name: choose(phase) for phase in phases}
        self._feeds = self._resources.enter_context(closing(Feeds(job, partial(setup.loaders.converters, job))))
        self._networks: dict[str, Network] = {}
        self._sources: dict[str, tuple[Data, Source]] = {}
        self._links: dict[Address, Link] = {}
        self._outcome, self._server, self._group = Outcome(), None, None
        if self._runner.strategy == "collective":
            self._server = self._resources.enter_context(closing(Served(host, setup.token, TableServer)))
            self._group = self._resources.enter_context(closing(Group(host)))
        if any(dataset.features or dataset.log for dataset in job.datasets):
            import slotrec.data.sheets  # noqa: F401 (for its kernels)
        load_kernels()
        computes = {phase.name: self._compute(phase) for phase in phases}
        self.about = About(
            computes, self._server.about if self._server else None, self._group.address if self._group else None
        )

    def status(self) -> tuple[int, int, float]:
        return self._outcome.batches, self._outcome.rows, self._outcome.loss

    def traffic(self) -> tuple[int, float]:
        return self._server.traffic() if self._server else (0, 0.0)

    def close(self) -> None:
        self._resources.close()

    def join_group(self, address: Address) -> None:
        assert self._group is not None
        device = next(iter(self.about.computes.values())).device
        self._group.join(address, self._rank, self._runner.worker_num, torch.device(device))

    def run(self, stretch: Stretch) -> Outcome:
        terms, own = stretch.terms, self.about.computes[stretch.terms.phase]
        same = stretch.compute.precision == own.precision
        compute = replace(stretch.compute, device=own.device, library=own.library, kernels=own.kernels and same)
        network, reduced = self._network(stretch, compute), self._group.bytes if self._group else 0
        servers = [self._link(f"server.{number}", address) for number, address in enumerate(stretch.servers)]
        exchange = self._exchange(network, servers, terms)
        outcome = self._outcome = Outcome()
        leases = Leases(self._link("the master", stretch.master).call)
        work = _Work(stretch, self._rank, leases, exchange, outcome, self._runner.print_interval)
        stepper = stepper_for(compute)(
            network, compute, terms.training, terms.summed_loss, exchange, stretch.data.layout.scoring.judged
        )
        step_through(
            work.lots(), self._source(stretch.data), stepper, stretch.order, outcome.time,
            rate_scale=stretch.rate_scale, stepped=work.stepped, ended=work.ended, after_step=lambda seconds: None,
        )  # fmt: skip
        work.stop()
        outcome.paused, outcome.reduced_bytes = exchange.paused, self._group.bytes - reduced if self._group else 0
        if terms.training:
            buffers = (pair for pair in network.model.named_buffers() if pair[0] in stretch.state)
            outcome.buffers = {name: value.cpu().numpy() for name, value in buffers}
            outcome.dense = network.dense.values.cpu().numpy() if self._group and not self._rank else None
        log.info("%s: took %s.", printable(stretch.title), count(outcome.rows, "row"))
        self._outcome = Outcome()
        return outcome

    def _compute(self, phase: Phase) -> Compute:
        runner = self._runner
        gpu = runner.gpus[self._rank] if runner.cluster == "local" and runner.device == "gpu" else 0
        compute = Compute.choose(runner.model_copy(update={"selected_gpus": str(gpu)}), phase)
        return replace(compute, threads=min(compute.threads, self._setup.threads or compute.threads))

    def _link(self, name: str, address: Address) -> Link:
        if address not in self._links:
            link = Link(name, address, self._setup.token, worker_name(self._rank))
            self._links[address] = self._resources.enter_context(closing(link))
        return self._links[address]

    def _network(self, stretch: Stretch, compute: Compute) -> Network:
        """Its tables stay empty, or for `geo` hold copies. Arrays come from Ray read-only, which kernels refuse."""
        if (phase := stretch.terms.phase) not in self._networks:
            blueprint = replace(
                Blueprint.from_json(stretch.blueprint, self._choices[phase]),
                vocabulary=copy.deepcopy(stretch.vocabulary),
            )
            rules, limits = settings_of(self._job, self._runner)
            self._networks[phase] = Network(blueprint, rules, self._job.config.seed, compute.device, limits)
        network = self._networks[phase]
        network.model.load_state_dict({name: torch.tensor(array) for name, array in stretch.state.items()})
        network.dense.values.copy_(torch.tensor(stretch.dense))
        network.freeze(stretch.frozen, {})
        network.updates = stretch.terms.updates
        return network

    def _source(self, data: Data) -> Source:
        if data.name not in self._sources or self._sources[data.name][0] != data:
            source = Source(
                data.name, data.files, data.layout, batch_size=data.batch_size, max_bad_rows=data.max_bad_rows,
                cache=data.cache, converter=self._feeds.converter(data.name) if data.converted else None,
            )  # fmt: skip
            self._sources[data.name] = data, source
        return self._sources[data.name][1]

    def _exchange(self, network: Network, servers: Sequence[Link], terms: Terms) -> Remote:
        runner, common = self._runner, (network, servers, terms)
        if not terms.training:
            return Remote(*common)
        if self._group:
            return Collective(*common, self._group)
        if runner.strategy == "half_async":
            return HalfAsync(*common, runner.merge_num)
        if runner.strategy == "geo":
            return Geo(*common, runner.push_num)
        return Sync(*common) if runner.strategy == "sync" else Async(*common)


class _Work:
    """The lots of one stretch. A lot's figures go with its acknowledgement, and count only if that does."""

    def __init__(
        self, stretch: Stretch, rank: int, leases: Leases, exchange: Remote, outcome: Outcome, interval: int | None
    ) -> None:
        self._stretch, self._rank, self._leases = stretch, rank, leases
        self._exchange, self._outcome = exchange, outcome
        self._held: dict[int, Lease] = {}
        self._result: Result | None = None
        self._new_scores = partial(Scores, exchange.network.model, stretch.data.layout.scoring, stretch.terms.training)
        self._scores = self._new_scores()
        self._meter = Meter(printable(stretch.title), interval, (stretch.terms.training, stretch.order.epoch), None)

    def lots(self) -> Iterator[Lot]:
        """In lock step they are dealt by their numbers, so that each update is of the same rows in every run."""
        lots, workers = self._stretch.lots, len(self._stretch.terms.lock_step)
        dealt = (task for task, lot in lots.items() if lot.number % workers == self._rank)
        for only in dealt if workers else repeat(None):
            if not isinstance(lease := self._leases.take(0, only).granted, Lease):
                return
            self._held[lots[lease.task].number] = lease
            yield lots[lease.task]

    def stepped(self, place: Place, batch: Batch, loss: float, outputs: Arrays) -> None:
        result = self._result = self._result or Result(place.lot.number, None)
        result.lot, result.batches = place.lot, result.batches + 1
        self._scores.update(loss, outputs, batch)
        if self._stretch.dumps:
            result.lines.append((place.lot.batches, dump_line(loss, outputs, batch)))
        outcome, rows = self._outcome, len(batch)
        self._meter.advance(outcome.batches, rows, loss, 0, None)
        outcome.batches += 1
        outcome.rows += rows
        outcome.loss += loss * rows

    def ended(self, place: Place) -> None:
        self._exchange.settle()
        result = self._result or Result(place.lot.number, None)
        self._acknowledge("finish", replace(result, lot=None, tally=place.tally))

    def stop(self) -> None:
        self._exchange.finish()
        if self._result:
            self._acknowledge("release", self._result)
        self._leases.close()

    def _acknowledge(self, how: str, result: Result) -> None:
        self._leases.end(how, self._held[result.number], replace(result, scores=self._scores.state()).sealed())
        self._result, self._scores = None, self._new_scores()
