"""The stored format, and the folders that a run keeps its checkpoints in."""

from slotrec.checkpoint.format import Checkpoint, is_checkpoint
from slotrec.checkpoint.remote_shelf import RemoteShelf
from slotrec.checkpoint.shelf import BEST, Shelf, find_checkpoints, open_checkpoints
from slotrec.checkpoint.tables import ledger_parts, restore_ledgers, restore_tables, table_parts

__all__ = [
    "BEST",
    "Checkpoint",
    "RemoteShelf",
    "Shelf",
    "find_checkpoints",
    "is_checkpoint",
    "ledger_parts",
    "open_checkpoints",
    "restore_ledgers",
    "restore_tables",
    "table_parts",
]
