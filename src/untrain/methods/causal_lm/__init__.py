"""Unlearning methods for causal language models."""
