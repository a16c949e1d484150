"""Choosing a strategy's options on validation rows."""
