"""Tests that any strategy can be put through, on tiny models that are built on the spot."""

from clforget.testing.contract import StrategyContract, check_strategy
from clforget.testing.trial import Trial, train

__all__ = ["StrategyContract", "Trial", "check_strategy", "train"]
