"""Which strategy to take, and how sure that is."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from clforget.reporting.captions import shortfalls
from clforget.reporting.formatting import ScoreFormat, listed
from clforget.reporting.stats.comparison import Comparison, Standing, compare, probes_of, tasks_of
from clforget.reporting.stats.intervals import NOT_DISTINGUISHABLE, Estimate
from clforget.reporting.stats.shared_head import OVERALL
from clforget.tasks.metrics.retention import mean_of_all
from clforget.tasks.metrics.scores import KL, NOTABLE_DRIFT
from clforget.tracking.results import Results

#: A cheaper strategy is pointed out if it takes at most this share of the time.
MUCH_CHEAPER = 0.75
#: A task or a probe is lost if less than this share of its score is left.
LEAST_KEPT = 0.75


@dataclass(frozen=True)
class Decision:
    #: None if the evidence names no winner.
    strategy: str | None
    confidence: str
    reasons: list[str] = field(default_factory=list)
    #: The winner and the others that could have been, the best first.
    candidates: list[Standing] = field(default_factory=list)


def ranked(comparison: Comparison) -> list[Standing]:
    """The best first, and those that failed somewhere last. Of equals, one that keeps no examples comes first."""
    metric = OVERALL if _golden(comparison) else "average"

    def place(standing: Standing) -> tuple[bool, float, bool]:
        found = standing.estimates.get(metric)
        return standing.strategy in comparison.failures, -found.mean if found else float("inf"), standing.keeps_examples

    return sorted(comparison.standings.values(), key=place)


def decide(results: Results, comparison: Comparison) -> Decision:
    """By validation rows where there are any, so that the test rows remain a fair check of the choice."""
    if any(shortfalls(results, comparison)):
        return Decision(None, "The evidence is partial.")
    if not (finished := [own for own in ranked(comparison) if own.strategy not in comparison.failures]):
        return Decision(None, "Every strategy failed in some of its runs.")
    lost = {own.strategy: names for own in finished if (names := _lost_classes(own))}
    passed_over = [
        f"{name} cannot win: it lost the head's earlier classes in {listed(own)}." for name, own in lost.items()
    ]
    if not (candidates := [own for own in finished if own.strategy not in lost]):
        return Decision(None, "No strategy kept the classes that the head came with.", passed_over)
    criteria = _criteria(results, comparison, candidates)
    merits = {own.strategy: [_validated(comparison, own, metric) for metric in criteria] for own in candidates}
    if not (validated := all(None not in own for own in merits.values())):
        merits = {s.strategy: [_sign(comparison, m) * s.estimates[m].mean for m in criteria] for s in candidates}
    tops = [max(column) for column in zip(*merits.values(), strict=True)]
    candidates.sort(
        key=lambda own: merits[own.strategy] if len(criteria) == 1 else merits[own.strategy] == tops, reverse=True
    )
    if merits[(best := candidates[0]).strategy] != tops:
        leaders = [
            f"{listed([name for name, own in merits.items() if own[place] == top])} leads on {_named(metric)}."
            for place, (metric, top) in enumerate(zip(criteria, tops, strict=True))
        ]
        return Decision(None, "The scores cannot be averaged, and no strategy leads on all.", leaders + passed_over)
    if steadier := _as_good_without_drift(results, comparison, candidates, criteria):
        passed_over.append(f"{best.strategy} does no worse on the tasks, but it has drifted from the base model.")
        candidates.sort(key=lambda own: own is not steadier)
        best = steadier
    reasons = list(_results_of(results, best, criteria))
    if len(candidates) == 1:
        alone = len(comparison.standings | comparison.failures) == 1
        confidence = "It is the only strategy that ran." if alone else "It is the only strategy left to choose from."
    else:
        confidence, more = _against_rivals(results, comparison, candidates, criteria)
        reasons += [
            "It was chosen on validation rows, so the test rows check the choice."
            if validated
            else "For lack of validation rows it was chosen on the test rows, so its scores may be a little high.",
            *more,
        ]
    if harmed := _forgotten(comparison, best):
        confidence += f" But it forgot much of {listed(harmed)}."
    return Decision(best.strategy, confidence, reasons + passed_over, candidates)


def pareto_front(points: dict[int, tuple[float, float]]) -> list[int]:
    """Of strategies' (learning, forgetting): those that no other beats on one without losing on the other."""
    front = [
        name
        for name, own in points.items()
        if not any(other != own and other[0] >= own[0] and other[1] <= own[1] for other in points.values())
    ]
    return sorted(front, key=points.__getitem__)


def _criteria(results: Results, comparison: Comparison, candidates: Sequence[Standing]) -> list[str]:
    """The winner has the best mean on each of these."""
    tasks = tasks_of(results.runs)
    if _golden(comparison) and all(OVERALL in own.estimates for own in candidates):
        return [OVERALL, *(f"score/{name}" for name in tasks if name not in comparison.one_head)]
    return ["average"] if all("average" in own.estimates for own in candidates) else [f"score/{n}" for n in tasks]


def _validated(comparison: Comparison, standing: Standing, metric: str) -> float | None:
    """The metric on validation rows, with higher meaning better."""
    if metric == "average":
        return standing.validation_average
    name = metric.partition("/")[2]
    mean = mean_of_all(run.validation_scores.get(name) for run in standing.runs if name in run.order)
    return mean and _sign(comparison, metric) * mean


