"""How scores and their intervals are written."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from clforget.reporting.stats.comparison import Standing, probes_of, tasks_of
from clforget.reporting.stats.intervals import Estimate
from clforget.reporting.stats.shared_head import INCREMENTAL, OVERALL
from clforget.tasks.metrics.retention import OF_PROBES
from clforget.tasks.metrics.scores import INVERSE_SCALE, UNIT_SCALE
from clforget.tracking.results import Results

MISSING = "–"
HEADINGS = {
    "average": "average",
    OVERALL: "overall",
    INCREMENTAL: "incremental",
    "learning": "learning",
    "forgetting": "forgetting",
    "forward_transfer": "forward",
    "robustness": "robustness",
}
#: For each cost of a `Standing`: its heading, the unit that it is shown in, and its decimals.
COSTS = {
    "train_seconds": ("training (s)", 1, 0),
    "peak_bytes": ("peak memory (MB)", 1e6, 0),
    "state_bytes": ("stored (MB)", 1e6, 2),
    "trainable_parameters": ("trained weights", 1, 0),
}
MOST_NAMED = 4
#: A mean of scores on these is shown in %.
PERCENT_SCALES = (UNIT_SCALE, INVERSE_SCALE)


@dataclass(frozen=True)
class ScoreFormat:
    percent: bool

    @classmethod
    def of(cls, results: Results, metric: str = "average") -> "ScoreFormat":
        """`metric` is a retention metric, `score/<name>` or `change/<name>`."""
        if metric in (OVERALL, INCREMENTAL):
            return cls(True)
        if name := metric.partition("/")[2]:
            return cls(results.scales[results.score_metrics[name]] == UNIT_SCALE)
        names = (probes_of if metric in OF_PROBES else tasks_of)(results.runs)
        return cls(all(results.scales[results.score_metrics[name]] in PERCENT_SCALES for name in names))

    @property
    def factor(self) -> int:
        return 100 if self.percent else 1

    def number(self, value: float | None, *, signed: bool = False) -> str:
        if value is None or math.isinf(value):
            return MISSING if value is None else "∞"
        return f"{value * self.factor:{'+' * signed}z.{1 if self.percent else 3}f}"

    def interval(self, estimate: Estimate | None, *, signed: bool = False) -> str:
        if estimate is None:
            return MISSING
        return f"{self.number(estimate.mean, signed=signed)}±{self.number(estimate.margin)}"


def metrics_of(standings: Sequence[Standing]) -> list[str]:
    """The columns of a table. A metric that no strategy has gets none, and the caveats say why."""
    return [name for name in HEADINGS if any(name in own.estimates for own in standings)]


def metric_label(results: Results, metric: str) -> str:
    """A score's name, with its unit."""
    return metric + " (%)" * (results.scales[metric] == UNIT_SCALE)


def cost_of(standing: Standing, cost: str) -> str:
    _, unit, decimals = COSTS[cost]
    return f"{getattr(standing, cost) / unit:,.{decimals}f}"


def listed(names: Sequence[str]) -> str:
    if len(names) > MOST_NAMED:
        names = [*names[: MOST_NAMED - 1], f"{len(names) - MOST_NAMED + 1} others"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
