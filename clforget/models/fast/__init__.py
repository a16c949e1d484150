"""Shortcuts that change how torch or transformers computes something."""
