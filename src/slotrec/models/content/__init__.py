"""Models that give a text its classes or tags."""
