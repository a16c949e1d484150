"""A scenario with its data read, cut into tasks and sampled. No model is loaded for this."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from clforget.errors import UserError, unknown, within
from clforget.hashing import digest
from clforget.scenario.cells import commonest_spellings
from clforget.scenario.config import Scenario, TaskConfig
from clforget.scenario.cuts import Piece, Splits, cut, labels_of, select
from clforget.scenario.images import open_image
from clforget.scenario.rows import Rows
from clforget.scenario.sources import read_splits
from clforget.tasks.labels import fold

DEFAULT_ORDER = "default"


@dataclass(frozen=True)
class TaskData:
    name: str
    config: TaskConfig
    splits: Splits
    transform: str

    @property
    def labels(self) -> list[str]:
        if not self.config.task_kind.has_labels:
            return []
        return labels_of(self.splits.get("train") or self.splits["test"])

    @property
    def metrics(self) -> list[str]:
        return self.config.metrics or [self.config.task_kind.default_metric]

    @cached_property
    def contents(self) -> dict[str, list[str]]:
        """For each split, what identifies each row's input: its folded text, or a hash of its image."""
        if self.config.task_kind.modality == "image":
            return {s: [digest(rows.image_bytes(p)) for p in range(len(rows))] for s, rows in self.splits.items()}
        return {split: [fold(str(text)) for text in rows.texts()] for split, rows in self.splits.items()}


@dataclass(frozen=True)
class Prepared:
    scenario: Scenario
    tasks: list[TaskData]
    probes: list[TaskData]
    orders: dict[str, list[str]]
    warnings: list[str] = field(default_factory=list)


def prepare(scenario: Scenario, data_root: Path | None) -> Prepared:
    warnings: list[str] = []
    with within(scenario.origin):
        tasks, probes = (
            [task for config in configs for task in _read(config, scenario.folder, data_root, warnings.append)]
            for configs in (scenario.tasks, scenario.probes)
        )
        for name, count in Counter(task.name for task in [*tasks, *probes]).items():
            if count > 1:
                raise UserError(f"{count} tasks or probes are called {name!r}. Give each its own name.")
        names = [task.name for task in tasks]
        _check_orders(scenario.orders, names)
    return Prepared(scenario, tasks, probes, scenario.orders or {DEFAULT_ORDER: names}, warnings)


def _read(config: TaskConfig, folder: Path, data_root: Path | None, warn: Callable[[str], None]) -> list[TaskData]:
    with within(config.name):
        cut_by = [config.cut.column] if config.cut and config.cut.column else []
        wanted = [*config.input_columns, config.target, *config.where, *cut_by]
        tables = read_splits(config.data, wanted, folder, data_root)
        if "train" not in tables and (config.needs_training_rows or "test" not in tables):
            raise UserError("the data set has no split called train. Name its splits under data.")
        if not config.needs_training_rows and "test" in tables:
            tables = {"test": tables["test"]}
        read = {split: Rows.read(table, split, config, warn) for split, table in tables.items()}
        if config.task_kind.has_labels:
            read = _one_spelling(read)
        if "test" not in read:  # before any cut, so that a row is on the same side in every task
            held_out = max(1, round(len(read["train"]) * config.data.holdout))
            read["train"], read["test"] = read["train"].divide(len(read["train"]) - held_out)
        splits: Splits = read if config.needs_training_rows else {"test": read["test"]}
        for column, values in config.where.items():
            splits = select(splits, column, values)
        return [_sampled(piece, config) for piece in cut(config, splits)]


def _one_spelling(splits: Mapping[str, Rows]) -> dict[str, Rows]:
    """Labels take their commonest spelling in the training rows. Names that a data set declares stay."""
    spellings: dict[str, str] = {}
    for split in sorted(splits, key=lambda split: split == "train"):
        spellings |= commonest_spellings(splits[split].targets)
    return {
        split: rows
        if rows.table.find(rows.config.target) in rows.table.class_names
        else replace(rows, rows=[row._replace(target=spellings[fold(row.target)]) for row in rows.rows])
        for split, rows in splits.items()
    }


def _sampled(piece: Piece, config: TaskConfig) -> TaskData:
    splits = dict(piece.splits)
    if config.limit.validation and "validation" not in splits and "train" in splits:
        spare = len(splits["train"]) - config.limit.validation
        if spare < 1:
            raise UserError(f"limit.validation takes all {len(splits['train'])} training rows. Lower it.")
        splits["train"], splits["validation"] = splits["train"].divide(spare)
    for split, rows in splits.items():
        if not rows:
            raise UserError(f"{piece.name} has no {split} rows.")
        if limit := getattr(config.limit, split):
            splits[split] = rows = rows.divide(limit)[0]
        if config.task_kind.modality == "image":
            for position in range(len(rows)):
                open_image(rows, position)
    return TaskData(piece.name, config, splits, piece.transform)


def _check_orders(orders: Mapping[str, list[str]], tasks: list[str]) -> None:
    for order, names in orders.items():
        with within(f"orders.{order}"):
            for name in names:
                if name not in tasks:
                    raise unknown("task", name, tasks)
                if names.count(name) > 1:
                    raise UserError(f"{name} is there twice. To revisit it, add it again under another name.")
