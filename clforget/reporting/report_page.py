"""`report.html`: from the decision down to single examples."""

import base64
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from clforget.reporting.captions import caption, caveats, classes_by_tasks, failed_share
from clforget.reporting.export_advice import shipping_of
from clforget.reporting.formatting import HEADINGS, ScoreFormat, metrics_of
from clforget.reporting.html import write_page
from clforget.reporting.latex_csv import write_csv, write_latex
from clforget.reporting.plots import charts
from clforget.reporting.recommendation import decide, pareto_front, ranked
from clforget.reporting.stats.comparison import Comparison, Standing, compare
from clforget.reporting.stats.evidence_file import read_evidence
from clforget.tasks.task import SHARED_HEAD
from clforget.tracking.atomic_io import claimed
from clforget.tracking.mlflow.client import MlflowStore
from clforget.tracking.mlflow.uploader import MlflowUploader
from clforget.tracking.ownership import writing_ours
from clforget.tracking.results import REPORT, Results, RunResult

PAGE, LATEX, CSV = REPORT


def report(results: Results | str | Path, *, baseline: str | None = None) -> Path:
    """Write `report.html`, `table.tex` and `table.csv` beside the results, and log them to MLflow. Returns the page.

    Args:
        results: what `run` returned, or the folder that it wrote to.
        baseline: the strategy that differences are taken from; by default the first.
    """
    if not isinstance(results, Results):
        results = Results.load(results)
    comparison = compare(results, baseline=baseline)
    standings, folder = ranked(comparison), results.folder
    content = _content(results, comparison, standings)
    with writing_ours(folder, REPORT):
        page = write_page(folder / PAGE, **content)
        latex = write_latex(folder / LATEX, results, comparison, standings)
        files = [page, latex, write_csv(folder / CSV, results, comparison, standings)]
    with MlflowUploader(folder) as uploader:
        if not all(run.mlflow_run_id for run in results.runs) and uploader.drain():
            _note_late_runs(folder, uploader.store)
        keys = [run.key for run in results.runs]
        uploader.outbox(results.scenario).attach(keys, files, examples=results.examples == "mlflow")
    return page


def _content(results: Results, comparison: Comparison, standings: Sequence[Standing]) -> dict[str, Any]:
    decision = decide(results, comparison)
    on_head = {name: own["labels"] for name, own in results.data.items() if own["head"] == SHARED_HEAD}
    return {
        "results": results,
        "comparison": comparison,
        "standings": standings,
        "decision": decision,
        "shipping": shipping_of(results, decision),
        "metrics": {name: HEADINGS[name] for name in metrics_of(standings)},
        "units_of": lambda metric="average": ScoreFormat.of(results, metric),
        "failed_share": lambda strategy: failed_share(results, strategy),
        "caption": caption(results, comparison),
        "caveats": caveats(results, comparison),
        "classes": classes_by_tasks(on_head),
        "learning_rates": {standing.strategy: _learning_rates(standing) for standing in standings},
        "colour": charts.colour,
        "orders": list(_orders(results, comparison, standings)),
        "trade_off": _trade_off(results, standings),
        "diagnostics": _diagnostics(standings),
        "plots": {plot: _encoded(results.folder / plot) for plot in results.plots if (results.folder / plot).exists()},
        "changes": {standing.strategy: list(_changes(results, standing)) for standing in standings},
    }


def _note_late_runs(folder: Path, store: MlflowStore) -> None:
    """Those that ended while MLflow was down have only now been given their ids."""
    with claimed(folder):
        results = Results.load(folder)
        for run in results.runs:
            run.mlflow_run_id = run.mlflow_run_id or store.run_id(run.key)
        results.save()


def _orders(results: Results, comparison: Comparison, standings: Sequence[Standing]) -> Iterator[dict[str, Any]]:
    for order in comparison.orders:
        runs = {n: [run for run in s.runs if run.order_name == order] for n, s in enumerate(standings, 1)}
        first = next(own[0] for own in runs.values() if own)
        # Runs that were resumed from several checkpoints can share an order's name, and differ in their tasks.
        runs = {number: same for number, own in runs.items() if (same := [r for r in own if r.order == first.order])}
        curves = {}
        for name in first.scores:
            units = ScoreFormat.of(results, f"score/{name}")
            label = results.score_metrics[name] + " (%)" * units.percent
            curves[name] = charts.retention_curve(name, runs, units.factor, label)
        seen = charts.retention_curve(None, runs, 100, "accuracy (%)") if first.seen_accuracy else None
        matrices = _matrices(runs, list(first.scores))
        yield {"name": order, "tasks": first.order, "seen": seen, "curves": curves, "matrices": matrices}


def _matrices(
    strategies: dict[int, list[RunResult]], names: list[str]
) -> dict[int, dict[str, list[tuple[float | None, float]]]]:
    """Each cell is the mean score, and its place from 0 to 1 among all that any strategy has in that row."""
    matrices: dict[int, dict[str, Any]] = {number: {} for number in strategies}
    for name in names:
        means = np.array([charts.series_of(runs, name).mean(0) for runs in strategies.values()])
        known = means[~np.isnan(means)]
        shades = (means - known.min(initial=np.inf)) / (np.ptp(known) or 1) if known.size else means
        for number, row, shade in zip(strategies, means.tolist(), shades.tolist(), strict=True):
            matrices[number][name] = [(None, 0) if np.isnan(m) else (m, s) for m, s in zip(row, shade, strict=True)]
    return matrices


def _trade_off(results: Results, standings: Sequence[Standing]) -> dict[str, Any] | None:
    """With a single task, what is forgotten is the probes."""
    means = [
        {name: own.mean * ScoreFormat.of(results, name).factor for name, own in s.estimates.items()} for s in standings
    ]
    for metric, sign, lost in (("forgetting", 1, "forgetting"), ("robustness", -1, "loss on the probes")):
        known = {number: own for number, own in enumerate(means, 1) if {"learning", metric} <= own.keys()}
        if points := {number: (own["learning"], sign * own[metric]) for number, own in known.items()}:
            front, labels = pareto_front(points), ("learning (more is better)", f"{lost} (less is better)")
            return {"chart": charts.trade_off(points, front, labels), "front": sorted(front)}
    return None


def _learning_rates(standing: Standing) -> dict[str, list[float]]:
    """By part of the model, over all runs: independent tasks may each have their own."""
    rates = [run.learning_rates for run in standing.runs]
    parts = dict.fromkeys(part for own in rates for part in own)
    return {part: list(dict.fromkeys(rate for own in rates for rate in own.get(part, ()))) for part in parts}


def _diagnostics(standings: Sequence[Standing]) -> dict[str, dict[str, float]]:
    """By quantity and strategy: the mean over the runs, at the end."""
    names = dict.fromkeys(name for standing in standings for run in standing.runs for name in run.diagnostics)
    return {
        name: {
            standing.strategy: fmean(ends)
            for standing in standings
            if (ends := [v for run in standing.runs if (v := run.diagnostics.get(name, [None])[-1]) is not None])
        }
        for name in names
    }


def _changes(results: Results, standing: Standing) -> Iterator[dict[str, Any]]:
    """From the first seed, in the first order or in each independent task."""
    first = [run for run in standing.runs if run.seed == standing.runs[0].seed]
    for run in first if results.independent else first[:1]:
        for changed in read_evidence(results, run).changes:
            yield changed | {"name": changed["name"] + f", after {run.order_name}" * results.independent}


def _encoded(path: Path) -> str:
    return base64.b64encode(path.read_bytes()).decode()
