"""Error analysis of a classifier from its labels and predictions. No module here imports torch."""
