"""Attempts to tell that a model was trained on some records."""
