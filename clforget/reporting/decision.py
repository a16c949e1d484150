"""Which strategy to take, and how sure that is."""

from dataclasses import dataclass

from clforget.evidence.comparison import Comparison, Standing, compare
from clforget.evidence.intervals import NOT_DISTINGUISHABLE
from clforget.reporting.units import Units
from clforget.tracking.results import Results

MOST_NAMED = 4
#: A cheaper strategy is pointed out if it takes at most this share of the time.
MUCH_CHEAPER = 0.75


@dataclass(frozen=True)
class Decision:
    strategy: str
    confidence: str
    reasons: list[str]


def ranked(comparison: Comparison) -> list[Standing]:
    """The best final average first."""
    return sorted(comparison.standings.values(), key=lambda standing: -_mean(standing, "average"))


def decide(results: Results, comparison: Comparison) -> Decision:
    """By validation rows where there are any, so that the test rows remain a fair check of the choice."""
    standings, units = ranked(comparison), Units.of(results)
    validated = all(standing.validation_average is not None for standing in standings)
    best = max(standings, key=lambda standing: standing.validation_average or 0) if validated else standings[0]
    reasons = [f"Its final average on the test rows is {units.interval(best.estimates.get('average'))}."]
    if len(results.runs) < results.planned_runs:
        done = f"Only {len(results.runs)} of {results.planned_runs} runs finished"
        reasons.insert(0, f"{done}, so strategies, seeds or orders are missing. The same command goes on with them.")
    if len(standings) == 1:
        return Decision(best.strategy, "It is the only strategy that ran.", reasons)
    if validated:
        reasons.append("It was chosen by its average on validation rows, so the test rows check the choice.")
    else:
        reasons.append("Not every task has validation rows, so it was chosen on the test rows, which flatters it.")
    if gap := best.differences.get("average"):
        reasons.append(f"Against {comparison.baseline}: {units.interval(gap, signed=True)}, {gap.verdict}.")
    rivals = compare(results, baseline=best.strategy).standings
    gaps = {s.strategy: gap for s in standings if (gap := rivals[s.strategy].differences.get("average"))}
    level = [name for name, gap in gaps.items() if gap.verdict == NOT_DISTINGUISHABLE]
    ahead = [name for name, gap in gaps.items() if gap.low > 0]
    seeds = min((gap.seeds for gap in gaps.values()), default=1)
    if ahead:
        confidence = f"Doubtful: on the test rows it is behind {_listed(ahead)}."
    elif level:
        confidence = f"Not sure: it is {NOT_DISTINGUISHABLE} from {_listed(level)}."
    else:
        confidence = f"{'Likely' if seeds == 1 else 'Clear'}: it is ahead of all others by more than the interval."
    if seeds < 3:
        few = "One seed cannot" if seeds == 1 else "Two seeds hardly"
        reasons.append(f"{few} show how much training varies. Run again with --seeds 0,1,2.")
    quickest = min((rivals[name] for name in level), key=lambda standing: standing.train_seconds, default=best)
    if quickest.train_seconds < MUCH_CHEAPER * best.train_seconds:
        share = quickest.train_seconds / best.train_seconds
        reasons.append(f"{quickest.strategy} is {NOT_DISTINGUISHABLE} from it, in {share:.0%} of the time.")
    if change := best.estimates.get("robustness"):
        gentler = [n for n, rival in rivals.items() if (gap := rival.differences.get("robustness")) and gap.low > 0]
        others = f" They are kept better by {_listed(gentler)}." if gentler else ""
        reasons.append(f"The probes' scores change by {units.interval(change, signed=True)}.{others}")
    return Decision(best.strategy, confidence, reasons)


def pareto_front(points: dict[int, tuple[float, float]]) -> list[int]:
    """Of strategies' (learning, forgetting): those that no other beats on one without losing on the other."""
    front = [
        name
        for name, own in points.items()
        if not any(other != own and other[0] >= own[0] and other[1] <= own[1] for other in points.values())
    ]
    return sorted(front, key=points.__getitem__)


def _mean(standing: Standing, metric: str) -> float:
    return standing.estimates[metric].mean if metric in standing.estimates else float("-inf")


def _listed(names: list[str]) -> str:
    if len(names) > MOST_NAMED:
        names = [*names[: MOST_NAMED - 1], f"{len(names) - MOST_NAMED + 1} others"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
