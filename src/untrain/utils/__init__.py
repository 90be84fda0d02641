"""File output, seeding, progress and text helpers."""
