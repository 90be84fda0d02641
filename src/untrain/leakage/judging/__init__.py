"""Models that judge the answers of a leakage measurement."""
