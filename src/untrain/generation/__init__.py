"""Sampling from a local model or a server."""
