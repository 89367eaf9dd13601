"""From files to batches: listing, splits, parsing, shuffling."""

from slotrec.data.files import DataFile, list_files
from slotrec.data.holdout import Holdout
from slotrec.data.layout import IdRule, Layout, Scoring, Table
from slotrec.data.order import Order, Position
from slotrec.data.source import Source
from slotrec.data.tally import Tally

__all__ = [
    "DataFile",
    "Holdout",
    "IdRule",
    "Layout",
    "Order",
    "Position",
    "Scoring",
    "Source",
    "Table",
    "Tally",
    "list_files",
]
