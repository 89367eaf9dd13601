"""A bundle behind HTTP. It needs no torch."""
