"""Logging to MLflow, through an outbox on disk."""
