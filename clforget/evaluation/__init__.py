"""Predictions and scores of tasks and probes."""
