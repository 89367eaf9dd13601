"""The errors and warnings that follow from a dataset's rows as they are read."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from slotrec.core import DataError
from slotrec.core.batch import UNMATCHED
from slotrec.core.messages import closest_match, plural, printable, quote, quote_all
from slotrec.data.formats.base import DataFormat
from slotrec.data.formats.slot_text.parser import RowBlock
from slotrec.data.source import ReadOrder
from slotrec.data.stats import ReadStats

log = logging.getLogger("slotrec")

BAD_LINES_SHOWN = 3
WITHOUT_DATA = "with nothing but separators, a repeated header or a footer"
_MANY_UNMATCHED = 0.5
_EARLY_CHECK_ROWS = 50_000  # a misspelt slot is reported after this many rows, rather than at the end of the pass


def unmatched_shares(missing_counts: Mapping[str, int], rows: int) -> dict[str, float]:
    """Return, for each side table, the share of the rows that have no match there."""
    counts = {name: count for name, count in missing_counts.items() if name.startswith(UNMATCHED)}
    return {printable(name.removeprefix(UNMATCHED)): min(count / max(rows, 1), 1) for name, count in counts.items()}


def describe_unmatched(shares: Mapping[str, float]) -> str:
    """Show each share, with enough digits that only none is shown as 0%."""
    return ", ".join(f"{100 * share:.3g}% in {name}" for name, share in shares.items())


class NoRowsError(DataError):
    """A dataset is empty: its files hold neither rows nor bad lines."""


@dataclass
class ReadChecker:
    """Checks one dataset over all its passes, and logs each warning only once. `quiet` suppresses the warnings."""

    name: str
    data: DataFormat
    batch_size: int
    quiet: bool
    rows: int | None = None  # of the last complete pass
    remark_level: int = logging.INFO
    _topics: set[str] = field(default_factory=set, init=False)

    def check_block(self, block: RowBlock, before: ReadStats) -> ReadStats:
        """Check a parsed block, and return the pass's statistics with the block's added."""
        layout, limit = self.data.layout, self.data.max_bad_rows
        for number, line in enumerate(block.bad_lines, before.skipped + 1):
            if number > limit:
                advice = "To skip and count such lines, set max_bad_rows on the dataset."
                if limit:
                    advice = f"This is bad row {number:,} of the pass, and max_bad_rows allows {limit:,}."
                raise DataError(f"{line.describe(layout)}\n{advice}")
            if number <= BAD_LINES_SHOWN and self._first_time(f"bad line {number}"):
                log.warning("skipped %s", line.describe(layout))
        stats = before + block.stats
        self._check_labels(stats)
        for location in block.stats.cut_lines:
            self._warn(
                f"{location}: the last line has no line break and lacks slots, which were padded. Is the file cut?"
            )
        if stats.rows >= _EARLY_CHECK_ROWS and self._first_time("early check"):
            self._warn_of_absent_slots(stats, complete=False)
        return stats

    def check_pass(self, stats: ReadStats, order: ReadOrder) -> None:
        name, limit = f"dataset {quote(self.name)}", self.data.max_bad_rows
        self._check_labels(stats)
        if stats.skipped > limit:
            problem = f"{name} has {plural(stats.skipped, 'bad row')}, and max_bad_rows allows {limit:,}."
            raise DataError(f"{problem}\nThe first of them are shown above. Correct them, or raise max_bad_rows.")
        if not stats.used_rows:
            raise self._no_rows_error(name, stats.skipped, stats.filtered)
        if self.data.effective_order(order).drop_last and stats.used_rows < self.batch_size:
            raise DataError(
                f"{name} has {plural(stats.used_rows, 'row')}, fewer than one batch, and drop_last "
                f"would leave none.\nLower {self.data.layout.describe_key('batch_size')}, or remove drop_last."
            )
        self.rows = stats.used_rows
        self._warn_of_absent_slots(stats, complete=True)
        for table, share in unmatched_shares(stats.padded, stats.rows).items():
            if share > _MANY_UNMATCHED and self._first_time(f"unmatched {table}"):
                problem = f"{share:.0%} of the rows have no match in side table {table}"
                log.warning("%s: %s. Check that both sides spell the keys, and any times, alike.", name, problem)
        if stats.skipped and not self.quiet:
            log.warning("%s: skipped %s.", name, plural(stats.skipped, "bad row"))
        if self._first_time("remarks"):
            for remark in self._remarks(stats):
                log.log(self.remark_level, "%s: %s", name, remark)
            for remark in self._remarks_on_selection(stats):
                log.info("%s: %s", name, remark)

    def _check_labels(self, stats: ReadStats) -> None:
        if stats.zero_labels and stats.negative_labels:
            raise DataError(
                f"dataset {quote(self.name)} has both 0 and -1 as labels ({quote_all(self.data.files)}), "
                "so it may have three classes.\nWrite the labels as 0 and 1, or as -1 and 1."
            )

    def _no_rows_error(self, name: str, skipped: int, filtered: int) -> DataError:
        layout, converter = self.data.layout, self.data.converter
        files, advice = quote_all(self.data.files), f"Check {layout.describe_key('data_path')}."
        if skipped:
            return DataError(f"{name} has no rows: nothing but {plural(skipped, 'bad line')} is in {files}.\n{advice}")
        if filtered and not (layout.holdout and layout.holdout.held):
            problem = f"{name} has no rows: where leaves out all {filtered:,} in {files}."
            return NoRowsError(f"{problem}\nCheck {layout.describe_key('where')}.")
        if layout.holdout:
            return DataError(f"{name} gets no row of {files}.\nAdd rows, or change or remove the holdout.")
        if converter and converter.no_rows_reason and any(file.size for file in self.data.files):
            return NoRowsError(f"{name} has no rows: in {files}, {converter.no_rows_reason}.")
        return NoRowsError(f"{name} has no rows: nothing is in {files}.\n{advice}")

    def _warn_of_absent_slots(self, stats: ReadStats, complete: bool) -> None:
        """Warn of declared slots that no row has. Until the pass is `complete`, warn only of likely misspellings."""
        layout = self.data.layout
        for slot in (slot for slot in layout.slot_names if 0 < stats.rows <= stats.padded.get(slot, 0)):
            similar = closest_match(slot, stats.undeclared_names, cutoff=0.5)
            if layout.table and complete:
                self._warn(f"feature {quote(slot)} is missing in every row ({layout.describe_key('features')}).")
            elif (complete or similar) and self._first_time(f"absent {slot}"):
                key = layout.describe_key("sparse_slots" if slot in layout.schema.sparse else "dense_slots")
                extent = "the data" if complete else f"the first {plural(stats.rows, 'row')}"
                hint = f"\nThe data has {quote(similar)}, which is not declared. Did you mean that?" if similar else ""
                self._warn(f"slot {quote(slot)} never occurs in {extent}, so it is all padding ({key}).{hint}")

    def _remarks(self, stats: ReadStats) -> Iterator[str]:
        """Describe input that was padded or ignored. This is not an error, but a user may not expect it."""
        padded = [f"{quote(slot)} in {rows:,}" for slot, rows in stats.padded.items() if 0 < rows < stats.rows]
        if padded and not self.data.layout.table:
            more = f" and {len(padded) - 8} more slots" if len(padded) > 8 else ""
            yield f"absent slots were padded: {', '.join(padded[:8])}{more} of {plural(stats.rows, 'row')}."
        if stats.undeclared:
            names = quote_all(stats.undeclared_names)
            slots = "undeclared slots" if self.data.layout.schema.labels else "slots that are not inputs of the model"
            yield f"ignored {plural(stats.undeclared, 'token')} of {slots}: {names}."
        if stats.other_case:
            yield f"{plural(stats.other_case, 'token')} matched a declared slot in another letter case."
        if stats.blank:
            yield f"passed over {plural(stats.blank, 'row')} {WITHOUT_DATA}."
        if stats.comments:
            yield f"passed over {plural(stats.comments, 'comment line')}."

    def _remarks_on_selection(self, stats: ReadStats) -> Iterator[str]:
        """Describe what `where` and `join` did, which may differ from period to period."""
        if (table := self.data.layout.table) and table.where:
            is_held = self.data.layout.holdout and self.data.layout.holdout.held
            yield (table.where.without_counts() if is_held else table.where).describe(stats.filtered)
        if unmatched := unmatched_shares(stats.padded, stats.rows):
            yield f"rows without a match in a side table: {describe_unmatched(unmatched)}."

    def _first_time(self, topic: str) -> bool:
        is_new = topic not in self._topics and not self.quiet
        self._topics.add(topic)
        return is_new

    def _warn(self, message: str) -> None:
        if self._first_time(message):
            log.warning("dataset %s: %s", quote(self.name), message)
