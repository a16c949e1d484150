"""The keys of a scenario file."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    PrivateAttr,
    model_validator,
)

from clforget.errors import UserError, unknown
from clforget.scenario.fields import Template
from clforget.scenario.transforms import parse_transform
from clforget.tasks import KINDS
from clforget.tasks.kind import TaskKind
from clforget.tasks.metrics import METRICS
from clforget.tasks.settings import Decoding, TrainSettings
from clforget.validation import checked_options

DIAGNOSTICS = ("layers", "agreement", "geometry", "tsne")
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


def _one_of(what: str, *known: str) -> Callable[[Any], str]:
    def letters(name: Any) -> str:
        return re.sub(r"[-_ ]", "", str(name).lower())

    def check(name: Any) -> str:
        found = {letters(own): own for own in known}.get(letters(name))
        if found is None:
            raise unknown(what, name, known)
        return found

    return check


def _valid_template(text: str) -> str:
    if not Template.parse(text).fields:
        raise UserError("it names no column, so every row would be the same. Write {column} where one goes.")
    return text


def _all_or_some(value: Any) -> Any:
    switch = {"true": DIAGNOSTICS, "all": DIAGNOSTICS, "false": ()}
    return value if isinstance(value, list | tuple) else switch.get(str(value).lower(), [value])


def _valid_transform(text: str) -> str:
    parse_transform(text)
    return text


_listed = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
Name = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Name], _listed, Field(min_length=1)]
Metric = Annotated[str, BeforeValidator(_one_of("metric", *METRICS))]
Transform = Annotated[str, BeforeValidator(lambda text: text or ""), AfterValidator(_valid_transform)]
Train = Annotated[dict[str, Any], AfterValidator(lambda values: checked_options(TrainSettings, values, "key"))]
Generate = Annotated[dict[str, Any], AfterValidator(lambda values: checked_options(Decoding, values, "key"))]
Diagnostic = Annotated[str, BeforeValidator(_one_of("diagnostic", *DIAGNOSTICS))]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, written: Any) -> Any:
        if not isinstance(written, Mapping):
            return written
        for key in written:
            if key not in cls.model_fields:
                raise unknown("key", key, cls.model_fields)
        return {key: value for key, value in written.items() if value is not None}


class ModelConfig(Section):
    id: Name
    revision: str | None = None
    dtype: Literal["float32", "bfloat16"] = "float32"
    image_size: PositiveInt | None = None


class DataConfig(Section):
    """With `hub` or `builtin`, the splits are names. Without, they are files or folders."""

    hub: Name | None = None
    config: Name | None = None
    revision: Name | None = None
    builtin: Annotated[str, BeforeValidator(_one_of("built-in data set", "digits"))] | None = None
    train: Name | None = None
    validation: Name | None = None
    test: Name | None = None
    columns: Names | None = None
    holdout: float = Field(0.2, gt=0, lt=1)

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.hub and self.builtin:
            raise UserError("give hub or builtin, not both.")
        if not (self.hub or self.builtin or self.train or self.test):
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
    kind: Annotated[str, BeforeValidator(_one_of("kind", *KINDS))] = "text-classification"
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
    metrics: Annotated[list[Metric], _listed] = []
    train: Train = {}
    options: dict[Name, dict[str, Any]] = {}

    @property
    def task_kind(self) -> TaskKind:
        return KINDS[self.kind]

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
        return True

    @model_validator(mode="after")
    def _fits_kind(self) -> Self:
        kind = self.task_kind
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
        fitting = [name for name, metric in METRICS.items() if metric.form in kind.forms]
        for name in self.metrics:
            if name not in fitting:
                raise UserError(f"{name} cannot score {self.kind}. These can: {', '.join(fitting)}.")
        if self.needs_training_rows and not (self.data.hub or self.data.builtin or self.data.train):
            raise UserError("data needs train: the rows to learn from.")
        return self


class ProbeConfig(TaskConfig):
    head: Literal["fresh", "model"] = "fresh"

    @property
    def needs_training_rows(self) -> bool:
        return self.head == "fresh" and not self.uses_own_head


class ReferenceConfig(TaskConfig):
    @property
    def needs_test_rows(self) -> bool:
        return False


class Scenario(Section):
    name: Name
    model: Annotated[ModelConfig, BeforeValidator(lambda model: {"id": model} if isinstance(model, str) else model)]
    heads: Annotated[str, BeforeValidator(_one_of("kind of heads", "per-task", "shared"))] = "per-task"
    train: Train = {}
    #: Already merged into the tasks and probes when a scenario is validated.
    defaults: dict[str, Any] = {}
    tasks: list[TaskConfig] = Field(min_length=1)
    probes: list[ProbeConfig] = []
    references: list[ReferenceConfig] = []
    pretraining: list[TaskConfig] = []
    orders: dict[Name, Names] = {}
    independent: bool = False
    probe_others: bool = False
    diagnostics: Annotated[list[Diagnostic], BeforeValidator(_all_or_some)] = []
    strategies: Names = ["naive"]

    _file: Path | None = PrivateAttr(None)

    @property
    def folder(self) -> Path:
        """What the scenario's own paths are relative to."""
        return self._file.parent if self._file else Path()

    @property
    def origin(self) -> str:
        return str(self._file or self.name)

    @property
    def model_source(self) -> str:
        """A folder beside the scenario file if there is one, and otherwise the id as written."""
        folder = self.folder / Path(self.model.id).expanduser()
        return str(folder) if folder.is_dir() else self.model.id

    @property
    def entries(self) -> list[TaskConfig]:
        return [*self.pretraining, *self.tasks, *self.probes, *self.references]

    @property
    def modality(self) -> str:
        return self.tasks[0].task_kind.modality

    @model_validator(mode="after")
    def _one_model_can_do_it(self) -> Self:
        for task in self.entries:
            if task.task_kind.modality != self.modality:
                raise UserError(f"{self.tasks[0].name} and {task.name} mix texts and images; a model reads one.")
        golden = [probe for probe in self.probes if probe.head == "model" and not probe.uses_own_head]
        if golden and self.heads != "shared":
            raise UserError(f"probe {golden[0].name} scores the shared head, so it needs heads: shared.")
        sharing = {task.kind for task in [*self.pretraining, *self.tasks, *golden] if not task.uses_own_head}
        if self.heads == "shared" and len(sharing) > 1:
            raise UserError("classification and regression cannot share a head. Use heads: per-task.")
        if not self.independent and any(task.options for task in self.tasks):
            raise UserError("a strategy keeps its options through a sequence, so a task's need independent: true.")
        if self.independent and self.orders:
            raise UserError("independent makes each task an order of its own. Remove it, or remove orders.")
        return self
