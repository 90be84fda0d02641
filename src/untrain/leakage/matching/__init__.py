"""Find a keyword in an answer, whichever way the answer writes it."""
