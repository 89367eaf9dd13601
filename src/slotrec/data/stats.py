"""Counts of what the parsers found in a dataset's files."""

from dataclasses import dataclass, field
from typing import Any, Self

_MAX_LISTED = 200


@dataclass(frozen=True, slots=True)
class ReadStats:
    """Counts for a block of rows, or summed over a pass. The field names are keys of a checkpoint's manifest."""

    rows: int = 0
    skipped: int = 0  # bad rows
    comments: int = 0
    undeclared: int = 0  # tokens of slots that the config does not declare
    other_case: int = 0  # tokens that name a declared slot in another letter case
    zero_labels: int = 0
    negative_labels: int = 0
    padded: dict[str, int] = field(default_factory=dict)  # for each slot, the rows that lack it
    undeclared_names: list[str] = field(default_factory=list)  # a sample
    cut_lines: list[str] = field(default_factory=list)  # the locations of last lines that look truncated
    elsewhere: int = 0  # parsed rows that belong to the other side of a holdout
    blank: int = 0  # rows of a table that have only separators, a repeated header or a footer
    filtered: int = 0  # rows that the dataset's `where` left out
    digest: int = 0  # a checksum of the rows and their order, if a converter made them

    @property
    def used_rows(self) -> int:
        return self.rows - self.elsewhere

    def __add__(self, other: Self) -> Self:
        merged: dict[str, Any] = {}
        for name in self.__slots__:
            left, right = getattr(self, name), getattr(other, name)
            if isinstance(left, dict):
                merged[name] = {slot: left.get(slot, 0) + right.get(slot, 0) for slot in left | right}
            elif isinstance(left, list):
                merged[name] = list(dict.fromkeys(left + right))[:_MAX_LISTED]
            else:
                merged[name] = left + right
        return type(self)(**merged)
