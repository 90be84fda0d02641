"""`audit`: run the checks, and decide the verdict."""
