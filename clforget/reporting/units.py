"""How scores and their intervals are written."""

from dataclasses import dataclass

from clforget.evidence.intervals import Estimate
from clforget.tasks.metrics import INVERSE_SCALE, SHARE_SCALES, UNIT_SCALE
from clforget.tracking.results import Results

MISSING = "–"
HEADINGS = {
    "average": "average",
    "learning": "learning",
    "forgetting": "forgetting",
    "forward_transfer": "forward",
    "robustness": "robustness",
}


@dataclass(frozen=True)
class Units:
    percent: bool

    @classmethod
    def of(cls, results: Results, metric: str = "average") -> "Units":
        """`metric` is a retention metric, or `score/<name>`."""
        if metric.startswith("score/"):
            return cls(results.scales[results.score_metrics[metric.removeprefix("score/")]] == UNIT_SCALE)
        return cls(all(results.scales[name] in SHARE_SCALES for name in results.score_metrics.values()))

    @property
    def factor(self) -> int:
        return 100 if self.percent else 1

    def number(self, value: float | None, *, signed: bool = False) -> str:
        return MISSING if value is None else f"{value * self.factor:{'+' * signed}z.{1 if self.percent else 3}f}"

    def interval(self, estimate: Estimate | None, *, signed: bool = False) -> str:
        if estimate is None:
            return MISSING
        return f"{self.number(estimate.mean, signed=signed)}±{self.number(estimate.margin)}"


def caption(results: Results) -> str:
    seeds = len({run.seed for run in results.runs})
    notes = ["scores in %" if Units.of(results).percent else "errors are negated, so a higher average is better"]
    if any(results.scales[name] == INVERSE_SCALE for name in results.score_metrics.values()):
        notes.append("perplexity enters as its inverse")
    covered = f"{seeds} seeds and the test examples" if seeds > 1 else "the test examples alone, with one seed"
    notes.append(f"± is a 95% interval over {covered}")
    if len({sum(run.strategy == other.strategy for other in results.runs) for run in results.runs}) > 1:
        notes.append("some strategies have fewer runs")
    return "; ".join(notes)
