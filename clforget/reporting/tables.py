"""Tables for the terminal. Users' names go in as `Text`, so that brackets in them are never markup."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from clforget.tasks.metrics import INVERSE_SCALE, SHARE_SCALES, UNIT_SCALE
from clforget.tracking.results import Results, RunResult

SUMMARY_COLUMNS = {
    "average": "average",
    "learning": "learning",
    "forgetting": "forgetting",
    "forward_transfer": "forward",
    "robustness": "robustness",
    "validation_average": "validation",
}
MOST_LABELS_SHOWN = 6


def by_order_and_strategy(results: Results) -> dict[str, dict[str, list[RunResult]]]:
    groups: dict[str, dict[str, list[RunResult]]] = defaultdict(lambda: defaultdict(list))
    for run in results.runs:
        groups[run.order_name][run.strategy].append(run)
    return groups


def results_tables(results: Results) -> Iterator[Table]:
    """For each order, or for all independent tasks at once: the summary and, where they add to it, the scores."""
    orders = by_order_and_strategy(results)
    for group in [orders] if results.independent else [{name: runs} for name, runs in orders.items()]:
        runs = [run for strategies in group.values() for seeds in strategies.values() for run in seeds]
        tasks = "each task alone" if results.independent else " → ".join(runs[0].order)
        scales = {results.scales[metric] for metric in results.score_metrics.values()}
        yield _summary_table(f"{results.scenario}: {tasks}", runs, scales)
        metrics = [metric for by_metric in runs[0].scores_by_metric.values() for metric in by_metric]
        plain = len(metrics) == len(runs[0].order) and all(results.scales[metric] == UNIT_SCALE for metric in metrics)
        if results.independent or not plain:
            yield _scores_table(group, results)


def _summary_table(title: str, runs: Sequence[RunResult], scales: set[str]) -> Table:
    """A row a strategy. A seed's independent tasks are averaged, and their seconds added."""
    strategies: dict[str, dict[int, list[RunResult]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        strategies[run.strategy][run.seed].append(run)
    percent, count = scales.issubset(SHARE_SCALES), len({run.seed for run in runs})
    shown = [name for name in SUMMARY_COLUMNS if any(run.metrics.get(name) is not None for run in runs)]
    table = _table(title, "strategy")
    notes = ["scores in %" if percent else "errors are negated, so a higher average is better"]
    notes += ["perplexity enters as its inverse"] * (INVERSE_SCALE in scales)
    notes.append(f"mean ± standard deviation over {count} seeds" if count > 1 else "one seed")
    table.caption = "; ".join(notes)
    for heading in [*(SUMMARY_COLUMNS[name] for name in shown), "weights", "stored MB", "seconds"]:
        table.add_column(heading, justify="right", no_wrap=True)
    for strategy, seeds in strategies.items():
        cells = [_spread([_mean_of(own, name) for own in seeds.values()], percent) for name in shown]
        seconds = fmean(sum(run.train_seconds for run in own) for own in seeds.values())
        weights = next(iter(seeds.values()))[0].trainable_parameters
        stored = max(run.state_bytes for own in seeds.values() for run in own) / 1e6
        table.add_row(Text(strategy), *cells, f"{weights:,}", f"{stored:.2f}", f"{seconds:.0f}")
    return table


def _scores_table(orders: Mapping[str, Mapping[str, Sequence[RunResult]]], results: Results) -> Table:
    """A row a score, and a column a strategy."""
    table = _table("Scores at the end", *["trained on"] * (len(orders) > 1), "scored on", "metric")
    for heading in ["as it came", *dict.fromkeys(run.strategy for run in results.runs)]:
        table.add_column(Text(heading), justify="right", overflow="fold")
    for order, strategies in orders.items():
        for name, by_metric in next(iter(strategies.values()))[0].scores_by_metric.items():
            for metric, series in by_metric.items():
                ends = [[run.scores_by_metric[name][metric][-1] for run in seeds] for seeds in strategies.values()]
                cells = [_spread(values, results.scales[metric] == UNIT_SCALE) for values in [series[:1], *ends]]
                table.add_row(*[Text(order)] * (len(orders) > 1), Text(name), metric, *cells)
    return table


def _mean_of(runs: Sequence[RunResult], metric: str) -> float | None:
    present = [value for run in runs if (value := run.metrics.get(metric)) is not None]
    return fmean(present) if present else None


def check_table(report: Mapping[str, Any]) -> Table:
    table = _table(f"{report['scenario']}: {report['model']}, {report['heads']} heads", "name", "role")
    for heading in ("train", "validation", "test"):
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
            table.add_row(Text(task["name"]), role, *rows, task["metrics"][0], Text(", ".join(labels)))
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
                table.add_row(Text(f"  {option}={default}"), Text(about["description"]))
        if entries:
            yield table


def _table(title: str, *headings: str) -> Table:
    table = Table(title=Text(title, "bold"), box=box.SIMPLE_HEAD, title_justify="left", caption_justify="left")
    table.pad_edge, table.collapse_padding = False, True
    for heading in headings:
        table.add_column(heading, overflow="fold")
    return table


def _spread(values: Sequence[float | None], percent: bool) -> str:
    present = [value * (100 if percent else 1) for value in values if value is not None]
    digits = 1 if percent else 3
    if not present:
        return "–"
    return f"{fmean(present):z.{digits}f}" + (f"±{stdev(present):.{digits}f}" if len(present) > 1 else "")
