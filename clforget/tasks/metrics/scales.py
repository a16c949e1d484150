"""Which scores can be averaged together, and a summary for those that cannot."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import geometric_mean, pstdev

from clforget.tasks.metrics.scores import INVERSE_SCALE, KL, UNIT_SCALE, Metric
from clforget.tasks.task import SHARED_HEAD, Example, Task

#: An error is in its targets' units. If two tasks' spreads differ by more than this factor, so do their units.
LARGEST_SPREAD_RATIO = 3
#: In a geometric mean, one score of 0 would hide all the others.
LEAST_SCORE = 0.01
LEAST_ERROR = 1e-12


@dataclass(frozen=True)
class Scale:
    """What a task's score is measured in."""

    name: str
    lower_is_better: bool = False
    #: The standard deviation of the targets, where the score is in their units.
    spread: float | None = None

    @classmethod
    def of(cls, task: Task, examples: Sequence[Example]) -> Scale:
        metric = task.metrics[0]
        # A shared head has one output, and so one unit.
        has_units = metric.form == "number" and metric.scale == metric.name and task.head != SHARED_HEAD
        spread = pstdev(float(example.target) for example in examples) if has_units and examples else None
        return cls(metric.scale, metric.lower_is_better or metric.scale == INVERSE_SCALE, spread)


def one_scale(scales: Iterable[Scale]) -> bool:
    """Whether a mean of scores on these means anything."""
    scales = list(scales)
    spreads = [scale.spread for scale in scales if scale.spread] or [1.0]
    alike = len({(scale.name, scale.lower_is_better) for scale in scales}) <= 1
    return alike and max(spreads) <= LARGEST_SPREAD_RATIO * min(spreads)


def scale_free(scores: Iterable[tuple[Metric, float]]) -> float:
    """The geometric mean, with errors inverted. It ranks models alike whatever the units of each score."""
    return geometric_mean(_as_factor(metric, value) for metric, value in scores)


def _as_factor(metric: Metric, value: float) -> float:
    if metric.name == KL:  # it starts at 0, and this is the share of each token's probability that is left
        return math.exp(-value)
    oriented = metric.oriented(value)
    if metric.scale != UNIT_SCALE and (oriented < 0 or metric.lower_is_better):
        return 1 / max(-oriented, LEAST_ERROR)
    return oriented if metric.scale == INVERSE_SCALE else max(oriented, LEAST_SCORE)
