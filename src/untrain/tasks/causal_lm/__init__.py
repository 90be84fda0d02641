"""The causal language modeling task."""
