"""Strategies side by side: means over seeds and orders, and differences that are paired by seed, order and example."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

import numpy as np

from clforget.evidence.intervals import Estimate, estimate
from clforget.retention.summary import mean_of_present
from clforget.tracking.results import Results, RunResult, read_evidence


@dataclass(frozen=True)
class Standing:
    """One strategy, over all its runs."""

    strategy: str
    #: By retention metric, and each final score as `score/<name>`.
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


@dataclass(frozen=True)
class Comparison:
    """What `clforget.compare` returns. `standings` are by strategy, in the order of the runs."""

    baseline: str
    orders: list[str]
    standings: dict[str, Standing]


def compare(results: Results | str | Path, *, baseline: str | None = None) -> Comparison:
    """Each strategy's means with their 95% intervals, and its paired differences from `baseline`.

    Args:
        results: what `run` returned, or the folder that it wrote to.
        baseline: one of the strategies; by default the first.
    """
    if not isinstance(results, Results):
        results = Results.load(results)
    # Failures and interruptions leave orders that lack some runs. Only orders with the same runs are compared.
    present: dict[str, set[tuple[str, int]]] = defaultdict(set)
    for run in results.runs:
        present[run.order_name].add((run.strategy, run.seed))
    orders = [order for order, own in present.items() if own == max(present.values(), key=len)]
    candidates = results.runs if baseline is None else results.select(baseline)
    baseline = next((run for run in candidates if run.order_name in orders), candidates[0]).strategy
    runs: dict[str, list[RunResult]] = defaultdict(list)
    for run in results.runs:
        if run.order_name in orders:
            runs[run.strategy].append(run)
    evidence = {run.evidence: read_evidence(results, run) for own in runs.values() for run in own}
    examples = min(kept["examples"] for kept in evidence.values())
    replicates = {file: kept["replicates"] for file, kept in evidence.items()}
    values = {strategy: _by_metric_and_seed(own, replicates) for strategy, own in runs.items()}

    def estimates(by_metric: Iterable[tuple[str, list[np.ndarray]]]) -> dict[str, Estimate]:
        return {metric: estimate(np.array(rows), examples) for metric, rows in by_metric if rows}

    standings = {}
    for strategy, own in runs.items():
        theirs = values.get(baseline, {}) if strategy != baseline else {}
        paired = (
            (metric, [row - theirs[metric][seed] for seed, row in seeds.items() if seed in theirs.get(metric, {})])
            for metric, seeds in values[strategy].items()
        )
        standings[strategy] = Standing(
            strategy,
            estimates((metric, list(seeds.values())) for metric, seeds in values[strategy].items()),
            estimates(paired),
            mean_of_present(run.metrics.get("validation_average") for run in own),
            fmean(run.train_seconds for run in own) * (len(orders) if results.independent else 1),
            max(run.peak_bytes for run in own),
            max(run.state_bytes for run in own),
            max(run.trainable_parameters for run in own),
            own,
        )
    return Comparison(baseline, orders, standings)


def _by_metric_and_seed(
    runs: Sequence[RunResult], replicates: Mapping[str, Mapping[str, list[float]]]
) -> dict[str, dict[int, np.ndarray]]:
    """A seed's value is its mean over the orders."""
    rows: dict[str, dict[int, list[list[float]]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        for metric, values in replicates[run.evidence].items():
            if metric.removeprefix("score/") in run.order or not _is_another_runs_task(metric, runs):
                rows[metric][run.seed].append(values)
    return {metric: {seed: np.mean(own, 0) for seed, own in seeds.items()} for metric, seeds in rows.items()}


def _is_another_runs_task(metric: str, runs: Sequence[RunResult]) -> bool:
    """With `probe_others`, a task is also the others' probe, and those scores are not its own."""
    return metric.startswith("score/") and any(metric.removeprefix("score/") in run.order for run in runs)
