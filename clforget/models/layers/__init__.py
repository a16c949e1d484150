"""Finding a model's layers, reading what passes through them, and merging their adapters."""
