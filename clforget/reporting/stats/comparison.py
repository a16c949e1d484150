"""Strategies side by side: means over seeds and orders, and differences that are paired by seed, order and example."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from clforget.errors import UserError
from clforget.reporting.stats.evidence_file import Evidence, read_evidence
from clforget.reporting.stats.intervals import Bounds, Estimate, estimate, of_difference, score_bounds
from clforget.reporting.stats.shared_head import INCREMENTAL, OVERALL
from clforget.tasks.metrics.retention import OF_PROBES, OF_TASKS, mean_of_all
from clforget.tasks.metrics.scales import Scale, one_scale
from clforget.tracking.results import Results, RunResult

#: For each seed, a metric's value on all test examples and then without each group of them.
BySeed = dict[int, np.ndarray]


@dataclass(frozen=True)
class Standing:
    """One strategy, over those of its runs that finished."""

    strategy: str
    #: By retention metric, each final score as `score/<name>`, and each probe's change as `change/<name>`.
    estimates: dict[str, Estimate]
    #: The same, less the baseline's. The baseline has none.
    differences: dict[str, Estimate]
    validation_average: float | None
    #: The mean for one sequence. The times of independent tasks are added.
    train_seconds: float
    peak_bytes: int
    state_bytes: int
    trainable_parameters: int
    runs: list[RunResult] = field(repr=False)
    #: For each golden probe: the base model's accuracy and the final one, on the classes that the head came with.
    earlier_classes: dict[str, list[float]] = field(repr=False)
    #: For each of `estimates`: each seed's value, which is its mean over the orders.
    by_seed: dict[str, dict[int, float]] = field(repr=False)

    @property
    def keeps_examples(self) -> bool:
        return any(run.keeps_examples for run in self.runs)


@dataclass(frozen=True)
class Comparison:
    """What `clforget.compare` returns. `standings` are by strategy, in the order of the runs."""

    baseline: str
    orders: list[str]
    standings: dict[str, Standing]
    #: The runs that failed, by strategy. One that never finished has no standing.
    failures: dict[str, list[dict[str, Any]]]
    #: By task and probe.
    scales: dict[str, Scale]
    #: The tasks and golden probes that count towards the overall accuracy.
    one_head: list[str]


def compare(results: Results | str | Path, *, baseline: str | None = None) -> Comparison:
    """Each strategy's means with their 95% intervals, and its paired differences from `baseline`.

    Args:
        results: what `run` returned, or the folder that it wrote to.
        baseline: one of the strategies; by default the first.
    """
    if not isinstance(results, Results):
        results = Results.load(results)
    if not results.runs:
        raise UserError(f"no run in {results.folder} finished, so there is nothing to compare.")
    failures = defaultdict(list)
    for failure in results.failed:
        failures[failure["strategy"]].append(failure)
    orders = _common_orders([run for run in results.runs if run.strategy not in failures] or results.runs)
    compared = [run for run in results.runs if run.order_name in orders]
    candidates = results.runs if baseline is None else results.select(baseline)
    baseline = next((run for run in candidates if run.order_name in orders), candidates[0]).strategy
    runs: dict[str, list[RunResult]] = defaultdict(list)
    for run in compared:
        runs[run.strategy].append(run)
    evidence = {run.evidence: read_evidence(results, run) for run in compared}
    scales = {name: scale for kept in evidence.values() for name, scale in kept.scales.items()}
    withheld = _withheld(results, compared, scales)
    values = {strategy: _by_metric(own, len(orders), evidence, withheld) for strategy, own in runs.items()}

    def estimated(metric: str, rows: Sequence[np.ndarray], *, is_difference: bool = False) -> Estimate:
        examples = min(kept.examples[metric] for kept in evidence.values() if metric in kept.examples)
        bounds = _bounds(results, metric)
        return estimate(np.array(rows), examples, of_difference(bounds) if is_difference else bounds)

    standings = {}
    for strategy, own in runs.items():
        theirs = values.get(baseline, {}) if strategy != baseline else {}
        paired = {
            metric: [row - theirs[metric][seed] for seed, row in seeds.items() if seed in theirs.get(metric, {})]
            for metric, seeds in values[strategy].items()
        }
        earlier = defaultdict(list)
        for run in own:
            for name, ends in evidence[run.evidence].earlier_classes.items():
                earlier[name].append(ends)
        validated = mean_of_all(run.metrics.get("validation_average") for run in own)
        standings[strategy] = Standing(
            strategy,
            {metric: estimated(metric, list(seeds.values())) for metric, seeds in values[strategy].items()},
            {metric: estimated(metric, rows, is_difference=True) for metric, rows in paired.items() if rows},
            validated if "average" in values[strategy] else None,
            fmean(run.train_seconds for run in own) * (len(orders) if results.independent else 1),
            max(run.peak_bytes for run in own),
            max(run.state_bytes for run in own),
            max(run.trainable_parameters for run in own),
            own,
            {name: np.mean(ends, 0).tolist() for name, ends in earlier.items()},
            {
                metric: {seed: float(row[0]) for seed, row in seeds.items()}
                for metric, seeds in values[strategy].items()
            },
        )
    one_head = list(dict.fromkeys(name for kept in evidence.values() for name in kept.one_head))
    return Comparison(baseline, orders, standings, dict(failures), scales, one_head)


def tasks_of(runs: Sequence[RunResult]) -> list[str]:
    return list(dict.fromkeys(name for run in runs for name in run.order))


def probes_of(runs: Sequence[RunResult]) -> list[str]:
    return list(dict.fromkeys(name for run in runs for name in run.scores if name not in run.order))


def unscored(runs: Sequence[RunResult], *, probes: bool = False) -> list[str]:
    """The tasks, or the probes, that have no final score in some run."""
    ends = ((name, series[-1]) for run in runs for name, series in run.scores.items() if (name in run.order) != probes)
    return list(dict.fromkeys(name for name, end in ends if end is None))


def unfinished(results: Results) -> int:
    """The runs that an interrupted command neither finished nor saw fail."""
    return max(0, results.planned_runs - len(results.runs) - len(results.failed))


def _common_orders(runs: Sequence[RunResult]) -> list[str]:
    """An interruption leaves orders that lack some runs. Only orders with the same runs are compared."""
    present: dict[str, set[tuple[str, int]]] = defaultdict(set)
    for run in runs:
        present[run.order_name].add((run.strategy, run.seed))
    return [order for order, own in present.items() if own == max(present.values(), key=len)]


def _withheld(results: Results, runs: Sequence[RunResult], scales: Mapping[str, Scale]) -> set[str]:
    """The means that would leave something out, or mix scales. Independent tasks and format 1 have such means."""
    if results.independent and (unfinished(results) or len(tasks_of(runs)) < len(tasks_of(results.runs))):
        return {*OF_TASKS, *OF_PROBES, OVERALL, INCREMENTAL}
    withheld: set[str] = set()
    if unscored(runs) or not one_scale(scales[name] for name in tasks_of(runs)):
        withheld.update(OF_TASKS)
    if unscored(runs, probes=True) or not one_scale(scales[name] for name in probes_of(runs)):
        withheld.update(OF_PROBES)
    return withheld


def _by_metric(
    runs: Sequence[RunResult], orders: int, evidence: Mapping[str, Evidence], withheld: set[str]
) -> dict[str, BySeed]:
    """A seed's value is its mean over the orders, and it has none unless it has all of them."""
    rows: dict[tuple[str, int], list[list[float]]] = defaultdict(list)
    # With `probe_others`, a task is also the others' probe, and those scores are not its own.
    others = {f"score/{name}" for name in tasks_of(runs)}
    for run in runs:
        for metric, values in evidence[run.evidence].replicates.items():
            if metric not in withheld and (metric not in others or metric.removeprefix("score/") in run.order):
                rows[metric, run.seed].append(values)
    found: dict[str, BySeed] = defaultdict(dict)
    for (metric, seed), own in rows.items():
        if "/" in metric or len(own) >= orders:
            found[metric][seed] = np.mean(own, 0)
    return dict(found)


def _bounds(results: Results, metric: str) -> Bounds | None:
    if metric in (OVERALL, INCREMENTAL):
        return 0, 1
    kind, _, name = metric.partition("/")
    names = [name] if name else (probes_of if metric in OF_PROBES else tasks_of)(results.runs)
    each = [score_bounds(score, results.scales[score]) for score in map(results.score_metrics.__getitem__, names)]
    widest = None if None in each else min(filter(None, each))
    return widest if kind in ("score", "average", "learning") else of_difference(widest)
