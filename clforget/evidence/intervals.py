"""95% intervals that allow for both the seeds and the sample of test examples. docs/evidence.md derives them."""

import math
from dataclasses import dataclass

import numpy as np

CONFIDENCE = 0.95
NOT_DISTINGUISHABLE = "not distinguishable"


@dataclass(frozen=True)
class Estimate:
    """A mean, and half the width of its 95% interval. With one seed, that covers the test examples alone."""

    mean: float
    margin: float
    #: 0 in an audit, where no training is in question.
    seeds: int

    @property
    def low(self) -> float:
        return self.mean - self.margin

    @property
    def high(self) -> float:
        return self.mean + self.margin

    @property
    def verdict(self) -> str:
        """Of a difference: "higher" or "lower", followed by " with one seed" if so, or "not distinguishable"."""
        if self.low <= 0 <= self.high:
            return NOT_DISTINGUISHABLE
        return ("higher" if self.mean > 0 else "lower") + " with one seed" * (self.seeds == 1)


def estimate(values: np.ndarray, examples: int) -> Estimate:
    """A row of `values` is a seed: its value on all test examples, and then without each group of them.

    `examples` is the size of the smallest test set.
    """
    whole, replicates = values[:, 0], values[:, 1:]
    seeds, groups = replicates.shape
    mean_replicates = replicates.mean(0)
    by_examples, t_examples = _jackknife_variance(mean_replicates), _t(min(groups, examples) - 1)
    squared = t_examples**2 * by_examples
    if seeds > 1:
        # Seeds differ partly by which examples each gets right. That part is in both variances, and counts once.
        in_both = _jackknife_variance(replicates - mean_replicates).sum() / (seeds - 1) / seeds
        by_seeds = whole.var(ddof=1) / seeds
        squared = max(squared, _t(seeds - 1) ** 2 * by_seeds + t_examples**2 * max(0.0, by_examples - in_both))
    return Estimate(float(whole.mean()), math.sqrt(squared), seeds)


def _jackknife_variance(replicates: np.ndarray) -> np.ndarray:
    return (replicates.shape[-1] - 1) * replicates.var(-1)


def _t(degrees_of_freedom: int) -> float:
    from scipy.special import stdtrit  # slow to import, and listing needs none of it

    return float(stdtrit(max(1, degrees_of_freedom), (1 + CONFIDENCE) / 2))
