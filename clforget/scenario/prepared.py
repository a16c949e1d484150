"""A scenario with its data read, cut into tasks and sampled. No model is loaded for this."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from clforget.errors import UserError, unknown, within
from clforget.hashing import digest
from clforget.scenario.cells import commonest_spellings
from clforget.scenario.choices import as_asked, chooses_among_labels, with_right_choices
from clforget.scenario.config import Scenario
from clforget.scenario.cuts import Piece, Splits, all_labels, cut, labels_of, select
from clforget.scenario.fields import Template, with_fields
from clforget.scenario.images import open_image
from clforget.scenario.rows import Rows
from clforget.scenario.sources import read_splits
from clforget.scenario.task_config import TaskConfig
from clforget.tasks.labels import fold, match_labels
from clforget.tasks.metrics import Metric

DEFAULT_ORDER = "default"
CLASS_PROMPT = "a photo of a {label}."


@dataclass(frozen=True)
class TaskData:
    name: str
    config: TaskConfig
    splits: Splits
    transform: str
    #: In zero-shot classification, the prompt of every label in the data, whether it is sampled or not.
    class_prompts: Mapping[str, str]

    @property
    def labels(self) -> list[str]:
        if not self.config.task_kind.has_labels:
            return []
        return list(self.class_prompts) or labels_of(self.splits.get("train") or self.splits["test"])

    @property
    def metrics(self) -> tuple[Metric, ...]:
        return self.config.task_metrics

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
    references: list[TaskData]
    pretraining: list[TaskData]
    orders: dict[str, list[str]]
    warnings: list[str] = field(default_factory=list)

    @property
    def entries(self) -> list[TaskData]:
        return [*self.pretraining, *self.tasks, *self.probes, *self.references]


def prepare(
    scenario: Scenario,
    data_root: Path | None,
    *,
    learnt: Collection[str] = (),
    tuning: bool = False,
    trained_on: Collection[str] = (),
    split_by_row: bool = False,
) -> Prepared:
    """The files of `learnt` tasks may be gone. For `tuning`, a task without validation rows has some held out."""
    warnings: list[str] = []
    with within(scenario.origin):
        left = [_what_is_left(config, scenario.folder, learnt) for config in scenario.tasks]
        tasks, probes, references, pretraining = (
            [
                task
                for config in filter(None, configs)
                for task in _read(config, scenario.folder, data_root, warnings.append, tuning and configs is left)
            ]
            for configs in (left, scenario.probes, scenario.references, scenario.pretraining)
        )
        for name, count in Counter(task.name for task in [*tasks, *probes, *references, *pretraining]).items():
            if count > 1:
                raise UserError(f"{count} tasks or probes are called {name!r}. Give each its own name.")
        names = [task.name for task in tasks]
        orders = {
            order: [name for name in listed if name in names or name not in learnt]
            for order, listed in scenario.orders.items()
        }
        _check_orders(orders, names)
        if scenario.heads == "shared" and not scenario.independent and sum(bool(t.class_prompts) for t in tasks) > 1:
            raise UserError("each zero-shot task ranks its own labels, so they cannot share a head. Remove heads.")
    usual = {name: [name] for name in names} if scenario.independent else {DEFAULT_ORDER: names}
    return Prepared(scenario, tasks, probes, references, pretraining, orders or usual, warnings)


def _what_is_left(config: TaskConfig, folder: Path, learnt: Collection[str]) -> TaskConfig | None:
    is_learnt = any(name.startswith(f"{config.name}-") for name in learnt) if config.cut else config.name in learnt
    return config.without_lost_files(folder) if is_learnt else config


def _read(
    config: TaskConfig, folder: Path, data_root: Path | None, warn: Callable[[str], None], validated: bool
) -> list[TaskData]:
    with within(config.name):
        cut_by = [config.cut.column] if config.cut and config.cut.column else []
        targets = [config.target, *(config.choices or [])] if config.has_target else []
        wanted = [*config.input_columns, *targets, *config.where, *cut_by]
        tables = read_splits(config.data, wanted, folder, data_root)
        if "train" not in tables and (config.needs_training_rows or "test" not in tables):
            raise UserError("the data set has no split called train. Name its splits under data.")
        if not config.needs_training_rows and "test" in tables:
            tables.pop("train", None)
        if not config.needs_test_rows:
            tables = {"train": tables["train"]}
        read = {split: Rows.read(with_fields(table, wanted), split, config, warn) for split, table in tables.items()}
        if config.ranks_choices and not chooses_among_labels(read):
            read = with_right_choices(read, warn)
        elif config.ranks_choices or config.task_kind.has_labels:
            read = _one_spelling(read)
        if config.merge_references:
            read = {split: rows.merged([*config.where, *cut_by]) for split, rows in read.items()}
        # Before any cut, so that a row is on the same side in every task.
        if "test" not in read and config.needs_test_rows:
            held_out = max(1, round(len(read["train"]) * config.data.holdout))
            read["train"], read["test"] = read["train"].divide(len(read["train"]) - held_out)
        splits: Splits = {split: rows for split, rows in read.items() if split != "train" or config.needs_training_rows}
        for column, values in config.where.items():
            splits = select(splits, column, values)
        pieces = cut(config, splits)
        if validated and not config.limit.validation and "validation" not in splits and "train" in splits:
            config = _with_validation(config, min(len(piece.splits["train"]) for piece in pieces))
            warn(f"{config.name} has no validation rows, so {config.limit.validation} training rows are held out")
        return [_sampled(piece, config) for piece in pieces]


def _with_validation(config: TaskConfig, training_rows: int) -> TaskConfig:
    count = min(max(1, round(training_rows * config.data.holdout)), config.limit.test or training_rows)
    return config.model_copy(update={"limit": config.limit.model_copy(update={"validation": count})})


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
    splits = as_asked(piece.splits, letters=config.letters) if config.ranks_choices else dict(piece.splits)
    zero_shot = config.task_kind.has_labels and config.uses_own_head
    class_prompts = _class_prompts(all_labels(splits), config) if zero_shot else {}
    if config.limit.validation and config.needs_test_rows and "validation" not in splits and "train" in splits:
        spare = len(splits["train"]) - config.limit.validation
        if spare < 1:
            raise UserError(f"limit.validation takes all {len(splits['train'])} training rows. Lower it.")
        splits["train"], splits["validation"] = splits["train"].divide(spare)
    for split, rows in splits.items():
        if not rows:
            raise UserError(f"{piece.name} has no {split} rows.")
        if config.limit.shots and split == "train":
            splits[split] = rows = rows.shots(config.limit.shots)
        if limit := getattr(config.limit, split):
            splits[split] = rows = rows.divide(limit)[0]
        if "text" in config.task_kind.forms and split == "train":
            splits[split] = rows.one_reference_each()
        if config.task_kind.modality == "image":
            for position in range(len(rows)):
                open_image(rows, position)
    return TaskData(piece.name, config, splits, piece.transform, class_prompts)


def _class_prompts(labels: list[str], config: TaskConfig) -> dict[str, str]:
    names = {label: label.replace("_", " ") for label in labels}
    matches = match_labels(list(config.class_names), labels)
    for label, name in config.class_names.items():
        if label in matches:
            names[labels[matches[label]]] = name
        elif not (config.cut or config.where):  # which leave labels out on purpose
            raise UserError(f"class_names: {unknown('label', label, labels)}")
    template = Template.parse(config.prompt or CLASS_PROMPT)
    return {label: template.fill({"": name, "label": name}) for label, name in names.items()}


def _check_orders(orders: Mapping[str, list[str]], tasks: list[str]) -> None:
    for order, names in orders.items():
        with within(f"orders.{order}"):
            for name in names:
                if name not in tasks:
                    raise unknown("task", name, tasks)
                if names.count(name) > 1:
                    raise UserError(f"{name} is there twice. To revisit it, add it again under another name.")
