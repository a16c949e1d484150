"""Measures of where a model has changed."""
