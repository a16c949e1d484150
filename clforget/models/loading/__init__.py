"""Reading checkpoints and adapters from a folder or the hub."""
