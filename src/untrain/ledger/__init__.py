"""The ledger: a log of the records, weight deltas and checkpoints of a training run."""
