"""All that exists only for PaddleRec's users. Reader processes import this package, so it imports nothing."""
