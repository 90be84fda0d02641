"""Training loops, and the user's `fit`."""
