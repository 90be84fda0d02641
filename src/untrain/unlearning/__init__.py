"""`forget`, `compare_methods` and sharded training."""
