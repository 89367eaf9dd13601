"""Embedding tables: the id index, lookup and pooling, and the fused optimisers."""

from slotrec.tables.group import TableGroup, group_tables
from slotrec.tables.limits import Ledger, Limits
from slotrec.tables.lookup import Lookup, plan_lookup
from slotrec.tables.optimizers import Rule, update_flat
from slotrec.tables.pooling import pool, spread
from slotrec.tables.table import Pulled, Table

__all__ = [
    "Ledger",
    "Limits",
    "Lookup",
    "Pulled",
    "Rule",
    "Table",
    "TableGroup",
    "group_tables",
    "plan_lookup",
    "pool",
    "spread",
    "update_flat",
]
