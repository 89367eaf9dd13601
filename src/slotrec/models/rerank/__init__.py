"""Models of a whole list as it is shown."""
