"""What counts as a leak: probes, scorers, and the quality of answers."""
