"""Ledger recording for the training loops of other libraries."""
