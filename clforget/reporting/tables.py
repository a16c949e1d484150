"""Tables for the terminal. Users' names go in as `Text`, so that brackets in them are never markup."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from clforget.evidence.comparison import Comparison, compare
from clforget.reporting.table_files import metrics_of
from clforget.reporting.units import HEADINGS, MISSING, Units, caption
from clforget.retention.summary import mean_of_present
from clforget.tasks.metrics import UNIT_SCALE
from clforget.tracking.results import Results, RunResult

MOST_LABELS_SHOWN = 6


def by_order_and_strategy(results: Results) -> dict[str, dict[str, list[RunResult]]]:
    groups: dict[str, dict[str, list[RunResult]]] = defaultdict(lambda: defaultdict(list))
    for run in results.runs:
        groups[run.order_name][run.strategy].append(run)
    return groups


def results_tables(results: Results) -> Iterator[Table]:
    """For each order, or for all independent tasks at once: the summary and, where they add to it, the scores.

    The differences from the first strategy, over all orders, come last.
    """
    orders = by_order_and_strategy(results)
    for group in [orders] if results.independent else [{name: runs} for name, runs in orders.items()]:
        runs = [run for strategies in group.values() for seeds in strategies.values() for run in seeds]
        tasks = "each task alone" if results.independent else " → ".join(runs[0].order)
        part = replace(results, runs=runs)
        if results.independent and len(compared := compare(part).orders) < len(orders):
            tasks += f", of those that all finished: {', '.join(compared)}"
        yield _summary_table(f"{results.scenario}: {tasks}", part)
        metrics = [metric for by_metric in runs[0].scores_by_metric.values() for metric in by_metric]
        plain = len(metrics) == len(runs[0].order) and all(results.scales[metric] == UNIT_SCALE for metric in metrics)
        if results.independent or not plain:
            yield _scores_table(group, results)
    comparison = compare(results)
    if len(comparison.orders) > 1 and not results.independent:
        yield _summary_table(f"{results.scenario}: the mean of {len(comparison.orders)} orders", results)
    if len(comparison.standings) > 1:
        yield _differences_table(results, comparison)


def _summary_table(title: str, results: Results) -> Table:
    standings, units = list(compare(results).standings.values()), Units.of(results)
    metrics, validated = metrics_of(standings), any(s.validation_average is not None for s in standings)
    table = _table(title, "strategy")
    table.caption = caption(results)
    for heading in [
        *(HEADINGS[name] for name in metrics),
        *["validation"] * validated,
        "weights",
        "stored MB",
        "seconds",
    ]:
        table.add_column(heading, justify="right", no_wrap=True)
    for own in standings:
        cells = [units.interval(own.estimates.get(name)) for name in metrics]
        cells += [units.number(own.validation_average)] * validated
        costs = f"{own.trainable_parameters:,}", f"{own.state_bytes / 1e6:.2f}", f"{own.train_seconds:.0f}"
        table.add_row(Text(own.strategy), *cells, *costs)
    return table


def _differences_table(results: Results, comparison: Comparison) -> Table:
    others = [standing for name, standing in comparison.standings.items() if name != comparison.baseline]
    metrics = [name for name in ("average", "forgetting", "robustness") if name in metrics_of(others)][:2]
    table = _table(f"Paired differences from {comparison.baseline}", "strategy")
    for name in metrics:
        table.add_column(name, justify="right", no_wrap=True)
        table.add_column("")
    for standing in others:
        gaps = [standing.differences.get(name) for name in metrics]
        cells = [(Units.of(results).interval(gap, signed=True), gap.verdict if gap else "") for gap in gaps]
        table.add_row(Text(standing.strategy), *(cell for pair in cells for cell in pair))
    return table


def audit_table(title: str, rows: Iterable[Sequence[str]]) -> Table:
    table = _table(title, "name", "role", "score")
    for heading in ("base", "tuned", "change", "worse", "better", "may drop by"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.caption = "± is a 95% interval over the test examples; worse and better count examples"
    for row in rows:
        table.add_row(*map(Text, row))
    return table


def _scores_table(orders: Mapping[str, Mapping[str, Sequence[RunResult]]], results: Results) -> Table:
    """A row a score, and a column a strategy."""
    table = _table("Scores at the end", *["trained on"] * (len(orders) > 1), "scored on", "metric")
    names = list(dict.fromkeys(run.strategy for run in results.runs))
    for heading in ["as it came", *names]:
        table.add_column(Text(heading), justify="right", overflow="fold")
    for order, strategies in orders.items():
        for name, by_metric in next(iter(strategies.values()))[0].scores_by_metric.items():
            for metric, series in by_metric.items():
                ends = [[run.scores_by_metric[name][metric][-1] for run in strategies.get(own, [])] for own in names]
                cells = [
                    Units(results.scales[metric] == UNIT_SCALE).number(mean_of_present(values))
                    for values in [series[:1], *ends]
                ]
                table.add_row(*[Text(order)] * (len(orders) > 1), Text(name), metric, *cells)
    return table


def check_table(report: Mapping[str, Any]) -> Table:
    table = _table(f"{report['scenario']}: {report['model']}, {report['heads']} heads", "name", "role")
    for heading in ("train", "validation", "test", "cut"):
        table.add_column(heading, justify="right")
    table.add_column("score")
    table.add_column("labels (training rows), or an example")
    for group in ("pretraining", "tasks", "probes", "references"):
        for task in report[group]:
            labels = [f"{label} ({count})" for label, count in task["labels"].items()]
            if len(labels) > MOST_LABELS_SHOWN:
                labels = [f"{len(labels)} labels: {labels[0]}", labels[1], "…"]
            if "example" in task:
                labels = [f"{task['example']['prompt']!r:.100} → {task['example']['target']!r:.60}"]
            role, rows = group.removesuffix("s"), [f"{task[split]:,}" for split in ("train", "validation", "test")]
            cut = MISSING if task["cut"] is None else f"{task['cut']:.1%}"
            table.add_row(Text(task["name"]), role, *rows, cut, task["metrics"][0], Text(", ".join(labels)))
    return table


def catalog_tables(catalog: Mapping[str, Any]) -> Iterator[Table]:
    for group, entries in catalog.items():
        table = _table(group.capitalize(), "name", "meaning", "from")
        for name, entry in entries.items():
            options = entry.get("options")
            style = "" if options is None else "bold"
            table.add_row(Text(name, "bold"), Text(entry["description"], style), Text(entry["origin"]))
            for option, about in (options or {}).items():
                default = repr(about["default"]) if "default" in about else "(required)"
                searched = f" (tuned over {about['search']})" if about["search"] else ""
                table.add_row(Text(f"  {option}={default}"), Text(about["description"] + searched))
        if entries:
            yield table


def _table(title: str, *headings: str) -> Table:
    table = Table(title=Text(title, "bold"), box=box.SIMPLE_HEAD, title_justify="left", caption_justify="left")
    table.pad_edge, table.collapse_padding = False, True
    for heading in headings:
        table.add_column(heading, overflow="fold")
    return table
