"""`slotrec report`: what a model does on labelled rows, as one HTML page."""

from slotrec.report.facts import gather
from slotrec.report.page import page_of

__all__ = ["gather", "page_of"]
