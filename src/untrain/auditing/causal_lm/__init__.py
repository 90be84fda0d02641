"""The audit checks for causal language models."""
