"""Keeping the rows that a model is trained on out of its scores."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

from clforget.errors import UserError

if TYPE_CHECKING:
    from clforget.scenario.prepare import Prepared, TaskData


def without_leaks(prepared: Prepared, trained_on: Collection[str], *, tuning: bool, keep_validation: bool) -> Prepared:
    """Test rows that are also training rows move to the split `leaked`. Validation rows that are either are dropped.

    A name has the same test rows in all of its runs, so that they compare. A row therefore leaks if any run that
    scores it trains on it. `trained_on` are the hashes of what a checkpoint has learnt already.
    """
    scenario, by_name = prepared.scenario, {task.name: task for task in prepared.tasks}
    pretrained = _hashes(prepared.pretraining, "train")
    always = {*trained_on, *pretrained, *_hashes(prepared.references, "train")}
    orders_of: dict[str, list[str]] = {}
    for order, names in prepared.orders.items():
        for name in names:
            orders_of.setdefault(name, []).append(order)

    @cache
    def hashes_in(orders: tuple[str, ...], split: str) -> set[str]:
        return _hashes({name: by_name[name] for o in orders for name in prepared.orders[o]}.values(), split)

    probed = _hashes([*prepared.probes, *(prepared.tasks if scenario.probe_others else [])], "test")

    def cleaned(task: TaskData, trained: list[set[str]], tested: list[set[str]]) -> TaskData:
        unfit = [] if keep_validation else [*trained, *tested, _hashes([task], "test")]
        clean = _without(task, trained, unfit, prepared.warnings.append)
        stops_early = {**scenario.train, **task.config.train}.get("patience")
        lost = "validation" in task.splits and "validation" not in clean.splits
        if lost and (tuning or stops_early) and task.name in orders_of:
            raise UserError(
                f"{task.name}: every validation row is also a training or a test row. "
                "Give other rows in data.validation, or remove it and set limit.validation."
            )
        if task.config.keeps_training_rows:
            return clean
        return replace(clean, splits={split: rows for split, rows in clean.splits.items() if split != "train"})

    def scored(task: TaskData) -> TaskData:
        everywhere = scenario.probe_others or task.name not in by_name
        orders = tuple(prepared.orders if everywhere else orders_of.get(task.name, ()))
        fitted = set() if task.config.uses_pretrained_head else _hashes([task], "train")  # as a probe's fresh head is
        return cleaned(task, [always, fitted, hashes_in(orders, "train")], [probed, hashes_in(orders, "test")])

    return replace(
        prepared,
        tasks=list(map(scored, prepared.tasks)),
        probes=list(map(scored, prepared.probes)),
        pretraining=[cleaned(task, [pretrained], []) for task in prepared.pretraining],
    )


def _hashes(tasks: Iterable[TaskData], split: str) -> set[str]:
    if split == "train":
        return {key for task in tasks for key in task.training_inputs}
    return {key for task in tasks for identity in task.identities.get(split, ()) for key in identity}


def _without(task: TaskData, trained: list[set[str]], unfit: list[set[str]], warn: Callable[[str], None]) -> TaskData:
    def among(split: str, known: list[set[str]]) -> list[bool]:
        return [any(key in keys for key in row for keys in known) for row in task.identities.get(split, ())]

    splits, leaked, dropped = dict(task.splits), among("test", trained), among("validation", unfit)
    if any(leaked):
        splits["leaked"] = splits["test"].keep(leaked)
        splits["test"] = splits["test"].keep(not row for row in leaked)
        outcome = "it has no score" if all(leaked) else "they are left out of its score"
        warn(f"{task.name}: {sum(leaked)} of {len(leaked)} test rows are also training rows, so {outcome}")
    if any(dropped):
        if rest := splits.pop("validation").keep(not row for row in dropped):
            splits["validation"] = rest
        warn(
            f"{task.name}: {sum(dropped)} of {len(dropped)} validation rows are training or test rows, and are dropped"
        )
    return replace(task, splits=splits) if any(leaked) or any(dropped) else task
