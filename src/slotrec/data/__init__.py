"""From files to batches: listing, splits, parsing, shuffling."""

from slotrec.data.files import DataFile, list_files
from slotrec.data.layout import IdRule, Layout
from slotrec.data.source import Order, Position, Reading, Source
from slotrec.data.tally import Tally

__all__ = ["DataFile", "IdRule", "Layout", "Order", "Position", "Reading", "Source", "Tally", "list_files"]
