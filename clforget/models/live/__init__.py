"""The model in a user's own training loop, seen as one of ours. A view shares its modules, and copies no weight."""
