"""Cutting one data set into several tasks."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from clforget.data.cells import commonest_spellings, natural_order
from clforget.data.labels import all_labels, declared
from clforget.data.rows import Splits
from clforget.errors import UserError, unknown
from clforget.scenario.task_schema import Cut, TaskConfig
from clforget.tasks.labels import label_key, match_labels


class TaskSplit(NamedTuple):
    name: str
    splits: Splits
    transform: str


def select(splits: Splits, column: str, values: Sequence[str]) -> Splits:
    """The rows whose `column` holds one of `values`."""
    names = {split: rows.names(column) for split, rows in splits.items()}
    present = natural_order(name for cells in names.values() for name in cells if name is not None)
    rows = next(iter(splits.values()))
    for value in values:
        if not match_labels([value], present):
            raise unknown(f"value of {column}", value, present)
    if declared(rows, column):  # declared names are exact: two of them may differ in case alone
        wanted = {present[match_labels([value], present)[value]] for value in values}
    else:
        keys = set(map(label_key, values))
        wanted = {name for name in present if label_key(name) in keys}
    return {split: rows.keep(name in wanted for name in names[split]) for split, rows in splits.items()}


def cut(config: TaskConfig, splits: Splits) -> list[TaskSplit]:
    how, name = config.cut, config.name
    if how is None:
        return [TaskSplit(name, splits, config.transform)]
    if how.transforms:
        first = [config.transform] if config.transform.lower() not in ("", "none") else []
        return [
            TaskSplit(f"{name}-{domain}", splits, "+".join(first + ([] if text.lower() in ("", "none") else [text])))
            for domain, text in how.transforms.items()
        ]
    rows = splits.get("train") or splits["test"]
    if how.column:
        cells = rows.names(how.column)
        if None in cells and not how.values:
            raise UserError(f"{rows.place(cells.index(None))} has no {how.column}. Fill it in, or list the values.")
        values = how.values or natural_order(commonest_spellings(cells).values(), declared(rows, how.column))
        return [TaskSplit(f"{name}-{value}", select(splits, how.column, [value]), config.transform) for value in values]
    return [
        TaskSplit(f"{name}-{number}", select(splits, config.target, labels), config.transform)
        for number, labels in enumerate(_class_groups(how, all_labels({"": rows})), 1)
    ]


def _class_groups(how: Cut, labels: list[str]) -> list[list[str]]:
    if isinstance(how.classes, list):
        return how.classes
    assert how.classes is not None
    if how.classes > len(labels):
        raise UserError(f"{len(labels)} classes cannot make {how.classes} tasks.")
    from clforget.scenario.avalanche.imports import class_incremental_groups

    order = list(range(len(labels)))
    if how.seed is not None:
        random.Random(how.seed).shuffle(order)
    return [[labels[number] for number in group] for group in class_incremental_groups(order, how.classes)]
