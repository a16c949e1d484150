"""Cutting one data set into several tasks."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from clforget.data.cells import commonest_spellings, natural_order
from clforget.data.labels import all_labels, declared
from clforget.data.rows import Rows, Splits
from clforget.errors import UserError, unknown
from clforget.kinds.several_labels import SeveralLabels
from clforget.scenario.loader import MOST_ENTRIES
from clforget.scenario.task_schema import Cut, TaskConfig
from clforget.tasks.labels import label_key, match_labels


class TaskSplit(NamedTuple):
    name: str
    splits: Splits
    transform: str


def select(splits: Splits, column: str, values: Sequence[str]) -> Splits:
    """The rows whose `column` holds one of `values`."""
    return _selections(splits, column, [values])[0]


def _selections(splits: Splits, column: str, groups: Sequence[Sequence[str]]) -> list[Splits]:
    """`select` for each group of values, from one reading of the rows."""
    positions: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for split, rows in splits.items():
        for position, name in enumerate(rows.names(column)):
            if name is not None:
                positions[name][split].append(position)
    present, spellings = natural_order(positions), defaultdict(list)
    for name in present:
        spellings[label_key(name)].append(name)
    exact = declared(next(iter(splits.values())), column)  # two declared names may differ in case alone

    def names_of(value: str) -> list[str]:
        if not (alike := spellings.get(label_key(value))):
            raise unknown(f"value of {column}", value, present)
        return [alike[match_labels([value], alike)[value]]] if exact else alike

    def rows_of(split: str, names: set[str]) -> Rows:
        chosen = sorted(position for name in names for position in positions[name][split])
        return replace(splits[split], rows=[splits[split].rows[position] for position in chosen])

    wanted = [{name for value in values for name in names_of(value)} for values in groups]
    return [{split: rows_of(split, names) for split in splits} for names in wanted]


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
    if how.classes and isinstance(kind := config.task_kind, SeveralLabels):
        return _dealt(config, kind, splits, kind.classes_among(all_labels({"": rows})))
    if how.column:
        cells = rows.names(how.column)
        if None in cells and not how.values:
            raise UserError(f"{rows.place(cells.index(None))} has no {how.column}. Fill it in, or list the values.")
        values = how.values or natural_order(commonest_spellings(cells).values(), declared(rows, how.column))
        column, groups = how.column, [[value] for value in values]
    else:
        column, groups = config.target, _class_groups(how, all_labels({"": rows}))
        values = [str(number) for number in range(1, len(groups) + 1)]
    if len(groups) > MOST_ENTRIES:
        raise UserError(f"cut would make {len(groups):,} tasks, and a scenario can have {MOST_ENTRIES:,}.")
    pieces = zip(values, _selections(splits, column, groups), strict=True)
    return [TaskSplit(f"{name}-{value}", piece, config.transform) for value, piece in pieces]


def _dealt(config: TaskConfig, kind: SeveralLabels, splits: Splits, classes: list[str]) -> list[TaskSplit]:
    """Each task has its share of the training rows and all of the others, marked with its own classes alone."""
    assert config.cut is not None
    groups, pieces = _class_groups(config.cut, classes), []
    for number, group in enumerate(groups):
        matches = match_labels(group, classes)
        if strange := [name for name in group if name not in matches]:
            raise unknown("class", strange[0], classes)
        own, piece = {classes[position] for position in matches.values()}, {}
        for split, rows in splits.items():
            share = rows.rows[number :: len(groups)] if split == "train" else rows.rows
            piece[split] = replace(rows, rows=[r._replace(target=kind.keep_classes(r.target, own)) for r in share])
        pieces.append(TaskSplit(f"{config.name}-{number + 1}", piece, config.transform))
    return pieces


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
