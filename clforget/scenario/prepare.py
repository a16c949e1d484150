"""A scenario with its data read, cut into tasks and sampled. No model is loaded for this."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from clforget.data.cells import as_text, filled_inputs
from clforget.data.images import white_levels_of
from clforget.data.labels import all_labels
from clforget.data.loading import read_splits
from clforget.data.row_identity import Identity
from clforget.data.rows import Rows, Sides, Splits
from clforget.data.templates import with_fields
from clforget.errors import UserError, unknown, within
from clforget.kinds.several_labels import SeveralLabels
from clforget.scenario.bundled import bundled
from clforget.scenario.labels import check_scored_labels, renamed
from clforget.scenario.leaks import without_leaks
from clforget.scenario.schema import Scenario
from clforget.scenario.task_schema import TaskConfig
from clforget.scenario.task_splits import TaskSplit, cut, select
from clforget.tasks.metrics.scores import Metric

DEFAULT_ORDER = "default"


@dataclass(frozen=True)
class TaskData:
    name: str
    config: TaskConfig
    #: `train`, `validation` and `test`, and as `leaked` the test rows that are also training rows.
    splits: Splits
    transform: str
    #: In zero-shot classification, the prompt of every label in the data, whether it is sampled or not.
    class_prompts: Mapping[str, str]
    white_levels: dict[str, int]

    @property
    def labels(self) -> list[str]:
        return list(self.class_prompts) or all_labels(self.labelled)

    @property
    def labelled(self) -> Splits:
        """The rows that say what its labels are: the training rows, or without any the test rows."""
        names = ["train"] if "train" in self.splits else ["test", "leaked"]
        return {split: self.splits[split] for split in names if split in self.splits}

    @property
    def metrics(self) -> tuple[Metric, ...]:
        return self.config.task_metrics

    @cached_property
    def identities(self) -> dict[str, list[Identity]]:
        return {split: rows.identities(self.transform) for split, rows in self.splits.items()}

    @cached_property
    def test_inputs(self) -> dict[str, str]:
        """By each test row's id, a hash of its input before any transform."""
        rows = self.splits["test"]
        return {id_: identity[0] for id_, identity in zip(rows.ids, rows.identities(), strict=True)}

    @cached_property
    def training_inputs(self) -> list[str]:
        """The hashes that a later `prepare` takes as `trained_on`."""
        trained = (
            [*self.identities["train"], *self.splits["train"].inner_identities()] if "train" in self.splits else []
        )
        return sorted({key for identity in trained for key in identity})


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
    """The files of `learnt` tasks may be gone. For `tuning`, a task without validation rows has some held out.

    `trained_on` are the `training_inputs` of a checkpoint's tasks. `split_by_row` holds out and samples the rows that
    results of format 1 did, which may part a row from its repeats.
    """
    warnings: list[str] = []
    shared: Sides = {}

    def sides() -> Sides | None:
        return None if split_by_row else {} if scenario.independent else shared

    # A bundled scenario has no files beside it.
    folder = data_root if data_root and Path(scenario.origin) in bundled().values() else scenario.folder
    with within(scenario.origin):
        left = [_what_is_left(config, folder, learnt) for config in scenario.tasks]
        gone = [config for config in scenario.references if learnt and "train" in config.data.lost_splits(folder)]
        warnings += [f"the files of the reference {config.name} are gone, so it is left out" for config in gone]
        kept = [config for config in scenario.references if config not in gone]
        read = [
            [_read(config, folder, data_root, warnings.append, sides()) for config in filter(None, configs)]
            for configs in (left, scenario.probes, kept, scenario.pretraining)
        ]
        check_scored_labels(scenario, [*read[0], *read[3]], read[1], inherits_head=bool(learnt))
        tasks, probes, references, pretraining = (
            [
                task
                for config, splits in group
                for task in _tasks(config, splits, warnings.append, sides(), validated=tuning and group is read[0])
            ]
            for group in read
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
        prepared = Prepared(scenario, tasks, probes, references, pretraining, orders or usual, warnings)
        return without_leaks(prepared, trained_on, tuning=tuning, keep_validation=split_by_row)


def _what_is_left(config: TaskConfig, folder: Path, learnt: Collection[str]) -> TaskConfig | None:
    is_learnt = any(name.startswith(f"{config.name}-") for name in learnt) if config.cut else config.name in learnt
    return config.without_lost_files(folder) if is_learnt else config


def _read(
    config: TaskConfig, folder: Path, data_root: Path | None, warn: Callable[[str], None], sides: Sides | None
) -> tuple[TaskConfig, Splits]:
    with within(config.name):
        if config.data.lm_eval:
            config, tables = config.with_harness(folder)
            return config, {split: Rows.read(table, split, config, warn) for split, table in tables.items()}
        kind = config.task_kind
        wanted = [*config.input_columns, *kind.target_columns(config), *config.grouping_columns]
        tables = read_splits(config.data, wanted, folder, data_root, images=kind.modality == "image")
        if "train" not in tables and (config.needs_training_rows or "test" not in tables):
            raise UserError("the data set has no split called train. Name its splits under data.")
        tables = renamed({split: with_fields(table, wanted) for split, table in tables.items()}, config)
        if not config.reads_training_rows and "test" in tables:
            tables.pop("train", None)
        if not config.needs_test_rows:
            tables = {"train": tables["train"]}
        read = {split: Rows.read(table, split, config, warn) for split, table in tables.items()}
        if config.data.corpus and config.needs_test_rows:
            corpus = _corpus(config, folder, data_root)
            read = {split: replace(rows, corpus=corpus) for split, rows in read.items()}
        read = dict(kind.after_reading(read, config))
        # Before any cut, so that a row is on the same side in every task.
        if "test" not in read and config.needs_test_rows:
            held_out = max(1, round(len(read["train"]) * config.data.holdout))
            read["train"], read["test"] = read["train"].divide(len(read["train"]) - held_out, sides)
        splits: Splits = {split: rows for split, rows in read.items() if split != "train" or config.reads_training_rows}
        for column, values in config.where.items():
            splits = select(splits, column, values)
        kind.check_rows(splits)
        return config, splits


def _corpus(config: TaskConfig, folder: Path, data_root: Path | None) -> list[str]:
    """Its column has the name of the documents', or is called text."""
    with within("corpus"):
        column = config.input_columns[1]
        table = read_splits(config.data.of_corpus, [column], folder, data_root)["test"]
        column = "text" if table.has("text") and not table.has(column) else column
        filled_inputs(table, [column])
        return list(map(as_text, table.columns[table.find(column)]))


def _tasks(
    config: TaskConfig, splits: Splits, warn: Callable[[str], None], sides: Sides | None, *, validated: bool
) -> list[TaskData]:
    with within(config.name):
        pieces = cut(config, splits)
        if validated and not config.limit.validation and "validation" not in splits and "train" in splits:
            config = _with_validation(config, min(len(piece.splits["train"]) for piece in pieces))
            warn(f"{config.name} has no validation rows, so {config.limit.validation} training rows are held out")
        return [_sampled(piece, config, sides) for piece in pieces]


def _with_validation(config: TaskConfig, training_rows: int) -> TaskConfig:
    count = min(max(1, round(training_rows * config.data.holdout)), config.limit.test or training_rows)
    return config.model_copy(update={"limit": config.limit.model_copy(update={"validation": count})})


def _sampled(piece: TaskSplit, config: TaskConfig, sides: Sides | None) -> TaskData:
    splits = dict(config.task_kind.after_task_split(piece.splits))
    class_prompts = config.task_kind.class_prompts(splits, config)
    if config.limit.validation and config.needs_test_rows and "validation" not in splits and "train" in splits:
        spare = len(splits["train"]) - config.limit.validation
        if spare < 1:
            raise UserError(f"limit.validation takes all {len(splits['train'])} training rows. Lower it.")
        splits["train"], splits["validation"] = splits["train"].divide(spare, sides)
    for split, rows in splits.items():
        if not rows and (split != "train" or config.needs_training_rows):
            raise UserError(f"{piece.name} has no {split} rows.")
        if split != "train":
            splits[split] = rows = config.task_kind.scored_rows(rows)
        if config.limit.shots and split == "train":
            splits[split] = rows = rows.shots(config.limit.shots)
        if limit := getattr(config.limit, split):
            splits[split] = rows = rows.sample(limit, every_label=sides is None or split == "train")
        if split == "train":
            splits[split] = config.task_kind.training_rows(rows)
    if isinstance(kind := config.task_kind, SeveralLabels) and not kind.classes_among(
        all_labels({"": splits.get("train") or splits["test"]})
    ):
        raise UserError(f"the rows that are left for {piece.name} have no label. Give it more rows, or more classes.")
    white_levels = white_levels_of(splits.values()) if config.task_kind.modality == "image" else {}
    return TaskData(piece.name, config, splits, piece.transform, class_prompts, white_levels)


def _check_orders(orders: Mapping[str, list[str]], tasks: list[str]) -> None:
    for order, names in orders.items():
        with within(f"orders.{order}"):
            for name in names:
                if name not in tasks:
                    raise unknown("task", name, tasks)
                if names.count(name) > 1:
                    raise UserError(f"{name} is there twice. To revisit it, add it again under another name.")
