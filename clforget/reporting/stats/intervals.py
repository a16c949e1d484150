"""95% intervals that allow for the seeds and the sample of test examples. docs/reference/metrics.md derives them."""

import math
from dataclasses import dataclass

import numpy as np

from clforget.tasks.metrics.scores import SHARES, UNIT_SCALE

CONFIDENCE = 0.95
NOT_DISTINGUISHABLE = "not distinguishable"

#: The least and the most that a value can be.
Bounds = tuple[float, float]


@dataclass(frozen=True)
class Estimate:
    """A mean, and half the width of its 95% interval. With one seed, that covers the test examples alone."""

    mean: float
    margin: float
    #: 0 in an audit, where no training is in question.
    seeds: int
    #: The interval ends there, if it would go further.
    bounds: Bounds | None = None

    @property
    def low(self) -> float:
        return max(self.mean - self.margin, self.bounds[0] if self.bounds else -math.inf)

    @property
    def high(self) -> float:
        return min(self.mean + self.margin, self.bounds[1] if self.bounds else math.inf)

    @property
    def is_clipped(self) -> bool:
        return (self.low, self.high) != (self.mean - self.margin, self.mean + self.margin)

    @property
    def side(self) -> str:
        """Of a difference: "higher", "lower" or "not distinguishable"."""
        if self.low <= 0 <= self.high:
            return NOT_DISTINGUISHABLE
        return "higher" if self.mean > 0 else "lower"

    @property
    def verdict(self) -> str:
        """`side`, where "higher" and "lower" are followed by " with one seed" if only one ran."""
        return self.side + " with one seed" * (self.seeds == 1 and self.side != NOT_DISTINGUISHABLE)


def estimate(values: np.ndarray, examples: float, bounds: Bounds | None = None) -> Estimate:
    """A row of `values` is a seed: its value on all test examples, and then without each group of them.

    `examples` is the number of test rows. Where their weights differ, it is the inverse of the largest weight.
    """
    whole, replicates = values[:, 0], values[:, 1:]
    mean, (seeds, groups) = float(whole.mean()), replicates.shape
    mean_replicates = replicates.mean(0)
    # Rows fall into groups by chance, so both the few rows and the few groups make the variance less sure.
    t_examples = _t(1 / (1 / (groups - 1) + 1 / max(1, examples - 1)))
    by_examples = _jackknife_variance(mean_replicates)
    squared = t_examples**2 * by_examples
    if seeds > 1:
        # Seeds differ partly by which examples each gets right. That part is in both variances, and counts once.
        in_both = _jackknife_variance(replicates - mean_replicates).sum() / (seeds - 1) / seeds
        by_seeds = whole.var(ddof=1) / seeds
        squared = max(squared, _t(seeds - 1) ** 2 * by_seeds + t_examples**2 * max(0.0, by_examples - in_both))
    if bounds is None or not bounds[0] <= mean <= bounds[1]:
        return Estimate(mean, math.sqrt(squared) if examples > 1 else math.inf, seeds)
    # No variance shows a kind of row that the sample missed. This is the largest share that it may have missed.
    missed = 1 - ((1 - CONFIDENCE) / 2) ** (1 / max(1, examples))
    reach = max(mean - bounds[0], bounds[1] - mean)
    return Estimate(mean, min(reach, math.sqrt(squared + (missed * reach) ** 2)), seeds, bounds)


def of_difference(bounds: Bounds | None) -> Bounds | None:
    return bounds and (bounds[0] - bounds[1], bounds[1] - bounds[0])


def score_bounds(metric: str, scale: str) -> Bounds | None:
    return (0 if metric in SHARES else -1, 1) if scale == UNIT_SCALE else None


def _jackknife_variance(replicates: np.ndarray) -> np.ndarray:
    return (replicates.shape[-1] - 1) * replicates.var(-1)


def _t(degrees_of_freedom: float) -> float:
    from scipy.special import stdtrit  # slow to import, and listing needs none of it

    return float(stdtrit(max(1, degrees_of_freedom), (1 + CONFIDENCE) / 2))
