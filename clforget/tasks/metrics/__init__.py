"""Scores of one task, and the retention metrics over a sequence."""
