"""The keys of a task, a probe or a reference set."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    PrivateAttr,
    ValidationInfo,
    model_validator,
)

from clforget.errors import UserError
from clforget.scenario.fields import Template
from clforget.scenario.section import Name, Names, Section, Train, listed, one_of, registered, registry_of
from clforget.scenario.transforms import parse_transform
from clforget.source import Source
from clforget.tasks.kind import TaskKind
from clforget.tasks.metrics import Metric
from clforget.tasks.settings import Decoding
from clforget.validation import checked_options, complete_options

SPLITS = ("train", "validation", "test")
#: With one of these keys under `data`, its splits are names. Without, they are files or folders.
NAMED_SOURCES = {"hub", "builtin", "source"}
#: Keys that only some kinds have.
KINDS_WITH_KEY = {
    "prompt": ("text-generation", "multiple-choice", "zero-shot-classification"),
    "system": ("text-generation", "multiple-choice"),
    "generate": ("text-generation",),
    "merge_references": ("text-generation",),
    "choices": ("multiple-choice",),
    "letters": ("multiple-choice",),
    "class_names": ("zero-shot-classification",),
}


def _valid_template(text: str) -> str:
    if not Template.parse(text).fields:
        raise UserError("it names no column, so every row would be the same. Write {column} where one goes.")
    return text


def _valid_transform(text: str) -> str:
    parse_transform(text)
    return text


Split = Annotated[str, one_of("split", *SPLITS)]
Transform = Annotated[str, BeforeValidator(lambda text: text or ""), AfterValidator(_valid_transform)]
Generate = Annotated[dict[str, Any], AfterValidator(lambda values: checked_options(Decoding, values, "key"))]


def _for_each_split(sheet: Any) -> Any:
    return sheet if isinstance(sheet, dict) else dict.fromkeys(SPLITS, sheet)


class DataConfig(Section):
    hub: Name | None = None
    config: Name | None = None
    revision: Name | None = None
    builtin: Annotated[str, one_of("built-in data set", "digits")] | None = None
    source: Annotated[str, registered("sources")] | None = None
    options: dict[str, Any] = {}
    train: Name | None = None
    validation: Name | None = None
    test: Name | None = None
    columns: Names | None = None
    sheet: Annotated[dict[Split, Name], BeforeValidator(_for_each_split)] = {}
    holdout: float = Field(0.2, gt=0, lt=1)

    _plugin: Source | None = PrivateAttr(None)

    @property
    def plugin(self) -> Source | None:
        return self._plugin

    @property
    def named_sources(self) -> list[str]:
        return sorted(key for key in NAMED_SOURCES if getattr(self, key))

    @model_validator(mode="after")
    def _one_source(self, info: ValidationInfo) -> Self:
        if len(self.named_sources) > 1:
            raise UserError(f"give {self.named_sources[0]} or {self.named_sources[1]}, not both.")
        if self.source:
            source = registry_of(info).sources[self.source]
            self._plugin = source(**complete_options(source, self.options))
        elif self.options:
            raise UserError("options belong to a plugin's source. Add source, or remove them.")
        if not (self.named_sources or self.train or self.test):
            raise UserError("say where the rows are: {hub: ID} or {train: FILE, test: FILE}.")
        if (self.config or self.revision) and not self.hub:
            raise UserError("config and revision belong to a hub data set. Add hub, or remove them.")
        return self


class Limit(Section):
    train: PositiveInt | None = None
    validation: PositiveInt | None = None
    test: PositiveInt | None = None
    shots: PositiveInt | None = None


def _count_or_groups(value: Any) -> Any:
    """Tell the two forms apart here, so that a mistake gets one message and not one for each."""
    if isinstance(value, list):
        return [[str(label) for label in (group if isinstance(group, list) else [group])] for group in value]
    if not str(value).isdecimal() or int(value) < 1:
        raise UserError("give a number of tasks, or each task's labels, such as [[a, b], [c, d]].")
    return int(value)


class Cut(Section):
    classes: Annotated[int | list[list[str]], BeforeValidator(_count_or_groups)] | None = None
    seed: NonNegativeInt | None = None
    column: Name | None = None
    values: Names | None = None
    transforms: Annotated[dict[Name, Transform], Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if sum(bool(way) for way in (self.classes, self.column, self.transforms)) != 1:
            raise UserError("give exactly one of classes, column and transforms.")
        if self.values and not self.column:
            raise UserError("values goes with column.")
        if self.seed is not None and not isinstance(self.classes, int):
            raise UserError("seed goes with a number in classes.")
        return self


class TaskConfig(Section):
    name: Name
    kind: Annotated[str, registered("kinds")] = "text-classification"
    data: DataConfig
    input: Names | None = None
    target: Name = "label"
    prompt: Annotated[str, AfterValidator(_valid_template)] | None = None
    system: Name | None = None
    generate: Generate = {}
    merge_references: bool = False
    choices: Names | None = None
    letters: bool = False
    class_names: dict[Name, Name] = {}
    where: dict[Name, Names] = {}
    transform: Transform = ""
    cut: Cut | None = None
    limit: Limit = Limit()
    metrics: Annotated[list[Annotated[str, registered("metrics")]], listed] = []
    train: Train = {}
    options: dict[Name, dict[str, Any]] = {}
    max_drop: float | None = Field(None, ge=0, allow_inf_nan=False)

    _scored_only: bool = PrivateAttr(False)
    _kind: TaskKind = PrivateAttr()
    _metrics: tuple[Metric, ...] = PrivateAttr()

    @property
    def task_kind(self) -> TaskKind:
        return self._kind

    @property
    def task_metrics(self) -> tuple[Metric, ...]:
        """The first is the task's score."""
        return self._metrics

    @property
    def input_columns(self) -> list[str]:
        if self.prompt and self.task_kind.prompted:
            return Template.parse(self.prompt).fields
        return self.input or [self.task_kind.modality]

    @property
    def ranks_choices(self) -> bool:
        return self.kind == "multiple-choice"

    @property
    def has_target(self) -> bool:
        return self.kind != "language-modeling"

    @property
    def uses_own_head(self) -> bool:
        return self.task_kind.own_head(self.name) is not None

    @property
    def needs_test_rows(self) -> bool:
        return True

    @property
    def needs_training_rows(self) -> bool:
        return not self._scored_only

    def without_lost_files(self, folder: Path) -> Self | None:
        """For a task that needs no more training. None if nothing is left to score it on."""
        data = self.data
        named = {} if data.named_sources else {"train": data.train, "validation": data.validation, "test": data.test}
        gone = [split for split, name in named.items() if name and not (folder / Path(name).expanduser()).exists()]
        if "test" in gone or ("train" in gone and not data.test):
            return None
        left = self.model_copy(update={"data": data.model_copy(update=dict.fromkeys(gone))})
        left._scored_only = self._scored_only or "train" in gone
        return left

    @model_validator(mode="after")
    def _fits_kind(self, info: ValidationInfo) -> Self:
        known = registry_of(info)
        self._kind = kind = known.kinds[self.kind]
        self._metrics = tuple(known.metrics[name] for name in dict.fromkeys(self.metrics or [kind.default_metric]))
        for key, kinds in KINDS_WITH_KEY.items():
            if getattr(self, key) and self.kind not in kinds:
                raise UserError(f"{key} is for kind: {' or '.join(kinds)}, and this is {self.kind}.")
        if self.prompt and not kind.prompted and not set(Template.parse(self.prompt).fields) <= {"", "label"}:
            raise UserError("a class prompt has one field, {label}.")
        if kind.prompted and (unused := set(self.input or ()) - set(self.input_columns)):
            raise UserError(f"prompt takes the place of input, and leaves out {min(unused)}. Add it, or remove input.")
        if not kind.prompted and len(self.input_columns) > (2 if kind.modality == "text" and self.has_target else 1):
            raise UserError("input takes one column, or two for a pair of texts to classify.")
        if kind.modality != "image" and (self.transform or (self.cut and self.cut.transforms)):
            raise UserError("transforms are for images. Add kind: image-classification, or remove them.")
        if not kind.has_labels and self.cut and self.cut.classes:
            raise UserError(f"{self.kind} has no classes. Cut it by a column.")
        if not kind.has_labels and self.limit.shots:
            raise UserError(f"{self.kind} has no classes to take shots of. Use limit.train.")
        fitting = [name for name, metric in known.metrics.items() if metric.form in kind.forms]
        for metric in self._metrics:
            if metric.name not in fitting:
                raise UserError(f"{metric.name} cannot score {self.kind}. These can: {', '.join(fitting)}.")
        if self.needs_training_rows and not (self.data.named_sources or self.data.train):
            raise UserError("data needs train: the rows to learn from.")
        return self


class ProbeConfig(TaskConfig):
    head: Literal["fresh", "model"] = "fresh"

    @property
    def needs_training_rows(self) -> bool:
        return self.head == "fresh" and not self.uses_own_head


class AuditedConfig(TaskConfig):
    _scored_only: bool = PrivateAttr(True)


class ReferenceConfig(TaskConfig):
    @property
    def needs_test_rows(self) -> bool:
        return False
