"""A queue of deletion requests, each batch of which is one call of `forget`."""
