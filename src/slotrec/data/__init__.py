"""From files to batches: listing, splits, parsing, shuffling."""

from slotrec.data.files import DataFile, list_files
from slotrec.data.layout import Holdout, IdRule, Layout, Scoring, Table
from slotrec.data.source import Order, Position, Reading, Source
from slotrec.data.tally import Tally

__all__ = [
    "DataFile",
    "Holdout",
    "IdRule",
    "Layout",
    "Order",
    "Position",
    "Reading",
    "Scoring",
    "Source",
    "Table",
    "Tally",
    "list_files",
]
