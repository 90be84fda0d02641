"""Kinds of model that are unlearned by exact retraining alone. Each is registered in `tasks/registry.py`."""
