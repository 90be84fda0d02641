"""Detect what the original model has learned from other data than `train`, which retraining would drop."""
