"""Models that search a tree of items."""
