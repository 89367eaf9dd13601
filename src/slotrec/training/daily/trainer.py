"""Daily and hourly training: each period is scored, checked, trained on once, and recorded."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial

from slotrec.checkpoint.periods import FailedCheck, FilesEntry, PeriodRecord, PeriodRecords
from slotrec.checkpoint.stored_model import load_vocabulary
from slotrec.config.gate import GateConfig
from slotrec.core import Batch, CheckpointError, DataError, Pass, TrainingError
from slotrec.data import FileSource, ReadOrder
from slotrec.data.checks import NoRowsError
from slotrec.data.work_units import WorkUnit
from slotrec.evaluation.distributions import Distributions
from slotrec.evaluation.surveys import survey
from slotrec.inference.scorer import UnseenIds
from slotrec.training.daily import held_back
from slotrec.training.daily.checks import Metrics, PeriodFacts, check_model, check_period
from slotrec.training.daily.held_back import RowsInMemory, RowSplitter, SplitSource
from slotrec.training.daily.periods import PeriodTrainer
from slotrec.training.daily.recent import RecentPeriods

log = logging.getLogger("slotrec")

_SAMPLED_ROWS, _BLOCKS, _WEEK_DAYS, _MAX_RECENT, _CHECKS_SHOWN = 100_000, 10, 7, 400, 6


class IncrementalTrainer(PeriodTrainer):
    """Takes the periods in order, but for those that are held back, which it takes once they no longer are.

    With a gate, nothing is saved within a period, so one that fails leaves no trace in a checkpoint or a bundle.
    """

    @cached_property
    def records(self) -> PeriodRecords:
        assert self.task.checkpoint_manager.epoch_folder is not None
        return PeriodRecords(self.task.checkpoint_manager.epoch_folder)

    @cached_property
    def _recent(self) -> RecentPeriods:
        days = (self.task.runner.gate or GateConfig()).recent_days
        return RecentPeriods(min(days * self.calendar.per_day, _MAX_RECENT), self._record_with_counts)

    def fit(self) -> None:
        if self.task.runner.gate and self.engine.topology:
            log.info("On a cluster, the gate checks no unseen ids, and holds back no rows to compare models on.")
        self._report_changed_files()
        self.save_epoch()  # a kill may have come just before the last period's save or export
        self._catch_up()
        while not self.finished:
            self.run_epoch()
            self.save_epoch(force=bool(self.task.runner.gate))
            self._catch_up()
        self.save_epoch(force=True)
        if not self.epoch:
            raise self.calendar.no_folder_error()

    def save_epoch(self, force: bool = False) -> None:
        """A skipped period gets no checkpoint and no bundle, nor does an earlier one while the trainer catches up."""
        if self.epoch - 1 not in self.skipped and self.saved_epochs <= self.epoch:
            super().save_epoch(force)

    def run_epoch(self) -> None:
        """Wait for the current period, and train on it or pass over it."""
        period = self.calendar[self.epoch]
        if self.pass_state.batches:  # a run has been resumed within it
            self._end_epoch([self._train(period.day, period.name)])
            return
        read = partial(self.records.read, period.name)
        self.calendar.wait_for(period, self._stop_if_requested, lambda: read().decision == "skip")
        if self._is_held_back(self.epoch):
            log.info("Period %s is passed over. slotrec status tells why.", period.name)
        elif (results := self._take()) is not None:
            self._end_epoch(results)
            return
        self._save_and_export_last()
        self.skipped.add(self.epoch)
        self.epoch = self.saved_epochs = self.epoch + 1

    def _save_and_export_last(self) -> None:
        """Do so whatever the intervals, as the period after it is passed over, and may be the run's last."""
        has_interval = (self.task.runner.save_inference_interval or 1) > 1
        is_due = has_interval and self.epoch and self.epoch - 1 not in self.skipped
        if is_due and self.records.read(last := self.epoch_name(self.epoch - 1)).exported is None:
            self.records.update(last, exported=False)
        self.save_epoch(force=True)

    def _is_held_back(self, number: int) -> bool:
        record = self.records.read(self.epoch_name(number))
        if not (record.state or record.decision):
            return False
        if (files := self.calendar.existing_files(number)) is None:
            return record.decision == "skip" or number in self.skipped or record.state in ("skipped", "rolled back")
        return record.holds_back(files)

    def _catch_up(self) -> None:
        """Train on each earlier period that is no longer held back, and save and export the latest one again."""
        position = self.epoch
        if position - 1 in self.skipped or self.pass_state.batches:
            return
        for number in [number for number in sorted(self.skipped) if not self._is_held_back(number)]:
            self.save_epoch(force=True)
            last = self.epoch_name(position - 1)
            log.info("Period %s is taken now, after %s.", self.epoch_name(number), last)
            self.epoch = number
            results = self._take(saved_in=last)
            if results is not None:
                self._end_epoch(results)
                self.skipped.remove(number)
                self.records.update(last, exported=False)
                self.saved_epochs = position - 1
            self.epoch = position
            self.save_epoch(force=True)

    def _take(self, saved_in: str | None = None) -> list[Pass] | None:
        """Score, check and train on period `epoch`. Return its passes, or None if the weights have stayed the same."""
        period, gate = self.calendar[self.epoch], self.task.runner.gate
        recent = self._recent.before(self.epoch, self.skipped)
        week = _WEEK_DAYS * self.calendar.per_day
        with self._advising_to_skip():
            self.source = source = self.open_period(self.epoch)
        decision = self.records.read(period.name).decision_on(source.files)
        self.saves_within_epochs = not (gate or saved_in)
        results, facts, splitter = [], PeriodFacts(0, Distributions(), {}), None
        with self._advising_to_skip(), suppress(NoRowsError):
            results.append(scored := self._score(source, period=period.name))
            splitter = None if decision == "accept" else self._splitter(scored.rows)
            metrics = {name: value for name, value in scored.metrics.items() if "[" not in name}
            facts = PeriodFacts(scored.rows, self._survey(source, splitter), metrics)
        has_a_week = len(recent) >= min(week, self._recent.count)
        failed = check_period(gate or GateConfig(), facts, recent, self._binary_labels, has_a_week)
        record = PeriodRecord(
            decision=decision, files=FilesEntry.of_files(source.files), gated=bool(gate), saved_in=saved_in,
            rows=facts.rows, metrics=dict(facts.metrics), distributions=facts.counted.to_json(), failed=failed,
        )  # fmt: skip
        if failed and gate and decision != "accept":
            self._refuse(record)
            return None
        if failed and not gate and facts.rows:
            log.warning("a gate would have stopped period %s.\n%s", period.name, _describe(failed))
        if not facts.rows:
            log.warning("Period %s has no rows.", period.name)
            self._record(record, "empty")
            return None if gate or saved_in else []
        before = self._metrics_on(source, blocks := splitter.blocks(_BLOCKS) if splitter else [])
        self._add_items(source)
        if splitter and (failed := self._train_compared(source, RowSplitter(splitter.step), blocks, before, results)):
            self._refuse(record.model_copy(update={"failed": failed}), has_trained=True)
            return None
        self._record(record, "trained")  # before a plain pass, which another run may resume
        self.distributions = Distributions.total(each.counted for each in [*recent, facts][-week:]).to_json()
        return results if splitter else [*results, self._train(max(period.day, self.shrinks), period.name)]

    @contextmanager
    def _advising_to_skip(self) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            error.args = (f"{error}\n{self._how_to_skip}",) if self.epoch else error.args
            raise

    def _record(self, record: PeriodRecord, state: str) -> None:
        decision = record.decision if state == "trained" else None  # which must hold until the checkpoint is saved
        changed = record.model_copy(update={"state": state, "decision": decision})
        self.records.write(self.epoch_name(self.epoch), changed)

    def _refuse(self, record: PeriodRecord, has_trained: bool = False) -> None:
        """The first period is never skipped, as the features' statistics are fitted on it."""
        assert self.task.runner.gate is not None
        name, stops = self.epoch_name(self.epoch), self.task.runner.gate.on_fail == "stop" or not self.epoch
        self._record(record, "failed" if stops and not record.saved_in else "skipped")
        problem = f"period {name} fails the gate, so the model and its bundles stay as they are."
        problem, accept = f"{problem}\n{_describe(record.failed)}", f"If the change is real: {self._command('accept')}"
        if stops:
            raise TrainingError(f"{problem}\nMend its files, and run again.\n{accept}\n{self._how_to_skip}")
        if self.dataset.join:
            accept += f"\nAfter mending a side table: {self._command('accept --with-gate')}"
        log.warning("%s\nIt is skipped until its files change.\n%s", problem, accept)
        if has_trained:
            self._restore_weights()

    def _command(self, words: str) -> str:
        return f"slotrec {words} {self.job.locations.as_argument(self.epoch_name(self.epoch))}"

    @property
    def _how_to_skip(self) -> str:
        return f"To go on without it: {self._command('skip') if self.epoch else 'set a later start_day'}"

    def _restore_weights(self) -> None:
        if (checkpoint := self.task.checkpoint_manager.latest()) is None:
            raise CheckpointError(f"{self.task.checkpoint_manager.folder} has no intact checkpoint. Restore one.")
        self.train_state.tables.clear()  # so that two models are never in memory
        self.train_state.trackers.clear()
        self.train_state = state = self.engine.build_state(self.job, self.task, self.compute)
        state.load(checkpoint)
        state.load_frozen(checkpoint)
        if catalog := load_vocabulary(checkpoint):
            state.set_catalog(catalog)
        self.shrinks, self.pass_state = checkpoint.manifest.progress.shrinks or 0, self._new_pass(self.source, True)

    def _splitter(self, rows: int) -> RowSplitter | None:
        """Return what holds back a period's rows, if there is a gate, and a last model to compare the new one with."""
        gate, has_a_model = self.task.runner.gate, len(self.skipped) < max(self.epoch, self.saved_epochs)
        if not (gate and gate.holdout and has_a_model) or self.engine.topology:
            return None
        return RowSplitter(max(round(1 / gate.holdout), -(-rows // held_back.MAX_ROWS)))

    def _survey(self, source: FileSource, splitter: RowSplitter | None) -> Distributions:
        """A gate counts all rows, in the order in which training will hold the same ones back."""
        state, threads = self.train_state, self.compute.reading_threads
        unseen = None if self.engine.topology else UnseenIds(state.tables, state.model_spec.transform)
        if splitter:
            return survey(source, self.training_order(), threads, unseen, visit=splitter, labels=self._real_labels)
        order = ReadOrder(seed=self.job.config.seed, shuffle_files=True, shuffle_buffer=_SAMPLED_ROWS // 4)
        rows = float("inf") if self.task.runner.gate else _SAMPLED_ROWS
        return survey(source, order, threads, unseen, rows, labels=self._real_labels)

    def _train_compared(
        self, source: FileSource, splitter: RowSplitter, blocks: Sequence[Batch], before: Sequence[Metrics],
        results: list[Pass],
    ) -> list[FailedCheck]:  # fmt: skip
        """Train on all but the held-back rows, and compare. If no check fails, train on those too, and add the pass."""
        period, state, gate = self.calendar[self.epoch], self.pass_state, self.task.runner.gate
        assert gate is not None
        self._shrink_tables(max(period.day, self.shrinks))
        self._advance(plan := self._training_plan(SplitSource(source, splitter), period.name), state)
        if failed := check_model(gate, before, self._metrics_on(source, blocks), sum(map(len, blocks))):
            return failed
        state.units = {0: WorkUnit(batches=state.batches)}
        self._advance(replace(plan, source=RowsInMemory(source, splitter.blocks(1))), state)
        results.append(self._end_training_pass(plan))
        return []

    def _metrics_on(self, source: FileSource, blocks: Sequence[Batch]) -> list[Metrics]:
        found = list[Metrics]()
        for block in blocks:
            plan = self._plan(RowsInMemory(source, [block]), ReadOrder(seed=self.job.config.seed))
            with closing(self.engine.run_pass(plan, state := self._new_pass(source, training=False))) as steps:
                list(steps)
            found.append(state.metrics.result())
        return found

    @property
    def _real_labels(self) -> list[str]:
        return [name for name, _, _ in self.source.layout.schema.real]

    @property
    def _binary_labels(self) -> list[str]:
        layout = self.source.layout
        return [name for name in layout.schema.labels if layout.binary and name not in self._real_labels]

    def _record_with_counts(self, number: int, is_trained: bool) -> PeriodRecord:
        """Return a period's record. For a gate, count its rows now if the run that trained on it did not."""
        record = self.records.read(name := self.epoch_name(number))
        if record.distributions or not (is_trained and self.task.runner.gate):
            return record
        counted = Distributions()
        if self.calendar.existing_files(number) is None:
            log.warning("period %s has no record and no folder, so the gate cannot compare with it.", name)
            return record
        with suppress(NoRowsError):
            order, labels = ReadOrder(seed=self.job.config.seed), self._real_labels
            counted = survey(self.open_period(number), order, self.compute.reading_threads, labels=labels)
        self.records.update(name, state="trained", rows=counted.rows, distributions=counted.to_json())
        return self.records.read(name)

    def _report_changed_files(self) -> None:
        for number in set(range(max(self.epoch - self._recent.count, 0), self.epoch)) - self.skipped:
            entry = self.records.read(name := self.epoch_name(number)).files
            if entry and (files := self.calendar.existing_files(number)) is not None and not entry.describes(files):
                advice = "To train on them as they are now, roll back to the period before, and accept them."
                log.warning("the files of period %s have changed since it was trained on. %s", name, advice)


def _describe(failed: Sequence[FailedCheck]) -> str:
    lines = [f"  {each.check}: {each.problem}" for each in failed[:_CHECKS_SHOWN]]
    return "\n".join([*lines, *[f"  and {len(failed) - _CHECKS_SHOWN} more."] * (len(failed) > _CHECKS_SHOWN)])
