"""Tasks, examples and batches, with their settings, labels and metrics."""
