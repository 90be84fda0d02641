"""Data-quality diagnostics for a training set, and a search for fixes. No module here imports torch."""
