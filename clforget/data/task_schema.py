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

from clforget.data.image_transforms import parse_transform
from clforget.data.schema import DataConfig
from clforget.data.templates import Template
from clforget.data.validators import Name, Names, Section, Train, listed, one_of, registered, registry_of, spelt_as_in
from clforget.errors import UserError
from clforget.tasks import KINDS
from clforget.tasks.config import Decoding
from clforget.tasks.kinds.base import TaskKind
from clforget.tasks.kinds.multiple_choice import MultipleChoice
from clforget.tasks.metrics.scores import METRICS, Metric
from clforget.tasks.metrics.scores import TORCHMETRICS_PREFIX as PREFIX
from clforget.utils.extras import require
from clforget.utils.option_validation import checked_options

#: Keys that only some kinds have.
KINDS_WITH_KEY = {
    "prompt": ("text-generation", "multiple-choice", "zero-shot-classification"),
    "system": ("text-generation", "multiple-choice"),
    "generate": ("text-generation",),
    "merge_references": ("text-generation",),
    "choices": ("multiple-choice",),
    "letters": ("multiple-choice",),
    "answers": ("multiple-choice",),
    "class_names": ("zero-shot-classification",),
}


def _valid_template(text: str) -> str:
    if not Template.parse(text).fields:
        raise UserError("it names no column, so every row would be the same. Write {column} where one goes.")
    return text


def _valid_transform(text: str) -> str:
    parse_transform(text)
    return text


Transform = Annotated[str, BeforeValidator(lambda text: text or ""), AfterValidator(_valid_transform)]
Generate = Annotated[dict[str, Any], AfterValidator(lambda values: checked_options(Decoding, values, "key"))]


def from_torchmetrics(written: Any) -> Metric | None:
    """If `written` is one of its metrics, as text or as an object."""
    is_object = any(base.__module__ == "torchmetrics.metric" for base in type(written).__mro__)
    if not is_object and not str(written).startswith(PREFIX):
        return None
    from clforget.tasks.metrics.from_torchmetrics import given, named  # slow to import

    return given(written) if is_object else named(written)


def _metric_name(written: Any, info: ValidationInfo) -> str:
    """A torchmetrics metric joins the registry here."""
    known = registry_of(info).metrics
    if (metric := from_torchmetrics(written)) is None:
        return known[spelt_as_in(known, written)].name
    if known.setdefault(metric.name, metric) != metric:
        raise UserError(f"two metrics are called {metric.name}. Write each as text, with its options.")
    return metric.name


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
    #: From a label in the data to the name that it goes by.
    labels: dict[Name, Name] = {}
    prompt: Annotated[str, AfterValidator(_valid_template)] | None = None
    system: Name | None = None
    generate: Generate = {}
    merge_references: bool = False
    choices: Names | None = None
    letters: bool = False
    answers: Annotated[str, one_of("form of answers", "text", "letter", "from-0", "from-1")] | None = None
    class_names: dict[Name, Name] = {}
    where: dict[Name, Names] = {}
    transform: Transform = ""
    cut: Cut | None = None
    limit: Limit = Limit()
    metrics: Annotated[list[Annotated[str, BeforeValidator(_metric_name)]], listed] = []
    train: Train = {}
    options: dict[Name, dict[str, Any]] = {}
    max_drop: float | None = Field(None, ge=0, allow_inf_nan=False)

    _scored_only: bool = PrivateAttr(False)
    _lost_training_rows: bool = PrivateAttr(False)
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
        return isinstance(self.task_kind, MultipleChoice)

    @property
    def has_target(self) -> bool:
        return self.task_kind.prompted or not self.task_kind.per_token

    @property
    def uses_own_head(self) -> bool:
        return self.task_kind.own_head(self.name) is not None

    @property
    def needs_test_rows(self) -> bool:
        return True

    @property
    def needs_training_rows(self) -> bool:
        return not (self._scored_only or self._lost_training_rows)

    @property
    def reads_training_rows(self) -> bool:
        """A task that is only scored was trained elsewhere, so its training rows still leak, if it has any."""
        return self.needs_training_rows or self._scored_only

    @property
    def lost_training_rows(self) -> bool:
        return self._lost_training_rows

    def without_lost_files(self, folder: Path) -> Self | None:
        """For a task that needs no more training. None if nothing is left to score it on."""
        data = self.data
        gone = data.lost_splits(folder)
        if "test" in gone or ("train" in gone and not data.test):
            return None
        left = self.model_copy(update={"data": data.model_copy(update=dict.fromkeys(gone))})
        left._lost_training_rows = "train" in gone
        return left

    @model_validator(mode="after")
    def _fits_kind(self, info: ValidationInfo) -> Self:
        known = registry_of(info)
        self._kind = kind = known.kinds[self.kind]
        self._metrics = tuple(known.metrics[name] for name in dict.fromkeys(self.metrics or [kind.default_metric]))
        if METRICS["meteor"] in self._metrics:
            require("meteor")
        for key, kinds in KINDS_WITH_KEY.items():
            if getattr(self, key) and not isinstance(kind, tuple(type(KINDS[name]) for name in kinds)):
                raise UserError(f"{key} is for kind: {' or '.join(kinds)}, and this is {self.kind}.")
        if self.prompt and not kind.prompted and not set(Template.parse(self.prompt).fields) <= {"", "label"}:
            raise UserError("a class prompt has one field, {label}.")
        if kind.prompted and (unused := set(self.input or ()) - set(self.input_columns)):
            raise UserError(f"prompt takes the place of input, and leaves out {min(unused)}. Add it, or remove input.")
        if not kind.prompted and len(self.input_columns) > (2 if kind.modality == "text" and self.has_target else 1):
            raise UserError("input takes one column, or two for a pair of texts to classify.")
        if self.labels and ("number" in kind.forms or not self.has_target):
            raise UserError(f"{self.kind} has no labels to rename. Remove labels.")
        if kind.modality != "image" and (self.transform or (self.cut and self.cut.transforms)):
            raise UserError("transforms are for images. Add kind: image-classification, or remove them.")
        if not kind.has_labels and self.cut and self.cut.classes:
            raise UserError(f"{self.kind} has no classes. Cut it by a column.")
        if not kind.has_labels and self.limit.shots:
            raise UserError(f"{self.kind} has no classes to take shots of. Use limit.train.")
        for metric in self._metrics:
            # torchmetrics numbers the classes, and multiple choice has other ones in every row.
            lacks_classes = metric.name.startswith(PREFIX) and metric.form == "label" and not kind.has_labels
            if metric.form not in kind.forms or lacks_classes:
                ours = [n for n, own in known.metrics.items() if own.form in kind.forms and not n.startswith(PREFIX)]
                raise UserError(f"{metric.name} cannot score {self.kind}. These can: {', '.join(ours)}.")
        if self.needs_training_rows and not (self.data.named_sources or self.data.train):
            raise UserError("data needs train: the rows to learn from.")
        return self


class ProbeConfig(TaskConfig):
    head: Literal["fresh", "model"] = "fresh"

    @property
    def needs_training_rows(self) -> bool:
        return self.head == "fresh" and not self.uses_own_head

    @model_validator(mode="after")
    def _has_probabilities(self) -> Self:
        for metric in self._metrics if self.needs_training_rows else ():
            if metric.form == "probabilities":
                raise UserError(f"{metric.name} needs probabilities, and a probe's fresh head gives none.")
        return self


class AuditedConfig(TaskConfig):
    _scored_only: bool = PrivateAttr(True)


class ReferenceConfig(TaskConfig):
    @property
    def needs_test_rows(self) -> bool:
        return False
