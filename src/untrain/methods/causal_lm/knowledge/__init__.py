"""Remove what a language model knows without its training data (docs/pretrained-knowledge.md)."""
