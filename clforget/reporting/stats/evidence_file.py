"""A run's file under `evidence/`."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from clforget.tasks.metrics.scales import Scale
from clforget.tasks.metrics.scores import INVERSE_SCALE
from clforget.tracking.atomic_io import read_checked
from clforget.tracking.results import Results, RunResult

FORMAT = 2

#: By task and probe, the rows of a predictions file.
Rows = defaultdict[str, list[dict[str, Any]]]


@dataclass
class Evidence:
    #: By metric: its value on all test examples, and then without each group of them.
    replicates: dict[str, list[float]]
    #: By metric: how many test rows it rests on.
    examples: dict[str, float]
    #: By task and probe.
    scales: dict[str, Scale]
    #: The tasks and golden probes that count towards the overall accuracy.
    one_head: list[str]
    #: For each golden probe: the base model's accuracy and the final one, on the classes that the head came with.
    earlier_classes: dict[str, list[float]]
    #: For each task and probe, the examples that got worse.
    changes: list[dict[str, Any]]


def read_evidence(results: Results, run: RunResult) -> Evidence:
    content = read_checked(results.folder / run.evidence, FORMAT)
    if "scales" not in content:
        return _from_format_1(content, results, run)
    content["scales"] = {name: Scale(**scale) for name, scale in content["scales"].items()}
    return Evidence(**content)


def _from_format_1(content: dict[str, Any], results: Results, run: RunResult) -> Evidence:
    """It has only the size of the smallest test set, so the rows are counted in the predictions, if those are there."""
    first, last = _predictions(results, run, 0), _predictions(results, run, len(run.order))
    sizes = Counter({name: len(rows) for name, rows in last.items()})

    def rows_behind(metric: str) -> int:
        group = [name for name in run.scores if (name in run.order) != metric.endswith("robustness")]
        names = [metric.removeprefix("score/")] if metric.startswith("score/") else group
        return min((sizes[name] for name in names if sizes[name]), default=content["examples"])

    # An error's scale has the error's own name.
    scales = {
        name: Scale(results.scales[metric], results.scales[metric] in (metric, INVERSE_SCALE))
        for name, metric in results.score_metrics.items()
    }
    replicates = content["replicates"]
    examples: dict[str, float] = {metric: rows_behind(metric) for metric in replicates}
    return Evidence(replicates, examples, scales, [], _earlier_classes(run, first, last), content["changes"])


def _predictions(results: Results, run: RunResult, after: int) -> Rows:
    found = defaultdict(list)
    if (file := results.folder / run.predictions).is_file():
        with file.open(encoding="utf-8") as lines:
            for row in map(json.loads, lines):
                if row["after"] == after:
                    found[row["name"]].append(row)
    return found


def _earlier_classes(run: RunResult, first: Rows, last: Rows) -> dict[str, list[float]]:
    """Format 1 does not say which probes are golden. One that came to give the tasks' labels shares their head."""

    def labels(rows: Iterable[dict[str, Any]], key: str) -> set[str]:
        return {row[key] for row in rows if isinstance(row.get(key), str)}

    taught, found = labels((row for name in run.order for row in last[name]), "target"), {}
    for name in run.scores.keys() - set(run.order):
        base, final = (
            [row for row in own[name] if labels([row], "target") - taught and "prediction" in row]
            for own in (first, last)
        )
        if base and labels(final, "prediction") & taught - labels(base, "prediction"):
            found[name] = [fmean(row["prediction"] == row["target"] for row in rows) for rows in (base, final)]
    return found
