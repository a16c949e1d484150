"""What the retention curves have in common, in the plot and in the report: their series, labels and ranges."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import ScaledTranslation, Transform

from clforget.reporting.formatting import metric_label
from clforget.tasks.metrics.scores import UNIT_SCALE
from clforget.tracking.results import Results, RunResult

SEEN = "all classes seen so far"
MOST_NAMED_TICKS = 10
#: An axis in % spans at least this many points, so that noise does not fill a panel.
LEAST_SPAN = 10.0
MARGIN = 0.06
MOST_SIDEWAYS = 16

Key = TypeVar("Key")


def series_of(runs: Sequence[RunResult], name: str | None) -> np.ndarray:
    """A row for each run, with the task's or probe's scores, or without a name the accuracy on the classes seen."""
    rows = [run.seen_accuracy if name is None else run.scores.get(name) for run in runs]
    return np.array([row or [None] * (len(run.order) + 1) for row, run in zip(rows, runs, strict=True)], dtype=float)


def with_one_order(strategies: Mapping[Key, Sequence[RunResult]]) -> dict[Key, list[RunResult]]:
    """Runs that were resumed from several checkpoints can share an order's name, and differ in their tasks."""
    order = every_run(strategies)[0].order
    return {key: same for key, own in strategies.items() if (same := [run for run in own if run.order == order])}


def every_run(strategies: Mapping[Any, Sequence[RunResult]]) -> list[RunResult]:
    return [run for runs in strategies.values() for run in runs]


def scored_names(runs: Sequence[RunResult]) -> list[str | None]:
    """What has a score to draw, of runs with one order. None stands for the accuracy on the classes seen so far."""
    names = [name for name in [None, *runs[0].scores] if not np.isnan(series_of(runs, name)).all()]
    return names or [runs[0].order[-1]]  # a figure needs one panel


def has_base_scores(runs: Sequence[RunResult]) -> bool:
    return any(series[0] is not None for run in runs for series in run.scores.values())


def mark_steps(axes: Axes, name: str | None, runs: Sequence[RunResult], ticks: Sequence[str], **style: Any) -> None:
    """`ticks` name the tasks. All panels of an order start alike: at the base model, if it has a score in any."""
    order, first = runs[0].order, int(not has_base_scores(runs))
    if name is not None and name in order:
        axes.axvspan(order.index(name) + 0.75, order.index(name) + 1.25, color="0.92", zorder=0)
    if len(order) <= MOST_NAMED_TICKS:
        axes.set_xticks(range(first, len(order) + 1), ["base model", *ticks][first:], rotation=30, ha="right", **style)
    axes.set_xlim(first - 0.3, len(order) + 0.3)


class ScoreAxes:
    """All panels in % have one range, so that equal drops look equal. Any other range includes 0."""

    def __init__(self, results: Results) -> None:
        self._results = results
        self._values: dict[str | None, list[float]] = defaultdict(list)
        for run in results.runs:
            for name, series in [(None, run.seen_accuracy), *run.scores.items()]:
                self._values[self._group(name)] += [self.factor(name) * own for own in series if own is not None]

    def factor(self, name: str | None) -> int:
        return 100 if self._group(name) is None else 1

    def label(self, name: str | None) -> str:
        return "accuracy (%)" if name is None else metric_label(self._results, self._results.score_metrics[name])

    def limits(self, name: str | None) -> tuple[float, float]:
        values = [value for value in self._values[self._group(name)] if np.isfinite(value)] or [0.0]
        return widened(values, LEAST_SPAN, 100) if self._group(name) is None else widened([0.0, *values], 1e-9)

    def _group(self, name: str | None) -> str | None:
        results = self._results
        return None if name is None or results.scales[results.score_metrics[name]] == UNIT_SCALE else name


def widened(values: Sequence[float], least_span: float, top: float = np.inf) -> tuple[float, float]:
    """A range of at least `least_span`, which is not widened past `top`, and a margin."""
    span = max(np.ptp(values), least_span)
    high = max(*values, min(top, (min(values) + max(values) + span) / 2))
    return high - span - MARGIN * span, high + MARGIN * span


def side_by_side(axes: Axes, position: int, count: int) -> Transform:
    """Moves one of `count` curves a few points sideways, so that equal scores do not hide each other."""
    points = (position - (count - 1) / 2) * min(4, MOST_SIDEWAYS / count)
    return axes.transData + ScaledTranslation(points / 72, 0, axes.figure.dpi_scale_trans)
