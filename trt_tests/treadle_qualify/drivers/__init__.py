"""One driver for each engine."""
