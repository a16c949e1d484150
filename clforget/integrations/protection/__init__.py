"""Strategies in a training loop that is not ours: a `Trainer`, or a plain PyTorch loop."""
