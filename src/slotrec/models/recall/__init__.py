"""Models that find a few items among all."""
