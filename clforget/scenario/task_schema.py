"""The keys of a task, a probe or a reference set."""

import copy
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    PrivateAttr,
    ValidationInfo,
    model_validator,
)
from pydantic_core import to_jsonable_python

from clforget.data.harness import Harness
from clforget.data.image_transforms import parse_transform
from clforget.data.table import Table
from clforget.errors import UserError
from clforget.kinds.base import TaskKind
from clforget.kinds.lm_eval import LmEval
from clforget.plugin_system.registry import Registry
from clforget.scenario.data_schema import DataConfig
from clforget.scenario.validators import Name, Names, Section, Train, listed, registered, registry_of
from clforget.tasks.labels import spelt_as_in
from clforget.tasks.metrics.scores import METRICS, Metric
from clforget.tasks.metrics.scores import TORCHMETRICS_PREFIX as PREFIX
from clforget.tasks.task import CHOICE_HEAD, EMBEDDING_HEAD, is_pretrained_head
from clforget.utils.extras import require
from clforget.utils.option_validation import checked_keys


def _valid_transform(text: str) -> str:
    parse_transform(text)
    return text


Transform = Annotated[str, BeforeValidator(lambda text: text or ""), AfterValidator(_valid_transform)]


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
    if getattr(info.data.get("data"), "lm_eval", None):  # its metrics are known once it is loaded
        return str(written)
    if (metric := from_torchmetrics(written)) is None:
        return known[spelt_as_in(known, written)].name
    if known.setdefault(metric.name, metric) != metric:
        raise UserError(f"two metrics are called {metric.name}. Write each as text, with its options.")
    return metric.name


def kinds_with_key(known: Registry) -> dict[str, list[str]]:
    """The keys that only some kinds have."""
    kinds = known.kinds.values()
    return {key: [other.name for other in kinds if key in other.keys] for kind in kinds for key in kind.keys}


