"""Interaction logs, sessions and plain text as rows, with no reader of the user's."""

from slotrec.data.logs.sequences import SequenceRows
from slotrec.data.logs.words import TextRows

__all__ = ["SequenceRows", "TextRows"]
