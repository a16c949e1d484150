"""What was read, and what in it would spoil a result."""

import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

from clforget.scenario.prepare import Prepared, TaskData
from clforget.scenario.shared_head import shared_classes
from clforget.scenario.truncation import cut_shares
from clforget.tasks.labels import match_labels

log = logging.getLogger(__name__)


def describe(prepared: Prepared) -> dict[str, Any]:
    scenario, cut = prepared.scenario, cut_shares(prepared)
    too_long = [
        f"{name}: {_percent(share)} of the texts are cut at max_length, which is {limit}"
        for name, (share, limit) in cut.items()
        if share
    ]
    for warning in too_long:
        log.warning("%s", warning)
    return {
        "scenario": scenario.name,
        "model": scenario.model.id,
        "heads": scenario.heads,
        "shared_classes": shared_classes(prepared),
        **{
            group: [_describe(task) | {"cut": cut.get(task.name, [None])[0]} for task in getattr(prepared, group)]
            for group in ("tasks", "probes", "references", "pretraining")
        },
        "orders": prepared.orders,
        "strategies": scenario.strategies,
        "warnings": [*warnings(prepared), *too_long],
    }


def warnings(prepared: Prepared) -> Iterator[str]:
    yield from dict.fromkeys(prepared.warnings)
    shared = prepared.scenario.heads == "shared"
    for task in [*prepared.pretraining, *prepared.tasks, *prepared.probes]:
        if "train" in task.splits:
            yield from (f"{task.name}: {warning}" for warning in _warnings(task, shared_head=shared))


def _describe(task: TaskData) -> dict[str, Any]:
    rows = next(filter(None, task.labelled.values()))
    counts, first = Counter(rows.labels), rows.rows[0]
    sizes = {split: len(task.splits.get(split, ())) for split in ("train", "validation", "test", "leaked")}
    return {
        "name": task.name,
        "kind": task.config.kind,
        **sizes,
        "test": sizes["test"] + sizes["leaked"],
        "labels": {label: counts[label] if "train" in task.splits else 0 for label in task.labels},
        "metrics": [metric.name for metric in task.metrics],
        **({"example": {"prompt": str(first.prompt), "target": first.target}} if first.prompt else {}),
    }


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _warnings(task: TaskData, *, shared_head: bool) -> Iterator[str]:
    labels = task.labels
    if not labels:
        return
    tested = Counter(task.splits["test"].labels)
    if unseen := sorted(tested.keys() - match_labels(list(tested), labels).keys()):
        rows = sum(tested[label] for label in unseen)
        yield f"{rows} test rows have labels that are not among the training rows: {', '.join(unseen[:5])}"
    if not any(task.splits["train"].classes):
        return
    if len(labels) == 1 and not shared_head:
        yield f"every training row has the label {labels[0]!r}: with one class only, there is nothing to learn"
    elif len(tested) == 1 and len(labels) > 1:
        yield f"every test row has the label {next(iter(tested))!r}: with one class only, the score says little"
    if joined := next((label for label in labels if "|" in label), None):
        yield f"a label such as {joined!r} is one class, and not several tags"
    if marked := sum(rows.labels.count("-1") for rows in task.splits.values()):
        yield (
            f"{marked} rows have the label -1, which is taken as a label like any other. "
            "If it marks unlabelled rows, list the real labels under where"
        )
