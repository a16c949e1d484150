"""`report.html`: from the decision down to single examples."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from clforget.reporting.captions import caption, caveats, classes_by_tasks, failed_share
from clforget.reporting.colours import colours_of, ink_on
from clforget.reporting.csv_table import write_csv
from clforget.reporting.export_advice import shipping_of
from clforget.reporting.formatting import COSTS, HEADINGS, ScoreFormat, cost_of, metric_label, metrics_of
from clforget.reporting.html import write_page
from clforget.reporting.latex import TableOptions, latex_table
from clforget.reporting.plots import charts
from clforget.reporting.plots.axes import ScoreAxes, every_run, has_base_scores, scored_names, series_of, with_one_order
from clforget.reporting.plots.retention import plot_retention
from clforget.reporting.recommendation import decide, pareto_front, ranked
from clforget.reporting.seeds import worst_task
from clforget.reporting.stats.comparison import Comparison, Standing, compare
from clforget.reporting.stats.evidence_file import read_evidence
from clforget.tracking.atomic_io import claimed, write_text
from clforget.tracking.mlflow.client import MlflowStore
from clforget.tracking.mlflow.uploader import MlflowUploader
from clforget.tracking.ownership import writing_ours
from clforget.tracking.results import REPORT, Results, RunResult

PAGE, LATEX, CSV, PDF = REPORT


def report(
    results: Results | str | Path,
    *,
    baseline: str | None = None,
    title: str | None = None,
    names: Mapping[str, str] | None = None,
    columns: Sequence[str] = (),
    std: bool = False,
) -> Path:
    """Write `report.html`, `table.tex`, `table.csv` and `retention.pdf`, and log them to MLflow. Returns the page.

    Args:
        results: what `run` returned, or the folder that it wrote to.
        baseline: the strategy that differences are taken from; by default the first.
        title: the study's name in the caption of `table.tex`.
        names: for `table.tex`, a name for each strategy's row, such as {"naive": "Fine-tuning"}.
        columns: those of `table.tex`: metrics such as "average" and "forgetting", tasks and probes by name,
            "difference", "seconds", "memory", "stored" or "weights". More than three span both columns of a page.
        std: in `table.tex`, give the standard deviation over seeds in place of the interval.
    """
    if not isinstance(results, Results):
        results = Results.load(results)
    comparison = compare(results, baseline=baseline)
    standings, folder = ranked(comparison), results.folder
    content = _content(results, comparison, standings)
    latex = latex_table(results, comparison, standings, TableOptions(title, names or {}, columns, std))
    with writing_ours(folder, REPORT):
        page = write_page(folder / PAGE, **content)
        files = [page, write_text(folder / LATEX, latex), write_csv(folder / CSV, results, comparison, standings)]
        files.append(plot_retention(results, folder / PDF))
    with MlflowUploader(folder) as uploader:
        if not all(run.mlflow_run_id for run in results.runs) and uploader.drain():
            _note_late_runs(folder, uploader.store)
        keys = [run.key for run in results.runs]
        uploader.outbox(results.scenario).attach(keys, files, examples=results.examples == "mlflow")
    return page


def _content(results: Results, comparison: Comparison, standings: Sequence[Standing]) -> dict[str, Any]:
    decision = decide(results, comparison)
    by_strategy = colours_of(run.strategy for run in results.runs)
    colours = {number: by_strategy[standing.strategy] for number, standing in enumerate(standings, 1)}
    on_head = {name: own["labels"] for name, own in results.data.items() if results.shares_head(name)}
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
        "colours": colours,
        "ink_on": ink_on,
        "costs": COSTS,
        "cost_of": cost_of,
        "label_of": partial(metric_label, results),
        "worst_task": partial(worst_task, comparison),
        "orders": list(_orders(results, comparison, standings, colours)),
        "trade_off": _trade_off(results, standings, colours),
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


def _orders(
    results: Results, comparison: Comparison, standings: Sequence[Standing], colours: Mapping[int, str]
) -> Iterator[dict[str, Any]]:
    axes = ScoreAxes(results)
    for order in comparison.orders:
        runs = with_one_order(
            {n: [run for run in s.runs if run.order_name == order] for n, s in enumerate(standings, 1)}
        )
        names = scored_names(together := every_run(runs))
        curves = {name: charts.retention_curve(name, runs, colours, axes) for name in names}
        yield {
            "name": order,
            "tasks": together[0].order,
            "seen": curves.pop(None, None),
            "curves": curves,
            "matrices": {number: {name: _shaded(own, name, axes) for name in curves} for number, own in runs.items()},
            "has_base": has_base_scores(together),
        }


def _shaded(runs: Sequence[RunResult], name: str | None, axes: ScoreAxes) -> list[tuple[float | None, float]]:
    """Each mean score, with its place from 0 to 1 on its curve's axis."""
    means = series_of(runs, name).mean(0)
    shades = np.interp(means * axes.factor(name), axes.limits(name), (0, 1))
    return [(None, 0) if np.isnan(m) else (m, s) for m, s in zip(means.tolist(), shades.tolist(), strict=True)]


def _trade_off(results: Results, standings: Sequence[Standing], colours: Mapping[int, str]) -> dict[str, Any] | None:
    """With a single task, what is forgotten is the probes."""
    means = [
        {name: own.mean * ScoreFormat.of(results, name).factor for name, own in s.estimates.items()} for s in standings
    ]
    for metric, sign, lost in (("forgetting", 1, "forgetting"), ("robustness", -1, "loss on the probes")):
        known = {number: own for number, own in enumerate(means, 1) if {"learning", metric} <= own.keys()}
        if points := {number: (own["learning"], sign * own[metric]) for number, own in known.items()}:
            unit = "in %, " * (percent := all(ScoreFormat.of(results, name).percent for name in ("learning", metric)))
            front, labels = pareto_front(points), (f"learning ({unit}more is better)", f"{lost} ({unit}less is better)")
            chart = charts.trade_off(points, front, labels, colours, in_percent=percent)
            return {"chart": chart, "front": sorted(front)}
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
