"""Intervals over seeds and test examples, paired differences, and the examples behind them."""
