"""One pass on a cluster, as its driver runs it.

A pause ends the workers' stretch, and the next begins from what they acknowledged. So between stretches nothing is
under way, and the weights and the queue's position are at one point, which is what a checkpoint holds.
"""

import logging
import pickle
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from slotrec.cluster.crew import Crew
from slotrec.cluster.fleet import Member, MemberLostError, Ref, is_ready
from slotrec.cluster.master import Failure, Report
from slotrec.cluster.messages import Data, Outcome, Result, Stretch
from slotrec.cluster.server import Terms
from slotrec.cluster.strategies import dense_spans
from slotrec.cluster.tasks import Rules
from slotrec.core import DataError, Pass, TrainingError
from slotrec.core.errors import LostError
from slotrec.core.wording import count, printable, quote
from slotrec.data.lots import cut_lots
from slotrec.training.dump import dumping
from slotrec.training.passes import PassPlan, PassState
from slotrec.training.progress import Meter, metered

log = logging.getLogger("slotrec")


class Supervision:
    def __init__(self, crew: Crew, plan: PassPlan, state: PassState) -> None:
        self._crew, self._plan, self._state, self._runner = crew, plan, state, crew.runner
        workers = self._runner.worker_num
        if state.undivided:  # new, or begun by one process
            begun = state.lots[0].among(workers, len(plan.source.splits))
            state.lots = {
                lot.number: lot for lot in (begun if state.batches else cut_lots(plan.source, plan.order, workers))
            }
        self._lots = dict(state.lots)  # as they were
        self._lines: list[tuple[int, int, bytes]] = []
        self._reduced_bytes = self._steps = 0
        self._meter: Meter
        self._dump: Callable[[bytes], None] | None

    def run(self, restarts: int) -> Pass:
        crew, plan, state, runner = self._crew, self._plan, self._state, self._runner
        allowed = max(runner.max_failed_tasks - state.given_up, 0)
        rules = Rules(timeout=runner.task_timeout, failure_limit=runner.task_failure_limit, max_failed_tasks=allowed)
        crew.master.call("load", list(self._lots), rules)
        before = crew.traffic()
        with (
            metered(plan.title, runner.print_interval, (plan.training, plan.epoch)) as self._meter,
            dumping(plan.dump_path, state.batches) as self._dump,
        ):
            while state.lots:
                plan.stop_if_asked()
                self._stretch()
                plan.after_step()
            self._check_rows()
        size, seconds = (now - then for now, then in zip(crew.traffic(), before, strict=True))
        figures = {
            "workers": runner.worker_num, "servers": 0 if runner.strategy == "collective" else len(crew.servers),
            "restarts": restarts,
            "failed_tasks": state.given_up, "steps": self._steps, "bytes": size + self._reduced_bytes,
            "server_seconds": seconds,
        }  # fmt: skip
        return plan.conclude(state, ", as the mean of the workers", figures)

    def _check_rows(self) -> None:
        plan, state = self._plan, self._state
        if state.given_up and not state.scores.rows:
            raise TrainingError(f"{printable(plan.title)}: every task has failed.")
        if not state.given_up or state.tally.rows:
            plan.source.conclude(state.tally, plan.order)
        if state.scores.rows != state.tally.used and not (state.given_up or plan.order.drop_last):
            raise DataError(
                f"dataset {quote(plan.source.name)}: the workers took {count(state.scores.rows, 'row')} of "
                f"{state.tally.used:,}, so they did not all read the same.\n"
                "Give every node the same files, and see that the reader's rows follow from its input and its seed."
            )

    def _stretch(self) -> None:
        crew, plan, state = self._crew, self._plan, self._state
        started, rows, stretch = time.perf_counter(), state.scores.rows, self._begin()
        outcomes = self._follow(stretch)
        ends = [future.result() for future in [server.submit("end") for server in crew.servers]]
        if plan.training:
            dense = next((o.dense for o in outcomes if o.dense is not None), None)
            dense = np.concatenate([end[0] for end in ends], axis=1) if dense is None else dense
            plan.network.dense.values.copy_(torch.tensor(dense))
            _average_buffers(plan.network.model, [outcome for outcome in outcomes if outcome.rows])
            plan.network.updates = ends[0][1]
            state.repeated_rows += ends[0][2] - (state.scores.rows - rows)
        for outcome in outcomes:
            self._reduced_bytes += outcome.reduced_bytes
            self._steps += outcome.batches
            for part, seconds in outcome.time.items():
                state.time[part] += seconds / len(outcomes)
        state.seconds += time.perf_counter() - started

    def _begin(self) -> Stretch:
        crew, plan, state, runner = self._crew, self._plan, self._state, self._runner
        network, source, interval = plan.network, plan.source, runner.save_step_interval
        dense_rule, table_rule = (rule.scaled(plan.rate_scale) for rule in (network.dense_rule, network.table_rule))
        terms = Terms(
            phase=plan.task.phase.name, training=plan.training, updates=network.updates, summed_loss=plan.summed_loss,
            dense_rule=dense_rule, table_rule=table_rule,
            workers=runner.worker_num, pause_after=interval and interval - (state.batches - 1) % interval,
            lock_step=tuple(member.name for member in crew.workers) if plan.training and runner.lock_step else (),
        )  # fmt: skip
        dense, frozen = network.dense.values.numpy(), network.dense.frozen
        on_servers = dense.shape[1] if plan.training and runner.strategy != "collective" else 0
        spans = dense_spans(on_servers, len(crew.servers))
        begun = [
            server.submit("begin", terms, dense[:, span], None if frozen is None else frozen[span].numpy())
            for server, span in zip(crew.servers, spans, strict=True)
        ]
        for future in begun:
            future.result()
        crew.master.call("hold", False)
        files = tuple(replace(file, path=file.path.absolute()) for file in source.files)
        return Stretch(
            terms=terms, blueprint=network.blueprint.to_json(), order=plan.order, compute=plan.compute,
            vocabulary=network.blueprint.vocabulary,
            data=Data(source.name, files, source.layout, source.cache, source.converter is not None,
                      source.batch_size, source.max_bad_rows),
            lots={task: state.lots[number] for task, number in enumerate(self._lots) if number in state.lots},
            state={name: value.numpy() for name, value in network.model.state_dict().items()}, dense=dense,
            frozen={**network.frozen, **{name: None for table in network.tables for name in table.frozen}},
            rate_scale=plan.rate_scale, master=crew.master_address, servers=crew.addresses, title=plan.title,
            dumps=self._dump is not None,
        )  # fmt: skip

    def _follow(self, stretch: Stretch) -> list[Outcome]:
        """Until every worker has returned or is lost. One that takes a lost one's place joins in."""
        crew, plan, state = self._crew, self._plan, self._state
        calls: dict[Member, Ref] = {}
        outcomes: dict[Member, Outcome] = {}
        gauge, pausing = _Gauge(self._meter, state, plan.source.rows), False
        while calls or (state.lots and not pausing and not outcomes):
            for member in crew.workers:
                if not (member.starting or member in calls or member in outcomes or pausing):
                    member.forget_status()
                    calls[member] = member.call("run", stretch)
            try:
                crew.fleet.watch(list(calls.values()))
                for member in [member for member, ref in calls.items() if is_ready(ref)]:
                    outcomes[member] = member.result(calls[member])
                    crew.fleet.tell(member.result(member.ask())[0])
                    del calls[member]
            except MemberLostError as error:
                calls.pop(error.member, None)
                self._replace(error)
            self._take(crew.master.call("report"))
            gauge.show({member: member.status for member in calls if member.status})
            if not plan.training:
                plan.stop_if_asked()
            elif not pausing and (plan.stop.signal or any(outcome.paused for outcome in outcomes.values())):
                pausing = True
                crew.servers[0].call("pause")
                crew.master.call("hold", True)
        return list(outcomes.values())

    def _replace(self, error: MemberLostError) -> None:
        try:
            self._crew.replace(error)
        except MemberLostError:
            held: list[int] = []
            with suppress(LostError):
                if error.member in self._crew.workers:
                    held = self._crew.master.call("drop", error.member.name, str(error))
            raise LostError(f"{error}, at {self._describe(held[0])}" if held else str(error)) from None

    def _take(self, report: Report) -> None:
        state = self._state
        result: Result
        for result in map(pickle.loads, report.results):
            state.scores.merge(result.scores)
            state.mark()
            state.batches += result.batches
            self._lines += [(self._lots[result.number].first, place, line) for place, line in result.lines]
            if result.lot:
                state.lots[result.number] = result.lot
            else:
                state.end(self._lots[result.number], result.tally)
        if state.tally.skipped > self._plan.source.max_bad_rows:
            self._plan.source.conclude(state.tally, self._plan.order)
        failures = [failure for failure in report.failures if failure.content in state.lots]
        if report.broken:
            advice = "Mend the cause and add --resume, or go without its rows by setting max_failed_tasks."
            raise TrainingError(f"{self._told(failures[-1])}\n{advice}")
        for failure in failures:
            log.warning("%s Its rows are left out, as max_failed_tasks allows.", self._told(failure))
            del state.lots[failure.content]
            state.given_up += 1
        self._write_lines()

    def _write_lines(self) -> None:
        """Scores go in the order of the files. In training every acknowledged line has to be there at a pause."""
        if self._dump and self._lines:
            waiting = [] if self._plan.training else [lot.first for lot in self._state.lots.values()]
            edge = min(waiting, default=np.inf)
            for _, _, line in sorted(entry for entry in self._lines if entry[0] < edge):
                self._dump(line)
            self._lines = [entry for entry in self._lines if entry[0] >= edge]

    def _told(self, failure: Failure) -> str:
        attempts = count(self._runner.task_failure_limit + 1, "time")
        return f"The task of {self._describe(failure.content)} failed {attempts}: {failure.reason}."

    def _describe(self, number: int) -> str:
        return self._lots[number].describe(self._plan.source, self._plan.order)


