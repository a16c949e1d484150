"""What a run leaves behind: checkpoints, the results file and MLflow runs."""
