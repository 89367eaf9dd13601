"""Models of how well two texts go together."""