def _as_good_without_drift(
    results: Results, comparison: Comparison, candidates: Sequence[Standing], criteria: Sequence[str]
) -> Standing | None:
    """If the first candidate has drifted notably: the best that has not, and whose tasks' scores are level with its."""

    def drifted(standing: Standing) -> bool:
        return any(comparison.scales[name].name == KL for name in _forgotten(comparison, standing))

    if not drifted(candidates[0]):
        return None
    against = compare(results, baseline=candidates[0].strategy).standings
    for own in (own for own in candidates if not drifted(own)):
        gaps = against[own.strategy].differences
        if all(metric in gaps and _sign(comparison, metric) * _side(gaps[metric]) >= 0 for metric in criteria):
            return own
    return None


def _against_rivals(
    results: Results, comparison: Comparison, candidates: Sequence[Standing], criteria: Sequence[str]
) -> tuple[str, list[str]]:
    best, reasons = candidates[0], []
    against = compare(results, baseline=best.strategy).standings
    rivals = [against[own.strategy] for own in candidates[1:]]

    def leads(rival: Standing, metrics: Sequence[str]) -> set[int]:
        return {_sign(comparison, m) * _side(rival.differences[m]) for m in metrics if m in rival.differences}

    ahead = [rival.strategy for rival in rivals if 1 in leads(rival, [*criteria, OVERALL])]
    level = [rival for rival in rivals if leads(rival, criteria) == {0}]
    seeds = len({run.seed for run in best.runs})
    if ahead:
        confidence = f"Doubtful: on the test rows it is behind {listed(ahead)}."
    elif level:
        confidence = f"Not sure: it is {NOT_DISTINGUISHABLE} from {listed([rival.strategy for rival in level])}."
    else:
        others = "all others" if len(candidates) == len(against | comparison.failures) else "the other candidates"
        confidence = f"{'Likely' if seeds == 1 else 'Clear'}: it is ahead of {others} by more than the interval."
    if len(criteria) == 1 and (gap := best.differences.get(criteria[0])):
        written = ScoreFormat.of(results, criteria[0]).interval(gap, signed=True)
        reasons.append(f"Against {comparison.baseline}, on {_named(criteria[0])}: {written}, {gap.side}.")
    if seeds < 3:
        few = "One seed cannot" if seeds == 1 else "Two seeds hardly"
        reasons.append(f"{few} show how much training varies. Run again with --seeds 0,1,2.")
    quickest = min(level, key=lambda standing: standing.train_seconds, default=best)
    if quickest.train_seconds < MUCH_CHEAPER * best.train_seconds:
        share = quickest.train_seconds / best.train_seconds
        reasons.append(f"{quickest.strategy} is {NOT_DISTINGUISHABLE} from it, in {share:.0%} of the time.")
    of_probes = ["robustness"] if "robustness" in best.estimates else [f"score/{n}" for n in probes_of(best.runs)]
    if gentler := [rival.strategy for rival in rivals if 1 in leads(rival, of_probes)]:
        reasons.append(f"The probes are kept better by {listed(gentler)}.")
    return confidence, reasons


def _results_of(results: Results, best: Standing, criteria: Sequence[str]) -> Iterator[str]:
    def written(metric: str) -> str:
        return ScoreFormat.of(results, metric).interval(best.estimates[metric], signed=metric.startswith("change/"))

    shown = [metric for metric in dict.fromkeys([*criteria, OVERALL, "forgetting"]) if metric in best.estimates]
    yield f"On the test rows it ends with {listed([f'{written(metric)} for {_named(metric)}' for metric in shown])}."
    changes = [
        f"{name}'s {results.score_metrics[name]} by {written(f'change/{name}')}"
        for name in probes_of(best.runs)
        if f"change/{name}" in best.estimates
    ]
    if changes:
        yield f"Against the base model, it changes {listed(changes)}."


def _lost_classes(standing: Standing) -> list[str]:
    return [name for name, (base, final) in standing.earlier_classes.items() if final < LEAST_KEPT * base]


def _forgotten(comparison: Comparison, standing: Standing) -> list[str]:
    """A task's final score is set against its score when it was learnt, and a probe's against the base model's."""
    lost = []
    for name in comparison.scales:
        ends = [
            (series[run.order.index(name) + 1 if name in run.order else 0], series[-1])
            for run in standing.runs
            if (series := run.scores.get(name))
        ]
        if known := [(base, final) for base, final in ends if base is not None and final is not None]:
            base, final = map(fmean, zip(*known, strict=True))
            less, more = (base, final) if comparison.scales[name].lower_is_better else (final, base)
            is_drift = comparison.scales[name].name == KL
            lost += [name] * (final > NOTABLE_DRIFT if is_drift else more > 0 and less < LEAST_KEPT * more)
    return lost


def _golden(comparison: Comparison) -> list[str]:
    """The probes that hold the classes that the one head came with."""
    tasks = tasks_of([run for standing in comparison.standings.values() for run in standing.runs])
    return [name for name in comparison.one_head if name not in tasks]


def _sign(comparison: Comparison, metric: str) -> int:
    name = metric.partition("/")[2]
    return -1 if name and comparison.scales[name].lower_is_better else 1


def _side(gap: Estimate) -> int:
    return (gap.low > 0) - (gap.high < 0)


def _named(metric: str) -> str:
    return metric.partition("/")[2] or {"average": "the average", OVERALL: "the overall accuracy"}.get(metric, metric)