class _Gauge:
    """Shows the sums of the workers' own (batches, rows, loss) of a stretch."""

    def __init__(self, meter: Meter, state: PassState, expected: int | None) -> None:
        self._meter, self._expected, self._batches, self._rows = meter, expected, state.batches, state.scores.rows
        self._seen: dict[Member, tuple[int, int, float]] = {}

    def show(self, figures: dict[Member, tuple[int, int, float]]) -> None:
        news = np.zeros(3)
        for member, own in figures.items():
            if own[0] > (seen := self._seen.get(member, (0, 0, 0.0)))[0]:
                news, self._seen[member] = news + np.subtract(own, seen), own
        if rows := int(news[1]):
            self._batches, self._rows = self._batches + int(news[0]), self._rows + rows
            self._meter.advance(self._batches - 1, rows, news[2] / rows, self._rows, self._expected)


def _average_buffers(model: torch.nn.Module, outcomes: Sequence[Outcome]) -> None:
    """Such as batch norm's statistics, by each worker's rows. Counters are the first worker's."""
    if not outcomes:
        return
    for name in outcomes[0].buffers:
        first, *_ = own = [outcome.buffers[name] for outcome in outcomes]
        if first.dtype.kind == "f" and not all(np.array_equal(first, other) for other in own):
            first = np.average(own, axis=0, weights=[outcome.rows for outcome in outcomes])
        model.get_buffer(name).copy_(torch.tensor(first))
