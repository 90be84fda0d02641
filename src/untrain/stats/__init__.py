"""Intervals, bounds and tests, on plain arrays."""
