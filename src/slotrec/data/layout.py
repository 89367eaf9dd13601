"""All that a parser needs to know about a dataset's lines."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from slotrec.core import Schema


@dataclass(frozen=True, slots=True)
class IdRule:
    """What the model demands of a sparse slot: exactly `length` ids a row; ids below `size`."""

    length: int | None = None
    size: int | None = None


@dataclass(frozen=True, kw_only=True)
class Layout:
    """padding: the value of an absent slot; None leaves a sparse slot empty and a dense one zero.
    real_labels: labels that may be written with a fraction; the others are integers.
    binary: whether labels must be 0 or 1.
    hash_ids: fold ids into a closed vocabulary instead of refusing them.
    outputs: the slot that each output of a converter, or each nameless field of a record, fills.
    places: the config line of each dataset key, for messages.
    """

    schema: Schema
    format: Literal["slot", "libfm", "recordio"] = "slot"
    padding: int | None = 0
    real_labels: frozenset[str] = frozenset()
    binary: bool = True
    rules: Mapping[str, IdRule] = field(default_factory=dict)
    hash_ids: bool = False
    outputs: tuple[str, ...] = ()
    places: Mapping[str, str] = field(default_factory=dict)

    @property
    def names(self) -> tuple[str, ...]:
        """Every slot, in the order of the parser's counters."""
        return (*self.schema.sparse, *(slot.name for slot in self.schema.dense), *self.schema.labels)

    def at(self, key: str) -> str:
        return f"{key} at {self.places[key]}" if key in self.places else key
