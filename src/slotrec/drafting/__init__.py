"""`slotrec init`: a config from a look at the data."""

from slotrec.drafting.config import draft
from slotrec.drafting.wishes import Wishes

__all__ = ["Wishes", "draft"]