def _with_own_keys(kind: TaskKind, given: dict[str, Any], known: Registry) -> TaskKind:
    if taken := set(kind.keys) & ProbeConfig.model_fields.keys():
        raise UserError(f"{kind.name} has a field {min(taken)}, which is a key of every task. Give it another name.")
    for key, value in given.items():
        if key not in kind.keys and value:
            raise UserError(f"{key} is for kind: {' or '.join(kinds_with_key(known)[key])}, and this is {kind.name}.")
    return kind.with_keys(checked_keys(type(kind), {key: given[key] for key in kind.keys if key in given}))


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
    """The keys that all kinds have. Any other is a field of the task's kind."""

    model_config = ConfigDict(extra="allow")

    #: By default `task-1`, `task-2` and so on.
    name: Name
    #: The kind of task, which may bring further keys.
    kind: Annotated[str, registered("kinds")] = "text-classification"
    #: Where its rows are.
    data: DataConfig
    #: A column, by default `text` or `image`. Two make a pair of texts.
    input: Names | None = None
    #: A column, which neither `input` nor `prompt` may hold, nor a copy of it.
    target: Name = "label"
    #: `{label in the data: other name}`. Several may become one. `where` and `cut` use the new names.
    labels: dict[Name, Name] = {}
    #: `{column: values}` keeps only those rows.
    where: dict[Name, Names] = {}
    #: For images: `rotate(degrees=90)`, `blur(radius=2)`, `permute(seed=0)`, `invert`, `mirror`, `flip` or `grayscale`,
    #: joined by `+`.
    transform: Transform = ""
    #: Makes several tasks of this one.
    cut: Cut | None = None
    #: `{train, validation, test}`: a stratified sample of so many rows, the same for every seed. `shots` takes so many
    #: training rows of each label.
    limit: Limit = Limit()
    #: The first is the task's score. The default goes by the kind.
    metrics: Annotated[list[Annotated[str, BeforeValidator(_metric_name)]], listed] = []
    #: Overrides the scenario's settings.
    train: Train = {}
    #: With `independent`, strategies' options for this task, such as `{vefa: {lr: 4e-3}}`.
    options: dict[Name, dict[str, Any]] = {}
    #: How far its score may fall in an audit or a repair.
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
    def kind_keys(self) -> dict[str, Any]:
        """Those that were given, as JSON holds them."""
        given = self.model_extra or {}
        return {key: to_jsonable_python(getattr(self._kind, key)) for key in self._kind.keys if key in given}

    @property
    def input_columns(self) -> list[str]:
        return self.task_kind.input_columns(self)

    @property
    def grouping_columns(self) -> list[str]:
        """Those by which rows are selected, or cut into tasks."""
        return [*self.where, *([self.cut.column] if self.cut and self.cut.column else [])]

    @property
    def head_name(self) -> str | None:
        """The pre-trained head that answers it, if one does."""
        return self.task_kind.head_name(self.name, None)

    @property
    def uses_pretrained_head(self) -> bool:
        return is_pretrained_head(self.head_name)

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
    def keeps_training_rows(self) -> bool:
        return self.needs_training_rows

    @property
    def lost_training_rows(self) -> bool:
        return self._lost_training_rows

    def without_lost_files(self, folder: Path) -> Self | None:
        """For a task that needs no more training. None if nothing is left to score it on."""
        data = self.data
        gone = data.lost_splits(folder)
        if "test" in gone or ("train" in gone and not data.test) or data.of_corpus.lost_splits(folder):
            return None
        left = self.model_copy(update={"data": data.model_copy(update=dict.fromkeys(gone))})
        left._lost_training_rows = "train" in gone
        return left

    def with_harness(self, folder: Path) -> tuple[Self, dict[str, Table]]:
        """For one of lm-eval's tasks: load it, which settles its metrics, and take its examples."""
        kind, loaded = copy.copy(self._kind), self.model_copy(update={"limit": Limit()})
        assert isinstance(kind, LmEval) and self.data.lm_eval
        harness = Harness(self.data.lm_eval, folder, fewshot=kind.fewshot, chat_template=kind.chat_template)
        object.__setattr__(kind, "harness", harness)
        loaded._kind, loaded._metrics = kind, kind.metrics(self.metrics)
        return loaded, harness.tables(self.limit.test, self.limit.validation)

    @classmethod
    def valid_keys(cls, known: Registry) -> list[str]:
        return [*cls.model_fields, *kinds_with_key(known)]

    @model_validator(mode="after")
    def _fits_kind(self, info: ValidationInfo) -> Self:
        known = registry_of(info)
        self._kind = kind = _with_own_keys(known.kinds[self.kind], self.model_extra or {}, known)
        if isinstance(kind, LmEval):
            kind.check(self)
            self._metrics = (known.metrics[kind.default_metric],)
            return self
        if self.data.lm_eval:
            raise UserError(f"lm-eval scores its own tasks. Remove kind: {self.kind}.")
        self._metrics = kind.metrics_for(self, known.metrics)
        self.data._has_words = kind.labels_tokens
        if self.data.corpus and self.head_name != EMBEDDING_HEAD:
            raise UserError(f"data.corpus is for kind: text-embedding, and this is {kind.name}.")
        if METRICS["meteor"] in self._metrics:
            require("meteor")
        kind.check(self)
        if kind.modality != "image" and (self.transform or (self.cut and self.cut.transforms)):
            raise UserError("transforms are for images. Add kind: image-classification, or remove them.")
        for metric in self._metrics:
            # torchmetrics numbers the classes, and multiple choice has other ones in every row.
            lacks_classes = metric.name.startswith(PREFIX) and self.head_name == CHOICE_HEAD
            if metric.form not in kind.forms or lacks_classes:
                named = self.model_copy(update={"metrics": [n for n in known.metrics if not n.startswith(PREFIX)]})
                ours = [own.name for own in kind.metrics_for(named, known.metrics) if own.form in kind.forms]
                form = f", since it reads the form {metric.form!r}" * (metric.form not in kind.forms)
                raise UserError(f"{metric.name} cannot score {self.kind}{form}. These can: {', '.join(ours)}.")
        if self.needs_training_rows and not (self.data.named_sources or self.data.train):
            raise UserError("data needs train: the rows to learn from.")
        return self


class ProbeConfig(TaskConfig):
    #: For a probe: `fresh` fits a new head to its training rows, and `model` scores the shared head itself.
    head: Literal["fresh", "model"] = "fresh"

    @property
    def needs_training_rows(self) -> bool:
        return self.head == "fresh" and not self.uses_pretrained_head

    @model_validator(mode="after")
    def _has_probabilities(self) -> Self:
        for metric in self._metrics if self.needs_training_rows else ():
            if metric.form == "probabilities":
                raise UserError(f"{metric.name} needs probabilities, and a probe's fresh head gives none.")
        return self


class AuditedConfig(TaskConfig):
    _scored_only: bool = PrivateAttr(True)


class RepairedConfig(AuditedConfig):
    @property
    def keeps_training_rows(self) -> bool:
        """If it has any, they are the inputs for distillation."""
        return self.uses_pretrained_head


class ReferenceConfig(TaskConfig):
    @property
    def needs_test_rows(self) -> bool:
        return False
