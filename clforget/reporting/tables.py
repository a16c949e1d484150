"""Tables for the terminal. Users' names go in as `Text`, so that brackets in them are never markup."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from clforget.tasks.metrics import METRICS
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


def in_percent(results: Results, names: Sequence[str]) -> bool:
    return all(METRICS[results.score_metrics[name]].higher_is_better for name in names)


def results_tables(results: Results) -> Iterator[Table]:
    """One table an order, with a row a strategy."""
    for strategies in by_order_and_strategy(results).values():
        first = next(iter(strategies.values()))
        percent = in_percent(results, [*results.tasks, *results.probes])
        runs = [run for seeds in strategies.values() for run in seeds]
        shown = [name for name in SUMMARY_COLUMNS if any(run.metrics.get(name) is not None for run in runs)]
        table = _table(f"{results.scenario}: {' → '.join(first[0].order)}", "strategy")
        notes = ["scores in %" if percent else "errors are negated, so a higher average is better"]
        notes.append(f"mean ± standard deviation over {len(first)} seeds" if len(first) > 1 else "one seed")
        table.caption = "; ".join(notes)
        for heading in [*(SUMMARY_COLUMNS[name] for name in shown), "weights", "seconds"]:
            table.add_column(heading, justify="right", no_wrap=True)
        for strategy, seeds in strategies.items():
            cells = [_spread([run.metrics.get(name) for run in seeds], percent) for name in shown]
            seconds = fmean(run.train_seconds for run in seeds)
            table.add_row(Text(strategy), *cells, f"{seeds[0].trainable_parameters:,}", f"{seconds:.0f}")
        yield table


def check_table(report: Mapping[str, Any]) -> Table:
    table = _table(f"{report['scenario']}: {report['model']}, {report['heads']} heads", "name", "role")
    for heading in ("train", "validation", "test"):
        table.add_column(heading, justify="right")
    table.add_column("score")
    table.add_column("labels (training rows)")
    for role in ("task", "probe"):
        for task in report[f"{role}s"]:
            labels = [f"{label} ({count})" for label, count in task["labels"].items()]
            if len(labels) > MOST_LABELS_SHOWN:
                labels = [f"{len(labels)} labels: {labels[0]}", labels[1], "…"]
            rows = [f"{task[split]:,}" for split in ("train", "validation", "test")]
            table.add_row(Text(task["name"]), role, *rows, task["metrics"][0], Text(", ".join(labels)))
    return table


def catalog_tables(catalog: Mapping[str, Any]) -> Iterator[Table]:
    table = _table("Strategies", "name and options", "meaning")
    for name, strategy in catalog["strategies"].items():
        table.add_row(Text(name, "bold"), Text(strategy["description"], "bold"))
        for option, about in strategy["options"].items():
            table.add_row(Text(f"  {option}={about['default']!r}"), Text(about["description"]))
    yield table
    for group in ("scenarios", "metrics"):
        table = _table(group.capitalize(), "name", "meaning")
        for name, description in catalog[group].items():
            table.add_row(Text(name, "bold"), Text(description))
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
