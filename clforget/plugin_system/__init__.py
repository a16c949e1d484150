"""Finding plugins, checking them, and reading the text that names a strategy."""
