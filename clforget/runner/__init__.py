"""Taking every strategy, seed and order through its tasks."""
