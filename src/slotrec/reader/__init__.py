"""Running ahead of a consumer, in order."""

from slotrec.reader.ahead import ordered_map, prefetch

__all__ = ["ordered_map", "prefetch"]
