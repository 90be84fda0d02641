"""Parallel execution: local worker processes, Ray clusters, and data-parallel process groups."""
