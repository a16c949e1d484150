"""A strategy's single runs. One of them is the model that ships, and a mean hides how far they differ."""

from typing import NamedTuple

from clforget.reporting.stats.comparison import Comparison, Standing
from clforget.tasks.metrics.scales import one_scale
from clforget.tracking.results import Results, RunResult

VALIDATION = "validation_average"


class WorstTask(NamedTuple):
    name: str
    #: Its score just after it was trained, and at the end.
    learnt: float | None
    final: float


def run_to_ship(results: Results, standing: Standing) -> RunResult:
    """The best on validation rows. Without those it is the first, since test rows must not choose."""
    first = standing.runs[0]
    runs = [run for run in standing.runs if run.order == first.order or not results.independent]
    if any(run.metrics.get(VALIDATION) is None for run in runs):
        return first
    return max(runs, key=lambda run: run.metrics[VALIDATION] or 0.0)


def worst_task(comparison: Comparison, run: RunResult) -> WorstTask | None:
    """The one with the worst final score. Scores on different scales have none."""
    ends = {name: end for name in run.order if (end := run.scores.get(name, [None])[-1]) is not None}
    if not ends or not one_scale(comparison.scales[name] for name in ends):
        return None
    name = min(ends, key=lambda name: -ends[name] if comparison.scales[name].lower_is_better else ends[name])
    return WorstTask(name, run.scores[name][run.order.index(name) + 1], ends[name])
