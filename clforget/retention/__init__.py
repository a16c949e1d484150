"""Scoring tasks and probes, and summing up what was retained."""
