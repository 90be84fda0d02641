"""PyTorch models that predict a vector for each record: regression, and multi-label classification."""
