"""The audit checks for classifiers."""
