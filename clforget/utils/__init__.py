"""Helpers that know nothing of continual learning."""
