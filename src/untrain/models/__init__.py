"""Wrappers for classifiers and causal language models: copying, scoring, loading and saving them."""
