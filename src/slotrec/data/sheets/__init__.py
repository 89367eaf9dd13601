"""Tables as a dataset: CSV, Parquet and JSON Lines files, as blocks of rows."""

from slotrec.data.sheets.blocks import SheetBlocks, looked_at
from slotrec.data.sheets.splits import SheetSplits

__all__ = ["SheetBlocks", "SheetSplits", "looked_at"]
