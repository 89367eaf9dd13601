"""Models with an output for each of several labels."""
