"""Receipts, lineage, verification and purging."""
