"""Data valuation: the contribution of each training row to a model. Only `influence` imports torch."""
