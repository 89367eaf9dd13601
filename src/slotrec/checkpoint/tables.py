"""Tables in a checkpoint: shards of rows with their keys, which load in any order and number."""

from collections.abc import Iterator, Sequence

from slotrec.checkpoint.format import Arrays, Checkpoint
from slotrec.tables import Ledger, Table

SHARD_BYTES = 64 << 20


def table_parts(tables: Sequence[Table], shard_bytes: int = SHARD_BYTES) -> Iterator[tuple[str, Arrays]]:
    for number, table in enumerate(tables):
        rows = max(shard_bytes // (4 * table.group.width * (1 + len(table.states))), 1)
        for shard, start in enumerate(range(0, len(table), rows)):
            yield f"table-{number}-{shard:05d}", table.dump(slice(start, start + rows))


def restore_tables(checkpoint: Checkpoint, tables: Sequence[Table], with_states: bool) -> None:
    """Replace the tables' rows. Shards are matched by the names of their arrays, not of their files."""
    described = checkpoint.manifest.get("tables", {})
    for table in tables:
        table.clear()
    for part in checkpoint.parts:
        if part.startswith("table-"):
            arrays = checkpoint.read(part)
            if not with_states:
                arrays = {name: array for name, array in arrays.items() if "/" not in name or name.endswith("/weights")}
            for table in tables:
                if names := [name for name in table.group.specs if f"{name}/weights" in arrays]:
                    # Frozen rows go in by themselves, so that a table on several servers knows where they end.
                    frozen = max(described.get(name, {}).get("frozen_rows", 0) for name in names)
                    edge = max(frozen - len(table), 0) if frozen else 0
                    for rows in (slice(edge), slice(edge, None)):
                        if len(arrays["ids"][rows]):
                            table.restore({name: array[rows] for name, array in arrays.items()})


def ledger_parts(ledgers: Sequence[Ledger]) -> Iterator[tuple[str, Arrays]]:
    rows = SHARD_BYTES // 24
    for number, ledger in enumerate(ledgers):
        for shard, start in enumerate(range(0, len(ledger), rows)):
            arrays = ledger.dump(slice(start, start + rows))
            yield f"counts-{number}-{shard:05d}", {f"{ledger.table.group.name}/{n}": a for n, a in arrays.items()}


def restore_ledgers(checkpoint: Checkpoint, ledgers: Sequence[Ledger]) -> None:
    for part in checkpoint.parts if ledgers else ():
        if part.startswith("counts-"):
            arrays = checkpoint.read(part)
            for ledger in ledgers:
                if f"{ledger.table.group.name}/ids" in arrays:
                    ledger.restore({name.rpartition("/")[2]: array for name, array in arrays.items()})
