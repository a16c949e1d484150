"""Tables for the terminal. Users' words go in through `_text`, so that they are never markup or escape sequences."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rich import box
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from clforget.errors import printable
from clforget.reporting.captions import caption, caveats, failed_share
from clforget.reporting.colours import colours_of
from clforget.reporting.formatting import COSTS, HEADINGS, MISSING, ScoreFormat, cost_of, metric_label, metrics_of
from clforget.reporting.stats.comparison import Comparison, Standing, compare
from clforget.tasks.metrics.retention import mean_of_present
from clforget.tasks.metrics.scores import UNIT_SCALE
from clforget.tracking.results import Results, RunResult

MOST_LABELS_SHOWN = 6
MOST_DIFFERENCES = 3
#: Where there is no mean, the summary shows this many scores in its place.
MOST_SCORES = 4
SHOWN_COSTS = ("trainable_parameters", "state_bytes", "train_seconds")
BESIDE_ESTIMATES = (
    "These count tensors alone. Python and the libraries take about 1 GB more, and a small part of that shows in a "
    "run's measured peak."
)


def by_order_and_strategy(results: Results) -> dict[str, dict[str, list[RunResult]]]:
    groups: dict[str, dict[str, list[RunResult]]] = defaultdict(lambda: defaultdict(list))
    for run in results.runs:
        groups[run.order_name][run.strategy].append(run)
    return groups


def results_tables(results: Results) -> Iterator[Table]:
    """For each order, or for all independent tasks at once: the summary and, where they add to it, the scores.

    The differences from the first strategy, over all orders, come last, and then what the numbers leave out.
    """
    orders, comparison = by_order_and_strategy(results), compare(results)
    colours = colours_of(run.strategy for run in results.runs)
    for group in [orders] if results.independent else [{name: runs} for name, runs in orders.items()]:
        runs = [run for strategies in group.values() for seeds in strategies.values() for run in seeds]
        tasks = "each task alone" if results.independent else " → ".join(runs[0].order)
        failed = [failure for failure in results.failed if failure["order_name"] in group]
        part = results if results.independent else replace(results, runs=runs, failed=failed, planned_runs=0)
        compared = compare(part)
        yield _summary_table(f"{results.scenario}: {tasks}", part, compared, colours)
        metrics = [metric for by_metric in runs[0].scores_by_metric.values() for metric in by_metric]
        plain = len(metrics) == len(runs[0].order) and all(results.scales[metric] == UNIT_SCALE for metric in metrics)
        if results.independent or not plain or not all("average" in s.estimates for s in compared.standings.values()):
            yield _scores_table(group, results)
    if len(comparison.orders) > 1 and not results.independent:
        yield _summary_table(
            f"{results.scenario}: the mean of {len(comparison.orders)} orders", results, comparison, colours
        )
    if any(standing.differences for standing in comparison.standings.values()):
        yield _differences_table(results, comparison)
    if notes := caveats(results, comparison):
        table = _table("Before you rely on these", "")
        table.show_header = False
        for note in notes:
            table.add_row(_text(note))
        yield table


def _summary_table(title: str, results: Results, comparison: Comparison, colours: Mapping[str, str]) -> Table:
    standings = list(comparison.standings.values())
    metrics, validated = metrics_of(standings), any(s.validation_average is not None for s in standings)
    metrics = metrics or _scores_of(standings)[:MOST_SCORES]
    table = _table(title, "strategy")
    table.caption = _text(caption(results, comparison), "table.caption")
    headings = [*map(_heading, metrics), *["validation"] * validated]
    headings += [COSTS[cost][0] for cost in SHOWN_COSTS]
    for heading in headings + ["failed runs"] * bool(results.failed):
        table.add_column(Text(printable(heading).replace(" ", "\n")), justify="right", no_wrap=True)
    for strategy in comparison.standings | comparison.failures:
        cells = [MISSING] * len(headings)
        if own := comparison.standings.get(strategy):
            cells = [ScoreFormat.of(results, name).interval(own.estimates.get(name)) for name in metrics]
            cells += [ScoreFormat.of(results).number(own.validation_average)] * validated
            cells += [cost_of(own, cost) for cost in SHOWN_COSTS]
        table.add_row(
            _text(strategy, colours.get(strategy, "")),
            *cells,
            *[failed_share(results, strategy)] * bool(results.failed),
        )
    return table


def _scores_of(standings: Sequence[Standing]) -> list[str]:
    return list(dict.fromkeys(name for own in standings for name in own.estimates if name.startswith("score/")))


def _heading(metric: str) -> str:
    return HEADINGS.get(metric) or metric.removeprefix("score/")


def _differences_table(results: Results, comparison: Comparison) -> Table:
    others = [standing for name, standing in comparison.standings.items() if name != comparison.baseline]
    present = [name for standing in others for name in standing.differences]
    means = [name for name in ("average", "overall_accuracy", "forgetting", "robustness") if name in present]
    scores = [name for name in dict.fromkeys(present) if name.startswith("score/") and "average" not in means]
    metrics = [*means, *scores][:MOST_DIFFERENCES]
    table = _table(f"Paired differences from {comparison.baseline}", "strategy")
    if any(gap.seeds == 1 for standing in others for gap in standing.differences.values()):
        table.caption = _text("Only one seed was compared, and another may give another verdict.", "table.caption")
    for name in metrics:
        table.add_column(_text(_heading(name)), justify="right", no_wrap=True)
        table.add_column("")
    for standing in others:
        gaps = {name: standing.differences.get(name) for name in metrics}
        cells = [(ScoreFormat.of(results, n).interval(g, signed=True), g.side if g else "") for n, g in gaps.items()]
        failed = " (its runs that finished)" * (standing.strategy in comparison.failures)
        table.add_row(_text(standing.strategy + failed), *(cell for pair in cells for cell in pair))
    return table


def _scores_table(orders: Mapping[str, Mapping[str, Sequence[RunResult]]], results: Results) -> Table:
    """A row a score, and a column a strategy."""
    table = _table("Scores at the end", *["trained on"] * (len(orders) > 1), "scored on", "metric")
    names = list(dict.fromkeys(run.strategy for run in results.runs))
    for heading in ["base model", *names]:
        table.add_column(_text(heading), justify="right", overflow="fold")
    for order, strategies in orders.items():
        for name, by_metric in next(iter(strategies.values()))[0].scores_by_metric.items():
            for metric, series in by_metric.items():
                ends = [[_final(run, name, metric) for run in strategies.get(own, [])] for own in names]
                cells = [
                    ScoreFormat(results.scales[metric] == UNIT_SCALE).number(mean_of_present(values))
                    for values in [series[:1], *ends]
                ]
                if set(cells) != {MISSING}:
                    trained_on = [_text(order)] * (len(orders) > 1)
                    table.add_row(*trained_on, _text(name), _text(metric_label(results, metric)), *cells)
    return _without_empty_columns(table)


def check_table(report: Mapping[str, Any]) -> Table:
    table = _table(f"{report['scenario']}: {report['model']}, {report['heads']} heads", "name", "role")
    for heading in ("train", "validation", "test", "leaked", "cut"):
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
            rows.append(f"{task['leaked']:,}")
            cut = MISSING if task["cut"] is None else f"{task['cut']:.1%}"
            table.add_row(_text(task["name"]), role, *rows, cut, _text(task["metrics"][0]), _text(", ".join(labels)))
    if classes := report["shared_classes"]:
        owners = defaultdict(list)
        for entry in classes:
            owners[", ".join(["the base model"] * entry["base"] + entry["tasks"])].append(entry["label"])
        lines = [f"  in {names}: {', '.join(labels)}" for names, labels in owners.items()]
        table.caption = _text("\n".join([f"The shared head has {len(classes)} classes:", *lines]))
    return _without_empty_columns(table)


def estimates_table(report: Mapping[str, Any]) -> Table:
    table = _table("Estimates", "strategy")
    table.add_column("memory while training", justify="right")
    table.add_column("disk for each seed and order", justify="right")
    for strategy, own in report["estimates"].items():
        table.add_row(
            _text(strategy), *(MISSING if own[key] is None else decimal(own[key]) for key in ("memory", "disk"))
        )
    causes = [f"{strategy}: {own['cause']}" for strategy, own in report["estimates"].items() if own["cause"]]
    table.caption = _text("\n".join([BESIDE_ESTIMATES, *causes]))
    return table


def catalog_tables(catalog: Mapping[str, Any]) -> Iterator[Table]:
    for group, entries in catalog.items():
        table = _table(group.capitalize(), "name", "meaning", "from")
        for name, entry in entries.items():
            options = entry.get("options")
            style = "" if options is None else "bold"
            table.add_row(_text(name, "bold"), _text(entry["description"], style), _text(entry["origin"]))
            for option, about in (options or {}).items():
                default = repr(about["default"]) if "default" in about else "(required)"
                searched = f" (tuned over {about['search']})" if about["search"] else ""
                table.add_row(_text(f"  {option}={default}"), _text(about["description"] + searched))
        if entries:
            yield table


def _table(title: str, *headings: str) -> Table:
    table = Table(title=_text(title, "bold"), box=box.SIMPLE_HEAD, title_justify="left", caption_justify="left")
    table.pad_edge, table.collapse_padding = False, True
    for heading in headings:
        table.add_column(heading, overflow="fold")
    return table


def _without_empty_columns(table: Table) -> Table:
    table.columns[:] = [column for column in table.columns if any(cell != MISSING for cell in column.cells)]
    return table


def _final(run: RunResult, name: str, metric: str) -> float | None:
    return run.scores_by_metric.get(name, {}).get(metric, [None])[-1]


def _text(words: str, style: str = "") -> Text:
    return Text(printable(words), style)
