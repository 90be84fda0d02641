"""Reading and writing tables, without torch."""
